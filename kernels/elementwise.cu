// Operations on single values. Each is launched with one thread for every eight values of `out`.
#include "matrix.cuh"

// Mirrors `Copies` in the cuda crate.
struct Copies {
    Matrix pairs[16][2];
};

// Pair blockIdx.y is (out, x), each f32 or bf16. The grid is as wide as the largest needs.
KERNEL void copy(BY_VALUE Copies copies) {
    const auto& [out, x] = copies.pairs[blockIdx.y];
    const auto [row, col, inside] = place_in(out);
    if (inside) store(out, row, col, load(x, row, col));
}

// Adds up the matrices shaped like `out` that lie end to end in `terms`. Either may be f32 or bf16.
KERNEL void sum(Matrix out, Matrix terms) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight total{};
    for (i64 term = row; term < terms.rows; term += out.rows) {
        const Eight x = load(terms, term, col);
        EACH(i) total[i] += x[i];
    }
    store(out, row, col, total);
}

// Passes from `from` into `out`'s own values: down the rows, or if `channels` is not zero, across pixels that wide.
KERNEL void fade(Matrix out, Matrix from, int channels) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    const float along = channels ? float(col / channels) / (out.cols / channels) : float(row) / out.rows;
    Eight x = unpack(out.packed(row, col));
    const Eight start = unpack(from.packed(row, col));
    EACH(i) x[i] = start[i] * (1 - along) + x[i] * along;
    out.packed(row, col) = pack(x);
}

// Any matrix may be f32 or bf16.
KERNEL void add_scaled(Matrix out, Matrix x, Matrix y, float factor) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight sum = load(x, row, col);
    const Eight addend = load(y, row, col);
    EACH(i) sum[i] += factor * addend[i];
    store(out, row, col, sum);
}

KERNEL void apply_silu(Matrix out, Matrix in) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(in.packed(row, col));
    EACH(i) x[i] = silu(x[i]);
    out.packed(row, col) = pack(x);
}

// Finishes a convolution in place. `bias` has a value for each column, and `residual` may be left out.
KERNEL void add_bias(Matrix out, Matrix bias, Matrix residual) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(out.packed(row, col));
    const Eight shift = unpack(bias.packed(0, col)), skip = residual.data ? unpack(residual.packed(row, col)) : Eight{};
    EACH(i) x[i] += shift[i] + skip[i];
    out.packed(row, col) = pack(x);
}
