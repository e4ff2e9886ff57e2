// FP8 in the E4M3 format: writing it a row at a time, and finishing its products. `fp8.rs` in the backend crate rounds
// weights in the same way.
#pragma once
#include "matrix.cuh"

// What turns the sums of an FP8 product into its values. Mirrors `FactorsView` in the cuda crate. Any other matrix has none.
struct Factors {
    // The scales of the input's rows, and of the weight's.
    const float *rows, *cols;
    const u16* bias;

    // Those of eight neighbouring columns.
    struct Columns {
        Eight scales;
        uint4 bias;

        INLINE Eight apply(uint4 sums, float row_scale) const {
            Eight x = unpack(sums);
            const Eight shift = unpack(bias);
            EACH(i) x[i] = fmaf(x[i] * row_scale, scales[i], shift[i]);
            return x;
        }
    };

    INLINE float of_row(int row) const { return rows ? rows[row] : 1; }

    INLINE Columns of_columns(int col) const {
        return {rows ? load_f32(cols + col) : Eight{}, bias ? *reinterpret_cast<const uint4*>(bias + col) : uint4{}};
    }
};

// The largest of `so_far` and the magnitudes of `x`.
INLINE float magnitude(const Eight& x, float so_far) {
    EACH(i) so_far = fmaxf(so_far, fabsf(x[i]));
    return so_far;
}

// The same for packed bf16, whose magnitudes are ordered as integers.
INLINE float magnitude(uint4 x, float so_far) {
    constexpr u32 UNSIGNED = 0x7fff7fff;
    const u32 two = __vmaxu2(__vmaxu2(x.x & UNSIGNED, x.y & UNSIGNED), __vmaxu2(x.z & UNSIGNED, x.w & UNSIGNED));
    return fmaxf(so_far, widen(max(two >> 16, two & 0xffff)));
}

// Mirrors `Fp8View` in the cuda crate. A value is its code's times its row's scale.
struct Fp8Matrix {
    u8* data;
    float* scales;
    int stride;

    // Sets the row's scale from the `largest` magnitude that each thread of the block has, and gives its inverse.
    INLINE float begin_row(int row, float largest, BlockReducer& block) const {
        constexpr float MAX = 448;
        largest = fmaxf(block.largest(largest), 1e-30f);
        if (threadIdx.x == 0) scales[row] = largest * (1 / MAX);
        return MAX / largest;
    }

    INLINE uint2* eights(int row, int col) const { return reinterpret_cast<uint2*>(data + col + i64(row) * stride); }
};

INLINE uint2 encode(const Eight& x, float stretch) {
    u16 pairs[4] = {};
#if __CUDA_ARCH__ >= 890
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(x[2 * i + 1] * stretch), "f"(x[2 * i] * stretch));
    }
#else
    // The host refuses FP8 on such a GPU.
    __trap();
#endif
    return {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
}
