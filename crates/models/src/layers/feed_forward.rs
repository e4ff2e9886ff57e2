//! The feed-forward sublayer: a projection up, an activation, and a projection down.

use std::ops::Range;
use std::rc::Rc;

use omni_backend::{Activation, Backend, Epilogue, Precision, Tensor};

use super::projection::Widening;
use super::{Context, Normed, Output, Projection};
use crate::Result;
use crate::weights::{Origin, Weights};

/// A padded layer has a multiple of this many hidden features on each rank, which suits tensor cores in every precision.
const PADDED_MULTIPLE: usize = 64;
/// The ranks that hold a common text each take a multiple of this many hidden features, as a GEMM in FP8 needs.
const COMMON_MULTIPLE: usize = 16;

pub(crate) struct FeedForward<B: Backend> {
    activation: Activation,
    /// The hidden features of all ranks.
    hidden_features: usize,
    /// The projections up and down. `None` on a tensor-parallel rank that has no hidden features.
    share: Option<Rc<[Projection<B>; 2]>>,
}

impl<B: Backend> Clone for FeedForward<B> {
    fn clone(&self) -> Self {
        Self { share: self.share.clone(), ..*self }
    }
}

impl<B: Backend> FeedForward<B> {
    /// `down(silu(gate(x)) * up(x))`, without biases. `gate` and `up` may be [fused](Weights::origins).
    pub fn swiglu(weights: &Weights<'_, B>, [gate, up, down]: [&str; 3], width: usize, hidden: usize) -> Result<Self> {
        Self::new(weights, Activation::Swiglu, (&[gate, up], down), [width, hidden], false)
    }

    /// [`swiglu`](Self::swiglu) with biases, for any number of `hidden` features. Zeros make them up to what a GPU takes.
    pub fn padded_swiglu(
        weights: &Weights<'_, B>,
        [gate, up, down]: [&str; 3],
        width: usize,
        hidden: usize,
    ) -> Result<Self> {
        let (own, activation) = (weights.policy.topology.features(hidden), Activation::Swiglu);
        if own.is_empty() {
            return Ok(Self { activation, hidden_features: hidden, share: None });
        }
        let widening = Widening { run: own.len(), to: own.len().next_multiple_of(PADDED_MULTIPLE) };
        let origins = [gate, up].map(|name| Origin { rows: own.clone(), ..weights.origin(name, hidden) });
        let up = Projection::with_wider_outputs(weights, &origins, width, widening)?;
        let down = Projection::with_wider_inputs(weights, down, [width, hidden], own, widening)?;
        Ok(Self { activation, hidden_features: hidden, share: Some(Rc::new([up, down])) })
    }

    /// `down(gelu(up(x)))`, with biases.
    pub fn gelu(weights: &Weights<'_, B>, [up, down]: [&str; 2], width: usize, hidden: usize) -> Result<Self> {
        Self::new(weights, Activation::Gelu, (&[up], down), [width, hidden], true)
    }

    fn new(
        weights: &Weights<'_, B>,
        activation: Activation,
        (ups, down): (&[&str], &str),
        [width, hidden]: [usize; 2],
        bias: bool,
    ) -> Result<Self> {
        let ups = weights.origins(ups.iter().map(|&name| (name, hidden)));
        Self::from_origins(weights, activation, &ups, (down, [width, hidden]), bias)
    }

    /// Each of `ups` has a row for each hidden feature. Those features are the last inputs of the layer `down`.
    pub(super) fn from_origins(
        weights: &Weights<'_, B>,
        activation: Activation,
        ups: &[Origin],
        (down, [width, inputs]): (&str, [usize; 2]),
        bias: bool,
    ) -> Result<Self> {
        let hidden = ups[0].rows.len();
        let (own, first) = (weights.policy.topology.features(hidden), inputs - hidden);
        if own.is_empty() {
            return Ok(Self { activation, hidden_features: hidden, share: None });
        }
        let origins: Vec<_> = ups.iter().map(|up| up.slice(own.clone())).collect();
        let up = Projection::stacked(weights, &origins, width, bias)?;
        let down = Projection::input_share(weights, down, [width, inputs], first + own.start..first + own.end, bias)?;
        Ok(Self { activation, hidden_features: hidden, share: Some(Rc::new([up, down])) })
    }

    pub fn forward(&self, input: Normed<'_, '_, B>) -> Output<B> {
        let (layer, precision) = (self.clone(), self.input_precision(input.stream().context()));
        let divided = input.stream().tokens.common_to().filter(|group| self.is_divisible(group.size));
        input.through(precision.unwrap_or(Precision::Model), move |chunk, weighting, x| {
            if let Some(group) = divided {
                return chunk.add_enclosed(
                    weighting,
                    group,
                    &layer.term(&chunk.cx, x, group.share(layer.hidden_features))?,
                );
            }
            let share = layer.hidden(&chunk.cx, x)?;
            chunk.add(weighting, share.as_ref().map(|(down, hidden)| (*down, hidden)))
        })
    }

    /// Whether so many ranks, which all have the whole layer, can each compute a [`term`](Self::term). SwiGLU's features
    /// lie in two runs of the weight.
    fn is_divisible(&self, ranks: usize) -> bool {
        self.activation == Activation::Gelu
            && self.hidden_features.is_multiple_of(ranks * COMMON_MULTIPLE)
            && self.projections().all(Projection::has_separable_inputs)
    }

    /// What these hidden `features` add to the output.
    fn term(&self, cx: &Context<'_, B>, x: &B::Tensor, features: Range<usize>) -> Result<B::Tensor> {
        let [up, down] = self.share.as_deref().expect("the rank has the whole layer");
        let epilogue = Epilogue { activation: self.activation, precision: down.input_precision(cx) };
        let hidden = up.submatrix(cx, x, 0, features.clone(), epilogue)?;
        down.submatrix(cx, &hidden, features.start, 0..x.cols(), Epilogue::NONE)
    }

    /// The precision that the input is wanted in, if this rank has hidden features.
    pub(super) fn input_precision(&self, cx: &Context<'_, B>) -> Option<Precision> {
        self.share.as_deref().map(|[up, _]| up.input_precision(cx))
    }

    /// This rank's layers.
    pub(super) fn projections(&self) -> impl Iterator<Item = &Projection<B>> {
        self.share.as_deref().into_iter().flatten()
    }

    /// The projection down and the hidden features that it reads, if this rank has any.
    pub(super) fn hidden(&self, cx: &Context<'_, B>, x: &B::Tensor) -> Result<Option<(&Projection<B>, B::Tensor)>> {
        let Some([up, down]) = self.share.as_deref() else { return Ok(None) };
        Ok(Some((down, up.activated(cx, x, self.activation, down.input_precision(cx))?)))
    }
}

/// One of a backend's operations on a single matrix.
type Operation<B> = fn(&B, &<B as Backend>::Tensor) -> omni_backend::Result<<B as Backend>::Tensor>;

/// A feed-forward sublayer whose activation takes a pass over memory of its own, as a text encoder can afford.
pub(crate) struct UnfusedFeedForward<B: Backend> {
    layers: FeedForward<B>,
    activate: Operation<B>,
}

impl<B: Backend> UnfusedFeedForward<B> {
    /// `down(activate(ups(x)))`, where the outputs of the layers `ups` lie side by side.
    pub fn new(
        weights: &Weights<'_, B>,
        activate: Operation<B>,
        (ups, down): (&[&str], &str),
        [width, hidden]: [usize; 2],
        bias: bool,
    ) -> Result<Self> {
        Ok(Self { layers: FeedForward::new(weights, Activation::None, (ups, down), [width, hidden], bias)?, activate })
    }

    pub fn forward(&self, input: Normed<'_, '_, B>) -> Output<B> {
        let Some(share) = self.layers.share.clone() else { return self.layers.forward(input) };
        let (precision, activate) = (share[0].input_precision(input.stream().context()), self.activate);
        input.through(precision, move |chunk, weighting, x| {
            let [up, down] = &*share;
            let hidden = activate(chunk.cx.backend(), &up.forward(&chunk.cx, x)?)?;
            chunk.add(weighting, [(down, &hidden)])
        })
    }
}
