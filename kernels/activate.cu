// What follows a product when no other kernel can take it on: its FP8 factors, an activation, and rounding to bf16 in
// `out` or to FP8 in `quantized`. With neither factors nor an activation, it just quantises.
//
// One block a row, with a thread for every 32 values of the result, rounded up to whole warps. The row stays in registers.
#include "fp8.cuh"

constexpr int PIECES = 4;

// Mirrors `Activation` in the cuda crate. For SWIGLU, `sums` has every gate's column and then every up's.
enum Activation { NONE, GELU, SWIGLU };

KERNEL void __launch_bounds__(1024) activate(Matrix out, Fp8Matrix quantized, Matrix sums, Factors factors, int activation) {
    __shared__ float scratch[32];
    follow_previous_kernel();
    // The rows that were written last are the likeliest to be in L2.
    const int row = sums.rows - 1 - blockIdx.x, width = activation == SWIGLU ? sums.cols / 2 : sums.cols;
    const auto each = [&](auto visit) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            if (const int col = (piece * blockDim.x + threadIdx.x) * 8; col < width) visit(piece, col);
        }
    };

    uint4 pieces[PIECES], ups[PIECES];
    each([&](int piece, int col) { pieces[piece] = sums.packed(row, col); });
    if (activation == SWIGLU) each([&](int piece, int col) { ups[piece] = sums.packed(row, width + col); });
    float largest = 0;
    each([&](int piece, int col) {
        Eight x = factors.apply(pieces[piece], row, col);
        if (activation == GELU) {
            EACH(i) x[i] = gelu(x[i]);
        } else if (activation == SWIGLU) {
            const Eight up = factors.apply(ups[piece], row, width + col);
            EACH(i) x[i] = silu(x[i]) * up[i];
        }
        pieces[piece] = pack(x);
        if (out.data) out.packed(row, col) = pieces[piece];
        else largest = magnitude(unpack(pieces[piece]), largest);
    });
    if (out.data) return;

    const float stretch = quantized.begin_row(row, largest, scratch);
    each([&](int piece, int col) { quantized.store(row, col, unpack(pieces[piece]), stretch); });
}
