// Operations on single values. Each is launched with one thread for every eight values of `out`.
#include "matrix.cuh"

// Either matrix may be f32 or bf16.
KERNEL void copy(Matrix out, Matrix x) {
    const auto [row, col, inside] = place_in(out);
    if (inside) store(out, row, col, load(x, row, col));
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

// silu(gate) * up, or silu(gate) alone.
KERNEL void gated_silu(Matrix out, Matrix gate, Matrix up) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(gate.packed(row, col));
    const Eight factor = up.data ? unpack(up.packed(row, col)) : Eight{{1, 1, 1, 1, 1, 1, 1, 1}};
    EACH(i) x[i] = silu(x[i]) * factor[i];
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
