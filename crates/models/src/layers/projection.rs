//! The one type for every linear layer of every network.
//!
//! A projection is described by its [`Origin`]s: the layers of the checkpoint that its rows come from. Every constructor
//! ends in [`Projection::load_widened`], the one place that turns origins into weights.

use std::ops::Range;

use omni_backend::{
    Activation, Backend, Epilogue, Linear, Precision, Residual, StoredRows, Tensor, Unscaled, Update, Weight,
};

use super::Context;
use crate::Result;
use crate::weights::{Columns, Origin, Placed, ProjectionTarget, VectorTarget, Weights};

pub(crate) struct Projection<B: Backend> {
    weight: Placed<B::Tensor>,
    bias: Option<B::Tensor>,
    /// Its index among the [targets](crate::weights::Targets::projections) of its network's adapters.
    target: usize,
}

/// Zeros after every `run` features of a layer, which lengthen the run `to` so many. Adapters know nothing of them, so they
/// are only for a network that takes none.
#[derive(Clone, Copy)]
pub(super) struct Widening {
    pub run: usize,
    pub to: usize,
}

/// Which of a layer's features are [widened](Widening).
#[derive(Clone, Copy)]
enum Widened {
    Neither,
    Inputs(Widening),
    /// Each origin is one run.
    Outputs(Widening),
}

impl<B: Backend> Projection<B> {
    /// The layer `name`, whole on every rank.
    pub fn new(weights: &Weights<'_, B>, name: &str, [outputs, inputs]: [usize; 2], bias: bool) -> Result<Self> {
        Self::merged(weights, &[name], [outputs, inputs], bias)
    }

    /// Several layers of one shape that read the same input, with their outputs side by side.
    pub fn merged(weights: &Weights<'_, B>, names: &[&str], [outputs, inputs]: [usize; 2], bias: bool) -> Result<Self> {
        let origins: Vec<_> = names.iter().map(|name| weights.origin(name, outputs)).collect();
        Self::stacked(weights, &origins, inputs, bias)
    }

    /// A 1x1 convolution with a bias.
    pub fn from_conv(weights: &Weights<'_, B>, name: &str, [outputs, inputs]: [usize; 2]) -> Result<Self> {
        Self::load(weights, &[weights.origin(name, outputs)], inputs, &Columns::Conv, true)
    }

    /// A 3-D convolution without a bias that reads each patch of an RGB video once: so many `frames` of a square of `side`.
    pub fn from_video_conv(
        weights: &Weights<'_, B>,
        name: &str,
        outputs: usize,
        frames: usize,
        side: usize,
    ) -> Result<Self> {
        let (origin, columns) = (weights.origin(name, outputs), Columns::VideoConv { frames, side });
        Self::load(weights, &[origin], 3 * frames * side * side, &columns, false)
    }

    /// A layer that reads patches of so many `pixels`, in a checkpoint whose patches have the channel slowest.
    /// Ours have it fastest, so the inputs are reordered.
    pub fn from_patches(
        weights: &Weights<'_, B>,
        name: &str,
        shape: [usize; 2],
        pixels: usize,
        bias: bool,
    ) -> Result<Self> {
        Self::load(weights, &[weights.origin(name, shape[0])], shape[1], &Columns::Patch { pixels }, bias)
    }

    /// The counterpart of [`from_patches`](Self::from_patches): a layer that writes patches, with its outputs reordered.
    pub fn to_patches(
        weights: &Weights<'_, B>,
        name: &str,
        shape: [usize; 2],
        pixels: usize,
        bias: bool,
    ) -> Result<Self> {
        let whole = weights.origin(name, shape[0]);
        let rows = (0..pixels).flat_map(|pixel| (pixel..shape[0]).step_by(pixels));
        let origins: Vec<_> = rows.map(|row| Origin { rows: row..row + 1, ..whole.clone() }).collect();
        Self::stacked(weights, &origins, shape[1], bias)
    }

    /// The rows of `origins`, one after another. This is how a tensor-parallel rank gets its share of the outputs.
    pub(super) fn stacked(weights: &Weights<'_, B>, origins: &[Origin], inputs: usize, bias: bool) -> Result<Self> {
        Self::load(weights, origins, inputs, &Columns::All, bias)
    }

    /// A tensor-parallel rank's `share` of a layer's inputs, for [`summed`](Self::summed). The first share has the bias.
    pub(super) fn input_share(
        weights: &Weights<'_, B>,
        name: &str,
        [outputs, inputs]: [usize; 2],
        share: Range<usize>,
        bias: bool,
    ) -> Result<Self> {
        let (origin, bias) = (weights.origin(name, outputs), bias && share.start == 0);
        Self::load(weights, &[origin], inputs, &Columns::Share(share), bias)
    }

    /// [`stacked`](Self::stacked) with a bias, where each of `origins` is one run of `widening`.
    pub(super) fn with_wider_outputs(
        weights: &Weights<'_, B>,
        origins: &[Origin],
        inputs: usize,
        widening: Widening,
    ) -> Result<Self> {
        Self::load_widened(weights, origins, inputs, &Columns::All, true, Widened::Outputs(widening))
    }

    /// [`input_share`](Self::input_share) with a bias, for the features that [`with_wider_outputs`](Self::with_wider_outputs) gives.
    pub(super) fn with_wider_inputs(
        weights: &Weights<'_, B>,
        name: &str,
        [outputs, inputs]: [usize; 2],
        share: Range<usize>,
        widening: Widening,
    ) -> Result<Self> {
        let (origin, bias) = (weights.origin(name, outputs), share.start == 0);
        Self::load_widened(weights, &[origin], inputs, &Columns::Share(share), bias, Widened::Inputs(widening))
    }

    fn load(
        weights: &Weights<'_, B>,
        origins: &[Origin],
        inputs: usize,
        columns: &Columns,
        bias: bool,
    ) -> Result<Self> {
        Self::load_widened(weights, origins, inputs, columns, bias, Widened::Neither)
    }

    fn load_widened<'a>(
        weights: &Weights<'a, B>,
        origins: &[Origin],
        inputs: usize,
        columns: &Columns,
        bias: bool,
        widened: Widened,
    ) -> Result<Self> {
        let with_zero_rows = |parts: Vec<StoredRows<'a>>| match widened {
            Widened::Outputs(Widening { run, to }) => {
                parts.into_iter().flat_map(|part| [part, StoredRows::zeros(to - run, part.cols())]).collect()
            }
            Widened::Neither | Widened::Inputs(_) => parts,
        };
        let weight_rows = |origin @ Origin { layer, outputs, .. }: &Origin| -> Result<StoredRows<'a>> {
            let stored = |shape: &[usize]| weights.stored_at(&format!("{layer}.weight"), shape);
            let matrix = match columns {
                Columns::All => stored(&[*outputs, inputs])?,
                Columns::Share(share) => stored(&[*outputs, inputs])?.slice_cols(share.clone()),
                Columns::Patch { pixels } => stored(&[*outputs, inputs])?.channels_last(*pixels),
                Columns::Conv => stored(&[*outputs, inputs, 1, 1])?,
                &Columns::VideoConv { frames, side } => stored(&[*outputs, 3, frames, side, side])?,
            };
            let matrix = match widened {
                Widened::Inputs(Widening { run, to }) => matrix.pad_runs(run, to),
                Widened::Neither | Widened::Outputs(_) => matrix,
            };
            Ok(matrix.slice_rows(weights.stored_rows(origin)))
        };
        let bias_rows = |origin @ Origin { layer, outputs, .. }: &Origin| {
            Ok(weights
                .stored_at(&format!("{layer}.bias"), &[*outputs])?
                .column()
                .slice_rows(weights.stored_rows(origin)))
        };
        let mut weight = Weight::stack(with_zero_rows(origins.iter().map(weight_rows).collect::<Result<_>>()?));
        let layers = origins.iter().map(|origin| origin.layer.as_str());
        weight.precision = weights.policy.precision(weights.role, layers, weight.cols());
        let bias = bias.then(|| origins.iter().map(bias_rows).collect::<Result<Vec<_>>>()).transpose()?;
        let (weight, origins) = (weights.place(weight, (origins, columns)), origins.to_vec());
        let vector = || VectorTarget { origins: origins.clone(), parameter: "bias" };
        let bias = bias.map(|rows| weights.note_vector(vector(), weights.stack(with_zero_rows(rows))));
        Ok(Self {
            weight,
            bias,
            target: weights.note_projection(ProjectionTarget {
                origins,
                inputs,
                columns: columns.clone(),
                in_block: weights.role.is_spread(),
            }),
        })
    }

    /// The layer on the device, for an operation that is about to be enqueued.
    pub(super) fn linear(&self, backend: &B) -> omni_backend::Result<Linear<B::Tensor>> {
        Ok(Linear { weight: self.weight.get(backend)?, bias: self.bias.clone() })
    }

    /// [`linear`](Self::linear) with only these `outputs`.
    pub(super) fn linear_for(&self, backend: &B, outputs: Range<usize>) -> omni_backend::Result<Linear<B::Tensor>> {
        let bias = self.bias.as_ref().map(|bias| bias.slice_rows(outputs.clone()));
        Ok(Linear { weight: self.weight.get_rows(backend, outputs)?, bias })
    }

    /// Whether the weight is ready on the device: neither streamed nor unpacked for each use.
    pub(super) fn is_resident(&self) -> bool {
        matches!(self.weight, Placed::Resident(_) | Placed::Surveyed(..))
    }

    /// See [`Placed::note_use`].
    pub(super) fn note_use(&self) {
        self.weight.note_use();
    }

    /// Whether [`submatrix`](Self::submatrix) can leave out inputs. INT8's are rotated together.
    pub(super) fn has_separable_inputs(&self) -> bool {
        self.weight.precision() != Precision::Int8
    }

    /// The precision that the operation before this layer should round its result to. All the ranks that share a pass's
    /// tokens get the same answer.
    pub(super) fn input_precision(&self, cx: &Context<'_, B>) -> Precision {
        let precision = self.weight.precision();
        let can_read = cx.adapters.iter().all(|own| own.can_read(self.target, precision));
        if can_read { precision } else { Precision::Model }
    }

    /// `x Wᵀ + b`.
    pub fn forward(&self, cx: &Context<'_, B>, x: &B::Tensor) -> Result<B::Tensor> {
        self.activated(cx, x, Activation::None, Precision::Model)
    }

    /// `activation(x Wᵀ + b)`, in `precision`.
    pub(super) fn activated(
        &self,
        cx: &Context<'_, B>,
        x: &B::Tensor,
        activation: Activation,
        precision: Precision,
    ) -> Result<B::Tensor> {
        let (backend, epilogue) = (backend_for(cx, x), Epilogue { activation, precision });
        let layer = self.linear(backend)?;
        let updates = cx.adapted.updates(backend, self.target, x, &(0..layer.weight.rows()))?;
        multiply(backend, x, &layer, &updates, epilogue)
    }

    /// [`activated`](Self::activated) for only these `outputs`, where `x` has only the inputs from `first_input` on. The one
    /// with the first inputs has the bias.
    pub(super) fn submatrix(
        &self,
        cx: &Context<'_, B>,
        x: &B::Tensor,
        first_input: usize,
        outputs: Range<usize>,
        epilogue: Epilogue,
    ) -> Result<B::Tensor> {
        let backend = backend_for(cx, x);
        let updates = cx.adapted.updates_for_inputs(backend, self.target, x, first_input, &outputs)?;
        let Linear { weight, bias } = self.linear_for(backend, outputs)?;
        let (weight, bias) =
            (weight.slice_cols(first_input..first_input + x.cols()), bias.filter(|_| first_input == 0));
        multiply(backend, x, &Linear { weight, bias }, &updates, epilogue)
    }

    /// Some of the outputs, for an operation that applies FP8's scales itself.
    fn unscaled(
        &self,
        cx: &Context<'_, B>,
        x: &B::Tensor,
        outputs: Range<usize>,
    ) -> omni_backend::Result<Unscaled<B::Tensor>> {
        let (backend, updates) = (cx.backend(), self.updates(cx, x, &outputs)?);
        let layer = self.linear_for(backend, outputs)?;
        backend.updated_unscaled(x, &layer, &updates)
    }

    /// Whether adapters have updates for any of the context's rows.
    pub(super) fn is_adapted(&self, cx: &Context<'_, B>) -> bool {
        cx.adapted.affect(self.target)
    }

    /// What adapters add to these `outputs` for `x`.
    pub(super) fn updates(
        &self,
        cx: &Context<'_, B>,
        x: &B::Tensor,
        outputs: &Range<usize>,
    ) -> omni_backend::Result<Vec<Update<B::Tensor>>> {
        cx.adapted.updates(backend_for(cx, x), self.target, x, outputs)
    }

    /// A sublayer's output, `width` wide: the sum over the tensor-parallel ranks of each one's
    /// [`input_share`](Self::input_share) applied to its features. A rank has two `shares` if the sublayer has two kinds of
    /// features, and none if it has no features.
    pub(super) fn summed(
        cx: &Context<'_, B>,
        shares: &[(&Self, &B::Tensor)],
        width: usize,
    ) -> Result<Residual<B::Tensor>> {
        let (first, second, group) = (shares.first(), shares.get(1), cx.rank.topology.tensor());
        if let (Some((layer, x)), 1) = (first, group.size) {
            let second_output = second.map(|(layer, x)| layer.unscaled(cx, x, 0..width)).transpose()?;
            return Ok(Residual { second_output, ..Residual::plain(layer.unscaled(cx, x, 0..width)?) });
        }
        let term = |rows: Range<usize>| -> Result<B::Tensor> {
            let (cx, backend) = (&cx.slice_rows(rows.clone()), cx.backend());
            let Some((layer, x)) = first else {
                return Ok(backend.upload(&vec![0.0; rows.len() * width], width, Precision::Model)?);
            };
            let term = layer.forward(cx, &x.slice_rows(rows.clone()))?;
            let Some((layer, x)) = second else { return Ok(term) };
            // Adding the rank's two terms first leaves one exchange for the sublayer.
            let second = Residual::plain(layer.unscaled(cx, &x.slice_rows(rows), 0..width)?);
            Ok(backend.add(&term, &second, &cx.packing)?)
        };
        Ok(Residual::plain(cx.rank.all_reduce_in_chunks(group, [cx.packing.rows(), width], term)?.into()))
    }
}

/// [`Backend::updated_linear`], or the plain layer if there are no `updates`.
fn multiply<B: Backend>(
    backend: &B,
    x: &B::Tensor,
    layer: &Linear<B::Tensor>,
    updates: &[Update<B::Tensor>],
    epilogue: Epilogue,
) -> Result<B::Tensor> {
    if updates.is_empty() {
        return Ok(backend.linear(x, layer, epilogue)?);
    }
    Ok(backend.updated_linear(x, layer, updates, epilogue)?)
}

/// The context's backend, after checking that the context describes the rows of `x`.
fn backend_for<'a, B: Backend>(cx: &Context<'a, B>, x: &B::Tensor) -> &'a B {
    assert_eq!(cx.packing.rows(), x.rows(), "a projection was given the context of other rows");
    cx.backend()
}
