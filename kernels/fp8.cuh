// FP8 in the E4M3 format: writing it a row at a time, and finishing its products. `fp8.rs` in the backend crate rounds
// weights in the same way.
#pragma once
#include "matrix.cuh"

// What turns the sums of an FP8 product into its values. Mirrors `FactorsView` in the cuda crate. Any other matrix has none.
struct Factors {
    // The scales of the input's rows, and of the weight's.
    const float *rows, *cols;
    const u16* bias;

    INLINE Eight apply(uint4 sums, int row, int col) const {
        Eight x = unpack(sums);
        if (!rows) return x;
        const Eight scales = load_f32(cols + col), shift = unpack(bias ? *reinterpret_cast<const uint4*>(bias + col) : uint4{});
        EACH(i) x[i] = fmaf(x[i] * rows[row], scales[i], shift[i]);
        return x;
    }
};

// The largest of `so_far` and the magnitudes of `x`.
INLINE float magnitude(const Eight& x, float so_far) {
    EACH(i) so_far = fmaxf(so_far, fabsf(x[i]));
    return so_far;
}

// Mirrors `Fp8View` in the cuda crate. A value is its code's times its row's scale.
struct Fp8Matrix {
    u8* data;
    float* scales;
    i64 stride;

    // Sets the row's scale from the `largest` magnitude that each thread of the block has, and gives its inverse.
    INLINE float begin_row(int row, float largest, float (&scratch)[32]) const {
        constexpr float MAX = 448;
        largest = fmaxf(reduce_block(largest, Max{}, scratch), 1e-30f);
        if (threadIdx.x == 0) scales[row] = largest / MAX;
        return MAX / largest;
    }

    INLINE void store(int row, int col, const Eight& x, float stretch) const {
#if __CUDA_ARCH__ >= 890
        u16 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(x[2 * i + 1] * stretch), "f"(x[2 * i] * stretch));
        }
        *reinterpret_cast<uint2*>(data + row * stride + col) = {pairs[0] | u32(pairs[1]) << 16, pairs[2] | u32(pairs[3]) << 16};
#else
        // The host refuses FP8 on such a GPU.
        __trap();
#endif
    }
};
