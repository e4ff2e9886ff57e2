//! Projecting tokens to queries, keys and values, and writing those wherever attention or an exchange needs them.

use std::ops::Range;

use omni_backend::{Backend, Linear, Packing, QkNormRope, Result, RopeJob, RotatedJob, Tensor, Unscaled, Update};

/// One stream's QKV projection. Its columns are in the order of [`Heads::weight_rows`](crate::Heads::weight_rows).
pub trait QkvLayer<T> {
    /// The layer with only these `columns`, for operations that are about to be enqueued.
    fn columns(&self, columns: Range<usize>) -> Result<Linear<T>>;

    /// Whether adapters change it for any of this rank's tokens.
    fn is_adapted(&self) -> bool;

    /// What adapters add to these `columns` for the tokens `x`. Those are this rank's, unless there is a `packing`. That has the
    /// rows of every sequence for each member whose tokens are in `x`, member after member.
    fn updates(&self, x: &T, packing: Option<Packing>, columns: &Range<usize>) -> Result<Vec<Update<T>>>;
}

/// Tokens to project.
pub(crate) struct Source<'a, T> {
    pub x: &'a T,
    /// See [`QkvLayer::updates`].
    pub packing: Option<Packing>,
    /// Together they cover the projection.
    pub parts: Vec<Part<'a, T>>,
}

/// One member's heads of some consecutive tokens of a [`Source`].
pub(crate) struct Part<'a, T> {
    /// Where they go, once they are normalised and rotated.
    pub out: T,
    /// Their first row and column in the source's projection.
    pub corner: [usize; 2],
    /// Their first row among the rotations of `rope`.
    pub first_rotation: usize,
    pub rope: QkNormRope<'a, T>,
}

impl<'a, T: Tensor> Part<'a, T> {
    fn rows(&self) -> Range<usize> {
        self.corner[0]..self.corner[0] + self.out.rows()
    }

    fn cols(&self) -> Range<usize> {
        self.corner[1]..self.corner[1] + self.out.cols()
    }

    fn rotations(&self) -> T {
        self.rope.rotations.slice_rows(self.first_rotation..self.first_rotation + self.out.rows())
    }

    /// The job that takes this part from the source's projection `qkv`.
    pub fn rope_job(&self, qkv: &Unscaled<T>) -> RopeJob<'a, T> {
        RopeJob {
            out: self.out.clone(),
            qkv: qkv.slice_rows(self.rows()).slice_cols(self.cols()),
            rows: self.first_rotation..self.first_rotation + self.out.rows(),
            op: QkNormRope { ..self.rope },
        }
    }
}

/// Projects these `columns` of each of `sources`, and writes all their parts.
pub(crate) fn project<B: Backend>(
    backend: &B,
    layer: &dyn QkvLayer<B::Tensor>,
    columns: Range<usize>,
    mut sources: Vec<Source<'_, B::Tensor>>,
) -> Result<()> {
    if columns.is_empty() {
        return Ok(());
    }
    sources.retain(|source| source.x.rows() > 0);
    let updates = sources.iter_mut().map(|source| layer.updates(source.x, source.packing.take(), &columns));
    let (updates, layer) = (updates.collect::<Result<Vec<_>>>()?, layer.columns(columns)?);
    if updates.iter().all(Vec::is_empty) && try_at_once(backend, &layer, &sources)? {
        return Ok(());
    }
    let mut jobs = Vec::new();
    for (Source { x, parts, .. }, updates) in sources.iter().zip(&updates) {
        if let [whole] = &parts[..] {
            let rope = QkNormRope { rotations: &whole.rotations(), ..whole.rope };
            backend.rotated_linear(Some(&whole.out), x, &layer, updates, &rope)?;
        } else {
            let qkv = backend.updated_unscaled(x, &layer, updates)?;
            jobs.extend(parts.iter().map(|part| part.rope_job(&qkv)));
        }
    }
    backend.qk_norm_ropes(&jobs)
}

/// Writes the parts of `sources` with one kernel, if there are several and the backend [will](Backend::try_rotated_linears).
fn try_at_once<B: Backend>(backend: &B, layer: &Linear<B::Tensor>, sources: &[Source<'_, B::Tensor>]) -> Result<bool> {
    let parts = sources.iter().flat_map(|source| source.parts.iter().map(|part| (source.x, part, part.rotations())));
    let parts: Vec<_> = parts.collect();
    let jobs = parts.iter().map(|(x, part, rotations)| RotatedJob {
        out: part.out.clone(),
        x: x.slice_rows(part.rows()),
        layer: layer.outputs(part.cols()),
        rope: QkNormRope { rotations, ..part.rope },
    });
    Ok(parts.len() > 1 && backend.try_rotated_linears(&jobs.collect::<Vec<_>>())?)
}
