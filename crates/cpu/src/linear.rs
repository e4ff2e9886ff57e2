//! Linear layers, and what adapters add to them.

use omni_backend::{Activation, Down, Epilogue, Linear, RANK_ALIGNMENT, Result, Shrink, Tensor, Update};

use crate::{Matrix, rows};

pub(crate) fn linear(
    x: &Matrix,
    layer: &Linear<Matrix>,
    updates: &[Update<Matrix>],
    epilogue: Epilogue,
) -> Result<Matrix> {
    let mut y = x.rounded(layer.weight.precision())?.times_transposed(&layer.weight)?;
    if let Some(bias) = &layer.bias {
        y = rows::add_bias(&y, bias, None)?;
    }
    for update in updates {
        let rectangle = y.slice_rows(update.rows()).slice_cols(update.outputs());
        rectangle.assign(&rectangle.zip(&update.shrunk.times_transposed(&update.up)?, |y, added| y + added)?)?;
    }
    let activated = match epilogue.activation {
        Activation::None => y,
        Activation::Gelu => y.map(rows::gelu)?,
        Activation::Swiglu => {
            let (gate, up) = (y.slice_cols(0..y.cols() / 2), y.slice_cols(y.cols() / 2..y.cols()));
            gate.zip(&up, |gate, up| rows::silu(gate) * up)?
        }
    };
    activated.rounded(epilogue.precision)
}

pub(crate) fn shrink(x: &Matrix, Shrink { rows, down, scale }: &Shrink<Matrix>) -> Result<Matrix> {
    let x = x.slice_rows(rows.clone());
    match down {
        Down::Matrix(matrix) => x.times_transposed(matrix)?.map(|value| scale * value),
        Down::Mix { weights, run, first_input } => {
            let (input, weights) = (x.view(), weights.view());
            Matrix::from_rows(x.rows(), down.width(), |row, out| {
                for (mixed, weights) in out.chunks_exact_mut(run.next_multiple_of(RANK_ALIGNMENT)).zip(weights.iter()) {
                    for (col, value) in (*first_input..).zip(input.row(row)) {
                        mixed[col % run] += scale * weights[col / run] * value;
                    }
                }
            })
        }
    }
}
