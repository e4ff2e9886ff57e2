// Group normalisation of a channels-last image, in three steps: partial sums, their total, and the normalisation.
//
// The first and last use blocks of (channels / 8, some pixels) threads that stride over the image, so a thread stays on
// the same eight channels. Sums are taken in a fixed order, without atomics: the same input gives the same picture.
#include "matrix.cuh"

// Pixels whose loads a thread has in flight together.
constexpr int BATCH = 4;

template <typename Visit>
INLINE void each_pixel(const Matrix& x, Visit visit) {
    const i64 step = gridDim.x * blockDim.y;
    for (i64 first = blockIdx.x * blockDim.y + threadIdx.y; first < x.rows; first += BATCH * step) {
        uint4 loaded[BATCH];
#pragma unroll
        for (int turn = 0; turn < BATCH; ++turn) {
            if (first + turn * step < x.rows) loaded[turn] = x.packed(first + turn * step, threadIdx.x * 8);
        }
#pragma unroll
        for (int turn = 0; turn < BATCH; ++turn) {
            if (first + turn * step < x.rows) visit(first + turn * step, unpack(loaded[turn]));
        }
    }
}

// Row b of f32 `partials` gets block b's (sum, sum of squares) for each group. Needs 64 shared bytes a thread.
KERNEL void group_sums(Matrix partials, Matrix x) {
    extern __shared__ float2 totals[];
    Eight sums{}, squares{};
    each_pixel(x, [&](i64, const Eight& values) { EACH(i) sums[i] += values[i], squares[i] += values[i] * values[i]; });
    EACH(i) totals[threadIdx.y * x.cols + threadIdx.x * 8 + i] = {sums[i], squares[i]};
    __syncthreads();

    const int groups = partials.cols / 2, size = x.cols / groups;
    for (int group = threadIdx.y * blockDim.x + threadIdx.x; group < groups; group += blockDim.x * blockDim.y) {
        float2 total{};
        for (int index = 0; index < blockDim.y * size; ++index) {
            const float2 part = totals[index / size * x.cols + group * size + index % size];
            total.x += part.x, total.y += part.y;
        }
        *reinterpret_cast<float2*>(partials.f32(blockIdx.x, 2 * group)) = total;
    }
}

// One block for each column of `partials`.
KERNEL void group_moments(Matrix moments, Matrix partials, float count) {
    __shared__ float scratch[32];
    float total = 0;
    for (int row = threadIdx.x; row < partials.rows; row += blockDim.x) total += *partials.f32(row, blockIdx.x);
    total = reduce_block(total, Sum{}, scratch);
    if (threadIdx.x == 0) *moments.f32(0, blockIdx.x) = total / count;
}

KERNEL void group_norm(Matrix out, Matrix x, Matrix moments, Matrix weight, Matrix bias, float eps, int with_silu) {
    const int col = threadIdx.x * 8, size = x.cols / (moments.cols / 2);
    Eight scale = unpack(weight.packed(0, col)), shift = unpack(bias.packed(0, col));
    EACH(i) {
        const float* group = moments.f32(0, (col + i) / size * 2);
        scale[i] *= rsqrtf(fmaxf(fmaf(group[0], -group[0], group[1]), 0) + eps);
        shift[i] -= group[0] * scale[i];
    }
    each_pixel(x, [&](i64 row, Eight values) {
        EACH(i) values[i] = values[i] * scale[i] + shift[i];
        if (with_silu) EACH(i) values[i] = silu(values[i]);
        out.packed(row, col) = pack(values);
    });
}
