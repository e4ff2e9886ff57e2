//! One rank's share of an adapter: its changes, cut and stacked as the rank's projections are.

use std::ops::Range;

use omni_backend::{Down, RANK_ALIGNMENT, Tensor};
use omni_core::AdapterId;

use super::applied::{Adapter, Change, Up};
use super::changes::{Changes, Form};
use super::recipe::Recipe;
use crate::weights::{Columns, Origin, ProjectionTarget, Targets, VectorTarget};

/// An [`Adapter`] whose matrices are still to be made. The other fields name them by their index.
#[derive(Default)]
pub(super) struct Share {
    pub matrices: Vec<Recipe>,
    projections: Vec<Vec<Change<usize>>>,
    vectors: Vec<(usize, usize)>,
    /// Whether any rank's share has `vectors`.
    changes_vectors: bool,
    reaches_outside_blocks: bool,
}

/// Some rows of a form, and the output of the projection that the first of them is added to.
struct Piece {
    rows: Range<usize>,
    first_output: usize,
}

impl Share {
    pub fn new(changes: &Changes, targets: &Targets) -> Self {
        let (changes_vectors, reaches_outside_blocks) = (!changes.vectors.is_empty(), changes.reaches_outside_blocks);
        let mut share = Self { changes_vectors, reaches_outside_blocks, ..Self::default() };
        share.projections = targets.projections.iter().map(|target| share.projection(changes, target)).collect();
        for (index, target) in targets.vectors.iter().enumerate() {
            if let Some(delta) = vector(changes, target) {
                let delta = share.add(delta);
                share.vectors.push((index, delta));
            }
        }
        share
    }

    /// The adapter, given a tensor for each of the [matrices](Self::matrices).
    pub fn with_tensors<T: Tensor>(&self, id: AdapterId, tensors: &[T]) -> Adapter<T> {
        let tensor = |&index: &usize| tensors[index].clone();
        let changes = |changes: &Vec<Change<usize>>| changes.iter().map(|change| change.map(tensor)).collect();
        Adapter {
            id,
            projections: self.projections.iter().map(changes).collect(),
            vectors: self.vectors.iter().map(|(target, delta)| (*target, tensor(delta))).collect(),
            changes_vectors: self.changes_vectors,
            reaches_outside_blocks: self.reaches_outside_blocks,
        }
    }

    /// The columns that the changes to one projection shrink a token to, in the projection where they are most.
    pub fn shrunk_width(&self) -> usize {
        let width = |change: &Change<usize>| change.down.width_by(|&matrix| self.matrices[matrix].rows);
        self.projections.iter().map(|changes| changes.iter().map(width).sum()).max().unwrap_or(0)
    }

    fn add(&mut self, matrix: Recipe) -> usize {
        self.matrices.push(matrix);
        self.matrices.len() - 1
    }

    /// All the LoRAs of a projection are one change, so that its input is read once.
    fn projection(&mut self, changes: &Changes, target: &ProjectionTarget) -> Vec<Change<usize>> {
        let (mut own, mut downs, mut ups) = (Vec::new(), Vec::<Recipe>::new(), Vec::new());
        for (form, pieces) in pieces(changes, &target.origins) {
            match (&changes.forms[form], &target.columns) {
                (Form::LowRank { down, up }, _) => {
                    let (first, down) = (downs.iter().map(|down| down.rows).sum(), columns(down, target));
                    ups.extend(self.ups(up, &pieces, first));
                    downs.push(down.clone().padded([down.rows.next_multiple_of(RANK_ALIGNMENT), down.cols]));
                }
                (Form::Dense(matrix), _) => own.push(self.dense(matrix, &pieces, target)),
                (Form::Kronecker { first, second }, Columns::Patch { .. }) => {
                    own.push(self.dense(&first.clone().kronecker(second.clone()), &pieces, target));
                }
                (Form::Kronecker { first, second }, _) => own.push(self.kronecker([first, second], &pieces, target)),
            }
        }
        if !downs.is_empty() {
            own.push(Change { down: Down::Matrix(self.add(Recipe::stack(downs))), ups });
        }
        own
    }

    /// The `pieces` of `matrix`, which reads the shrunk columns from `first` on. Neighbouring pieces become one.
    fn ups(&mut self, matrix: &Recipe, pieces: &[Piece], first: usize) -> Vec<Up<usize>> {
        let rank = matrix.cols.next_multiple_of(RANK_ALIGNMENT);
        let up = |neighbours: &[Piece]| {
            let stacked = Recipe::stack(neighbours.iter().map(|piece| matrix.slice_rows(piece.rows.clone())).collect());
            let (rows, first_output) = (stacked.rows, neighbours[0].first_output);
            Up {
                first_output,
                reads: first..first + rank,
                matrix: self.add(stacked.padded([rows, rank])),
                rows: 0..rows,
            }
        };
        pieces.chunk_by(|a, b| a.first_output + a.rows.len() == b.first_output).map(up).collect()
    }

    /// A whole matrix is a Kronecker product whose first factor is one.
    fn dense(&mut self, matrix: &Recipe, pieces: &[Piece], target: &ProjectionTarget) -> Change<usize> {
        let (matrix, weights) = (columns(matrix, target), self.add(Recipe::constant([1, 1], 1.0)));
        Change { down: Down::Mix { weights, run: matrix.cols, first_input: 0 }, ups: self.ups(&matrix, pieces, 0) }
    }

    /// Block `i` of the product's rows is `second` applied to run `i` of the mixed input.
    fn kronecker(
        &mut self,
        [first, second]: [&Recipe; 2],
        pieces: &[Piece],
        target: &ProjectionTarget,
    ) -> Change<usize> {
        let (height, rank) = (second.rows, second.cols.next_multiple_of(RANK_ALIGNMENT));
        let (weights, matrix) = (self.add(first.clone()), self.add(second.clone().padded([height, rank])));
        let ups = pieces.iter().flat_map(|Piece { rows, first_output }| {
            (rows.start / height..rows.end.div_ceil(height)).map(move |block| {
                let (top, start) = (block * height, rows.start.max(block * height));
                Up {
                    first_output: first_output + start - rows.start,
                    reads: block * rank..(block + 1) * rank,
                    matrix,
                    rows: start - top..height.min(rows.end - top),
                }
            })
        });
        let first_input = if let Columns::Share(share) = &target.columns { share.start } else { 0 };
        Change { down: Down::Mix { weights, run: second.cols, first_input }, ups: ups.collect() }
    }
}

/// Each form that changes any of `origins`, with its pieces in the order of the outputs.
fn pieces(changes: &Changes, origins: &[Origin]) -> Vec<(usize, Vec<Piece>)> {
    let (mut forms, mut first_output) = (std::collections::BTreeMap::<_, Vec<_>>::new(), 0);
    for Origin { layer, rows, .. } in origins.iter().filter(|origin| !origin.rows.is_empty()) {
        for place in changes.weights.get(layer).into_iter().flatten() {
            let rows = place.first + rows.start..place.first + rows.end;
            forms.entry(place.form).or_default().push(Piece { rows, first_output });
        }
        first_output += rows.len();
    }
    forms.into_iter().collect()
}

/// `matrix`, which has a column for each of a layer's inputs, with the columns that the projection has.
fn columns(matrix: &Recipe, target: &ProjectionTarget) -> Recipe {
    match target.columns {
        Columns::Share(ref share) if share.len() < target.inputs => matrix.pick_columns(share.clone().collect()),
        Columns::Patch { pixels } => {
            matrix.pick_columns((0..pixels).flat_map(|pixel| (pixel..target.inputs).step_by(pixels)).collect())
        }
        _ => matrix.clone(),
    }
}

/// What is added to a vector, as a column, unless nothing is.
fn vector(changes: &Changes, target: &VectorTarget) -> Option<Recipe> {
    let delta = |origin: &Origin| changes.vectors.get(&(origin.layer.clone(), target.parameter));
    let part = |origin: &Origin| match delta(origin) {
        Some(delta) => delta.slice_rows(origin.rows.clone()),
        None => Recipe::constant([origin.rows.len(), 1], 0.0),
    };
    let is_changed = target.origins.iter().any(|origin| delta(origin).is_some());
    is_changed.then(|| Recipe::stack(target.origins.iter().map(part).collect()))
}
