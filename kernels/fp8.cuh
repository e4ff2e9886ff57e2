// FP8 in the E4M3 format: writing it a row at a time, and finishing its products. `fp8.rs` in the backend crate rounds
// weights in the same way.
#pragma once
#include "matrix.cuh"

constexpr float FP8_MAX = 448;
constexpr u32 FP8_ONE = 0x38;
// What stands in for the largest magnitude of values that are all zero.
constexpr float LEAST_REACH = 1e-30f;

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
        largest = fmaxf(block.largest(largest), LEAST_REACH);
        if (threadIdx.x == 0) scales[row] = largest * (1 / FP8_MAX);
        return FP8_MAX / largest;
    }

    INLINE uint2* eights(int row, int col) const { return reinterpret_cast<uint2*>(data + col + i64(row) * stride); }
};

// The codes of four values, `a` first in memory.
INLINE u32 encode(float a, float b, float c, float d, float stretch) {
    u16 low = 0, high = 0;
#if __CUDA_ARCH__ >= 890
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(low) : "f"(b * stretch), "f"(a * stretch));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(high) : "f"(d * stretch), "f"(c * stretch));
#else
    // The host refuses FP8 on such a GPU.
    __trap();
#endif
    return low | u32(high) << 16;
}

INLINE uint2 encode(const Eight& x, float stretch) {
    return {encode(x[0], x[1], x[2], x[3], stretch), encode(x[4], x[5], x[6], x[7], stretch)};
}
