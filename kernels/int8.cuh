// Quantising a row to INT8, after a Hadamard rotation of each group of its columns. `int8.rs` in the backend crate
// explains the format, and quantises weights with the same arithmetic in the same order.
#pragma once
#include "codes.cuh"
#include "row.cuh"

constexpr float INT8_LARGEST = 127;
// A warp holds this many consecutive columns in each piece, so a group never spans warps.
constexpr int LARGEST_GROUP = 256;
// Adding this rounds a small f32 to an integer, ties to even, and leaves that integer in the sum's low byte.
constexpr float ROUNDER = 3 << 22;

// Rotates one piece of each lane. The whole warp must call this.
INLINE void rotate_groups(Eight& x, int group) {
    const u32 lane = threadIdx.x % 32;
    EACH(i) {
        const u32 col = 8 * lane + i;
        x[i] = __uint_as_float(__float_as_uint(x[i]) ^ __popc(col & col >> 1 & 0x55) << 31);
    }
#pragma unroll
    for (int half = 1; half < 8; half *= 2) {
        const Eight before = x;
        EACH(i) x[i] = i & half ? before[i ^ half] - before[i] : before[i] + before[i ^ half];
    }
#pragma unroll
    for (int lanes = 1; lanes < 32; lanes *= 2) {
        const float sign = lane & lanes ? -1 : 1;
        if (8 * lanes < group) EACH(i) x[i] = fmaf(x[i], sign, __shfl_xor_sync(ALL_LANES, x[i], lanes));
    }
}

// Writes row `index`, which is `width` wide, from the block's `pieces`. Those past the row's end must be zero.
INLINE void store_int8(const Codes& to, int index, int width, Eight (&pieces)[PIECES], BlockReducer& block) {
    const Row row(width);
    const int group = min(width & -width, LARGEST_GROUP);
    // As integers, magnitudes keep their order and NaN is the largest. No code stands for NaN, so the scale must.
    u32 bits = __float_as_uint(LEAST_REACH);
#pragma unroll
    for (Eight& x : pieces) {
        rotate_groups(x, group);
        EACH(i) bits = max(bits, __float_as_uint(x[i]) & 0x7fffffff);
    }
    const float largest = block.largest(__uint_as_float(bits)), stretch = INT8_LARGEST / largest;
    if (threadIdx.x == 0) to.scales[index] = largest / (INT8_LARGEST * sqrtf(group));
    uint2* codes = to.eights(index, row.col);
    row.each([&](int piece, int at) {
        u32 n[8];
        EACH(i) n[i] = __float_as_uint(__fadd_rn(__fmul_rn(pieces[piece][i], stretch), ROUNDER));
        codes[at] = {gather_bytes(n[0], n[1], n[2], n[3]), gather_bytes(n[4], n[5], n[6], n[7])};
    });
}
