// GroupNorm of a channels-last image, in three kernels: `channel_sums`, `moments` and `group_norm`.
//
// The first and last use blocks of (channels / 8, some pixels) threads that stride over the image, so a thread stays on
// the same eight channels. Sums are taken in a fixed order, without atomics: the same input gives the same picture.
#include "matrix.cuh"

// Rows whose loads a thread has in flight together.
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

// Row b of f32 `partials` receives block b's sum for each channel, followed by its sum of squares for each channel.
// Needs 64 bytes of shared memory a thread.
KERNEL void channel_sums(Matrix partials, Matrix x) {
    extern __shared__ float totals[];
    Eight sums{}, squares{};
    follow_previous_kernel();
    each_pixel(x, [&](i64, const Eight& values) { EACH(i) sums[i] += values[i], squares[i] += values[i] * values[i]; });
    float* own = totals + threadIdx.y * partials.cols + threadIdx.x * 8;
    EACH(i) own[i] = sums[i], own[x.cols + i] = squares[i];
    __syncthreads();

    for (int col = threadIdx.y * blockDim.x + threadIdx.x; col < partials.cols; col += blockDim.x * blockDim.y) {
        float total = 0;
        for (int row = 0; row < blockDim.y; ++row) total += totals[row * partials.cols + col];
        *partials.f32(blockIdx.x, col) = total;
    }
}

// Sums the rows of `partials` and divides by `pixels`, which gives each channel's mean and mean square. `moments` must
// be contiguous. One block of eight warps for every eight columns.
KERNEL void moments(Matrix moments, Matrix partials, float pixels) {
    constexpr int WARPS = 8;
    __shared__ Eight of_warps[WARPS];
    Eight total{};
    follow_previous_kernel();
    for (int first = threadIdx.x; first < partials.rows; first += BATCH * 32 * WARPS) {
        Eight parts[BATCH] = {};
        UNROLLED(turn, BATCH) if (const int row = first + turn * 32 * WARPS; row < partials.rows) parts[turn] = load_f32(partials.f32(row, blockIdx.x * 8));
        UNROLLED(turn, BATCH) EACH(i) total[i] += parts[turn][i];
    }
    EACH(i) total[i] = reduce_lanes(total[i], Sum{});
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
    __syncthreads();
    if (threadIdx.x >= 8) return;
    float sum = 0;
    for (const Eight& own : of_warps) sum += own[threadIdx.x];
    *moments.f32(0, blockIdx.x * 8 + threadIdx.x) = sum / pixels;
}

// Normalises `x` by `moments`, applies `weight` and `bias`, and optionally SiLU. Needs 8 bytes of shared memory a
// group.
KERNEL void group_norm(Matrix out, Matrix x, Matrix moments, Matrix weight, Matrix bias, int groups, float eps,
                       int with_silu) {
    extern __shared__ float2 mean_and_factor[];
    const int col = threadIdx.x * 8, size = x.cols / groups;
    follow_previous_kernel();
    for (int group = threadIdx.y * blockDim.x + threadIdx.x; group < groups; group += blockDim.x * blockDim.y) {
        float mean = 0, square = 0;
        for (int i = group * size; i < (group + 1) * size; ++i) mean += *moments.f32(0, i), square += *moments.f32(1, i);
        mean /= size, square /= size;
        mean_and_factor[group] = {mean, rsqrtf(fmaxf(fmaf(mean, -mean, square), 0) + eps)};
    }
    __syncthreads();

    Eight scale = unpack(weight.packed(0, col)), shift = unpack(bias.packed(0, col));
    EACH(i) {
        const auto [mean, factor] = mean_and_factor[(col + i) / size];
        scale[i] *= factor;
        shift[i] -= mean * scale[i];
    }
    each_pixel(x, [&](i64 row, Eight values) {
        EACH(i) values[i] = values[i] * scale[i] + shift[i];
        if (with_silu) EACH(i) values[i] = silu(values[i]);
        out.packed(row, col) = pack(values);
    });
}
