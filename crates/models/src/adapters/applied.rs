//! Adapters on the device, and the sequences and rows that they apply to.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::rc::Rc;

use omni_backend::{Backend, Down, Packing, Precision, Result, Shrink, Tensor, Update};
use omni_core::AdapterId;

/// One rank's share of an adapter.
pub(crate) struct Adapter<T> {
    pub(super) id: AdapterId,
    /// The changes to each of the denoiser's [projections](crate::weights::Targets::projections).
    pub(super) projections: Vec<Vec<Change<T>>>,
    /// The index of a [vector](crate::weights::Targets::vectors), and the column that is added to it.
    pub(super) vectors: Vec<(usize, T)>,
    /// Whether any rank's share has `vectors`.
    pub(super) changes_vectors: bool,
    /// Whether any rank's share changes more than the weights of the blocks' linear layers.
    pub(super) reaches_outside_blocks: bool,
}

/// A projection's input goes through `down`, and from there through each of `ups` to some of the outputs.
pub(super) struct Change<T> {
    pub down: Down<T>,
    pub ups: Vec<Up<T>>,
}

pub(super) struct Up<T> {
    pub first_output: usize,
    /// The columns of the shrunk input that it reads.
    pub reads: Range<usize>,
    pub matrix: T,
    /// The rows of `matrix` that it uses, one for each output.
    pub rows: Range<usize>,
}

impl<T> Change<T> {
    /// The same change, with its matrices converted.
    pub fn map<U>(&self, convert: impl Fn(&T) -> U) -> Change<U> {
        let up = |Up { first_output, reads, matrix, rows }: &Up<T>| Up {
            first_output: *first_output,
            reads: reads.clone(),
            matrix: convert(matrix),
            rows: rows.clone(),
        };
        Change { down: self.down.map(&convert), ups: self.ups.iter().map(up).collect() }
    }
}

/// The adapters of one sequence, each with its scale. Two are equal if they have the same effect.
#[derive(Clone)]
pub(crate) struct Adapters<T>(Vec<(Rc<Adapter<T>>, f32)>);

impl<T> Adapters<T> {
    pub const NONE: Self = Self(Vec::new());

    pub fn new(adapters: impl IntoIterator<Item = (Rc<Adapter<T>>, f32)>) -> Self {
        Self(adapters.into_iter().filter(|(_, scale)| *scale != 0.0).collect())
    }

    fn identity(&self) -> impl Iterator<Item = (AdapterId, u32)> {
        self.0.iter().map(|(adapter, scale)| (adapter.id, scale.to_bits()))
    }

    /// Those that may change the modulation.
    pub fn modulating(&self) -> Self {
        Self(self.0.iter().filter(|(adapter, _)| adapter.reaches_outside_blocks).cloned().collect())
    }

    pub fn contains(&self, id: AdapterId) -> bool {
        self.identity().any(|(own, _)| own == id)
    }

    /// Whether all their changes to a `projection` can read an input in `precision`.
    pub fn can_read(&self, projection: usize, precision: Precision) -> bool {
        let can_read =
            |down: &Down<T>| !precision.is_8_bit() || matches!((down, precision), (Down::Matrix(_), Precision::Fp8));
        self.0.iter().flat_map(|(adapter, _)| &adapter.projections[projection]).all(|change| can_read(&change.down))
    }

    /// Whether they change a norm's weight or a bias. All the rows of a pass share those, so a sequence with such adapters
    /// can share a pass only with others that have the same.
    pub fn change_vectors(&self) -> bool {
        self.0.iter().any(|(adapter, _)| adapter.changes_vectors)
    }
}

impl<T: Tensor> Adapters<T> {
    /// Runs `work` with the adapters' deltas added to the denoiser's `vectors`, and then restores those.
    pub fn with_vectors<R>(
        &self,
        backend: &impl Backend<Tensor = T>,
        vectors: &[T],
        work: impl FnOnce() -> crate::Result<R>,
    ) -> crate::Result<R> {
        let (row, mut sums) = (|x: &T| x.reshape(x.rows() * x.cols()), BTreeMap::new());
        for (adapter, scale) in &self.0 {
            for (index, delta) in &adapter.vectors {
                let sum = sums.remove(index).unwrap_or_else(|| row(&vectors[*index]));
                sums.insert(*index, backend.add_scaled(&sum, &row(delta), *scale)?);
            }
        }
        let (mut saving, mut changing, mut restoring) = (Vec::new(), Vec::new(), Vec::new());
        for (index, sum) in sums {
            let (vector, saved) = (row(&vectors[index]), backend.empty(1, sum.cols(), Precision::Model)?);
            saving.push((saved.clone(), vector.clone()));
            changing.push((vector.clone(), sum));
            restoring.push((vector, saved));
        }
        backend.copy(&saving)?;
        backend.copy(&changing)?;
        let result = work();
        backend.copy(&restoring)?;
        result
    }
}

impl<T> PartialEq for Adapters<T> {
    fn eq(&self, other: &Self) -> bool {
        self.identity().eq(other.identity())
    }
}

impl<T> Eq for Adapters<T> {}

impl<T> Hash for Adapters<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.identity().for_each(|identity| identity.hash(state));
    }
}

/// Which adapters apply to which rows of a packed batch. Neighbouring sequences that have an adapter in common, such as the
/// two branches of guidance, are one range for it.
pub(crate) struct AdaptedRows<T>(Vec<(Range<usize>, Rc<Adapter<T>>, f32)>);

impl<T: Tensor> AdaptedRows<T> {
    /// `adapters` are those of each sequence of `packing`.
    pub fn new<'a>(packing: &Packing, adapters: impl IntoIterator<Item = &'a Adapters<T>>) -> Self {
        let mut ranges: Vec<(Range<usize>, Rc<Adapter<T>>, f32)> = Vec::new();
        for (rows, adapters) in packing.sequences().zip(adapters).filter(|(rows, _)| !rows.is_empty()) {
            for (adapter, scale) in &adapters.0 {
                let same = |other: &Adapter<T>, other_scale: f32| other.id == adapter.id && other_scale == *scale;
                match ranges.iter_mut().find(|(before, other, scale)| before.end == rows.start && same(other, *scale)) {
                    Some((before, ..)) => before.end = rows.end,
                    None => ranges.push((rows.clone(), adapter.clone(), *scale)),
                }
            }
        }
        Self(ranges)
    }

    fn changes(&self, projection: usize) -> impl Iterator<Item = (&Range<usize>, &Change<T>, f32)> {
        self.0.iter().flat_map(move |(rows, adapter, scale)| {
            adapter.projections[projection].iter().map(move |change| (rows, change, *scale))
        })
    }

    /// Whether they change a `projection`.
    pub fn affect(&self, projection: usize) -> bool {
        self.changes(projection).next().is_some()
    }

    /// Shrinks `x`, the input of a `projection`, and returns the updates of the layer that gives only these `outputs`.
    pub fn updates(
        &self,
        backend: &impl Backend<Tensor = T>,
        projection: usize,
        x: &T,
        outputs: &Range<usize>,
    ) -> Result<Vec<Update<T>>> {
        self.updates_for_inputs(backend, projection, x, 0, outputs)
    }

    /// [`updates`](Self::updates), where `x` is only some of the projection's inputs, from `first_input` on.
    pub fn updates_for_inputs(
        &self,
        backend: &impl Backend<Tensor = T>,
        projection: usize,
        x: &T,
        first_input: usize,
        outputs: &Range<usize>,
    ) -> Result<Vec<Update<T>>> {
        let shrink = |(rows, change, scale): (&Range<usize>, &Change<T>, f32)| Shrink {
            rows: rows.clone(),
            down: change.down.slice_inputs(first_input..first_input + x.cols()),
            scale,
        };
        let shrinks: Vec<_> = self.changes(projection).map(shrink).collect();
        if shrinks.is_empty() {
            return Ok(Vec::new());
        }
        let mut updates = Vec::new();
        for ((rows, change, _), shrunk) in self.changes(projection).zip(backend.shrink(x, &shrinks)?) {
            updates.extend(change.ups.iter().filter_map(|up| {
                let (shrunk, matrix) = (shrunk.slice_cols(up.reads.clone()), up.matrix.slice_rows(up.rows.clone()));
                Update { first_row: rows.start, first_output: up.first_output, shrunk, up: matrix }.within(outputs)
            }));
        }
        Ok(updates)
    }
}
