//! Weights as the CPU holds them: in f32 whatever their precision, or packed.

use omni_backend::{Packed, Result, Tensor, Weight};

use crate::Matrix;

/// Writes a weight's values, rounded to its precision, or the words of a packed one.
pub(crate) fn convert(weight: &Weight<'_>, out: &mut [f32]) {
    if weight.is_packed() {
        return weight.read_words(0..weight.rows(), bytemuck::cast_slice_mut(out));
    }
    if !weight.precision.is_8_bit() {
        return weight.read(0..weight.rows(), out);
    }
    let (mut codes, mut scale) = (vec![0; weight.cols()], [0.0]);
    for (row, out) in out.chunks_exact_mut(weight.cols()).enumerate() {
        weight.read_quantized(row..row + 1, &mut codes, &mut scale);
        weight.precision.dequantize(&codes, scale[0], out);
    }
}

pub(crate) fn load(weight: &Weight<'_>) -> Result<Matrix> {
    let mut values = vec![0.0; weight.values()];
    convert(weight, &mut values);
    Ok(Matrix::new(values, weight.cols())?.already_in(weight.precision))
}

pub(crate) fn unpack(words: &Matrix, packed: &Packed) -> Result<Matrix> {
    let words = words.reshape(words.rows() * words.cols());
    let view = words.view();
    let bytes = bytemuck::cast_slice(view.row(0));
    Matrix::from_rows(packed.rows(), packed.cols, |row, out| packed.read_row(bytes, row, out))?
        .rounded(packed.precision)
}
