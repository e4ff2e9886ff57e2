// Elementwise operations. Each is launched with one thread for every eight values of `out`.
#include "matrix.cuh"

// Mirrors `Copies` in the cuda crate.
struct Copies {
    Matrix pairs[16][2];
};

// Several copies in one launch. Pair blockIdx.y is (destination, source), each f32 or bf16. The grid's x covers the
// largest pair.
KERNEL void copy(BY_VALUE Copies copies) {
    const auto& [out, x] = copies.pairs[blockIdx.y];
    const auto [row, col, inside] = place_in(out);
    follow_previous_kernel();
    if (inside) store(out, row, col, load(x, row, col));
}

// `terms` is a stack of matrices shaped like `out`, which receives their sum. Either may be f32 or bf16.
KERNEL void sum(Matrix out, Matrix terms) {
    const auto [row, col, inside] = place_in(out);
    follow_previous_kernel();
    if (!inside) return;
    Eight total{};
    // So many loads are in flight together.
    constexpr int BATCH = 4;
    for (i64 first = row; first < terms.rows; first += BATCH * out.rows) {
        Eight x[BATCH] = {};
        const auto term = [&](int turn) { return first + i64(turn) * out.rows; };
        if (terms.is_f32) UNROLLED(turn, BATCH) { if (term(turn) < terms.rows) x[turn] = load_f32(terms.f32(term(turn), col)); }
        else UNROLLED(turn, BATCH) x[turn] = unpack(term(turn) < terms.rows ? terms.packed(term(turn), col) : uint4{});
        UNROLLED(turn, BATCH) EACH(i) total[i] += x[turn][i];
    }
    store(out, row, col, total);
}

// A linear cross-fade from `from` to `out`, in place, for blending VAE tiles. It runs down the rows if `channels` is
// zero, and otherwise along each row, whose pixels are `channels` values wide.
KERNEL void fade(Matrix out, Matrix from, int channels) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    const float along = channels ? float(col / channels) / (out.cols / channels) : float(row) / out.rows;
    Eight x = unpack(out.packed(row, col));
    const Eight start = unpack(from.packed(row, col));
    EACH(i) x[i] = start[i] * (1 - along) + x[i] * along;
    out.packed(row, col) = pack(x);
}

// out = x + factor * y. Each matrix may be f32 or bf16.
KERNEL void add_scaled(Matrix out, Matrix x, Matrix y, float factor) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight sum = load(x, row, col);
    const Eight addend = load(y, row, col);
    EACH(i) sum[i] += factor * addend[i];
    store(out, row, col, sum);
}

// out = x * factor + addend. Each matrix may be f32 or bf16.
KERNEL void multiply_add(Matrix out, Matrix x, Matrix factor, Matrix addend) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight sum = load(addend, row, col);
    const Eight values = load(x, row, col), factors = load(factor, row, col);
    EACH(i) sum[i] += values[i] * factors[i];
    store(out, row, col, sum);
}

// Each row of `out` gets the sum of |x - from| over that row, the sum of |from|, and six zeros. This one is launched
// with a warp for each row.
KERNEL void distances(Matrix out, Matrix x, Matrix from) {
    const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    if (row >= out.rows) return;
    float change = 0, size = 0;
    for (int col = lane * 8; col < x.cols; col += 32 * 8) {
        const Eight now = load(x, row, col), before = load(from, row, col);
        EACH(i) change += fabsf(now[i] - before[i]), size += fabsf(before[i]);
    }
    const Eight sums{{reduce_lanes(change, Sum{}), reduce_lanes(size, Sum{})}};
    if (lane == 0) store(out, row, 0, sums);
}

KERNEL void apply_silu(Matrix out, Matrix in) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(in.packed(row, col));
    EACH(i) x[i] = silu(x[i]);
    out.packed(row, col) = pack(x);
}

KERNEL void apply_exact_gelu(Matrix out, Matrix in) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(in.packed(row, col));
    EACH(i) x[i] = 0.5f * x[i] * (1 + erff(x[i] * 0.70710678f));
    out.packed(row, col) = pack(x);
}

KERNEL void apply_quick_gelu(Matrix out, Matrix in) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(in.packed(row, col));
    EACH(i) x[i] = silu(1.702f * x[i]) * (1 / 1.702f);
    out.packed(row, col) = pack(x);
}

// `in` is twice as wide as `out`: the gates, and then what they multiply.
KERNEL void apply_gated_gelu(Matrix out, Matrix in) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(in.packed(row, col));
    const Eight up = unpack(in.packed(row, out.cols + col));
    EACH(i) x[i] = gelu(x[i]) * up[i];
    out.packed(row, col) = pack(x);
}

// A convolution's epilogue: out += bias + residual. `bias` has a value for each column, and `residual` is optional.
KERNEL void add_bias(Matrix out, Matrix bias, Matrix residual) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    Eight x = unpack(out.packed(row, col));
    const Eight shift = unpack(bias.packed(0, col)), skip = residual.data ? unpack(residual.packed(row, col)) : Eight{};
    EACH(i) x[i] += shift[i] + skip[i];
    out.packed(row, col) = pack(x);
}
