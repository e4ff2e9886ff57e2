// A convolution, from 1x1 to 3x3, of a channels-last image on Hopper, fused with its bias and residual. Unlike cuDNN it needs
// no execution plan for each shape, so the first image of a size takes no longer than the second.
//
// The kernel is persistent: one block for each multiprocessor loops over tiles of 16 x 16 pixels and 128 output
// channels. A small image has *low* tiles of 8 rows, so that more multiprocessors get one. A block's first warpgroup only
// issues copies, and the other two take half the rows each. A patch of the input is fetched once for each column of the
// filter, since the taps of a column read the same patch, each one row of pixels lower. TMA supplies zeros beyond the
// image's edge and beyond its last channel.
#include "sweep.cuh"
#include "wgmma.cuh"

constexpr int GROUPS = 2;
constexpr int WIDTH = 16;
// An MMA takes so many rows of pixels, one for each warp.
constexpr int MMA_ROWS = 4;
constexpr int OUTPUTS = 128;
constexpr int PATCH_STAGES = 3, WEIGHT_STAGES = 5;

template <int HEIGHT>
struct Shared {
    Panel<(HEIGHT + 2) * WIDTH> patches[PATCH_STAGES];
    Panel<OUTPUTS> weights[WEIGHT_STAGES];
    Outlet outlets[4 * GROUPS];
    Ring<PATCH_STAGES> patch_ring;
    Ring<WEIGHT_STAGES> weight_ring;
};

// Mirrors `ConvOperands` in the cuda crate.
struct Operands {
    ImageMap x;
    TensorMap<OUTPUTS> w;
    Matrix out, bias, residual;
    Sweep sweep;
    int side;
    // The size of one pixel of x, with all its channels.
    int pixel_bytes;
};

// Calls `visit` with the top row, left column and first output channel of each of this block's tiles.
template <int HEIGHT, typename Visit>
INLINE void each_tile(const Operands& op, Visit visit) {
    const int deep = (op.out.cols + OUTPUTS - 1) / OUTPUTS, across = (op.sweep.width + WIDTH - 1) / WIDTH;
    for (int tile = blockIdx.x; tile / deep / across * HEIGHT < op.sweep.height; tile += gridDim.x) {
        visit(tile / deep / across * HEIGHT, tile / deep % across * WIDTH, tile % deep * OUTPUTS);
    }
}

template <int HEIGHT>
INLINE void fetch(const Operands& op, Shared<HEIGHT>& shared) {
    u32 patch = 0, weight = 0;
    each_tile<HEIGHT>(op, [&](int top, int left, int col) {
        for (int byte = 0; byte < op.pixel_bytes; byte += PANEL_BYTES) {
#pragma unroll 1
            for (int across = 0; across < op.side; ++across, ++patch) {
                Barrier& landed = shared.patch_ring.produce(patch, sizeof(shared.patches[0]));
                op.x.load(&shared.patches[patch % PATCH_STAGES], top - op.sweep.above, left + across - op.sweep.before, byte, landed);
#pragma unroll 1
                for (int down = 0; down < op.side; ++down, ++weight) {
                    Barrier& landed = shared.weight_ring.produce(weight, sizeof(shared.weights[0]));
                    op.w.load(&shared.weights[weight % WEIGHT_STAGES], col, (down * op.side + across) * op.pixel_bytes + byte, landed);
                }
            }
        }
    });
}

template <int HEIGHT>
INLINE void compute(const Operands& op, Shared<HEIGHT>& shared, int warp) {
    // The parts of a warpgroup's rows, each with an accumulator.
    constexpr int PARTS = HEIGHT / GROUPS / MMA_ROWS;
    const auto first_row = [&](int part) { return (warp / 4 * PARTS + part) * MMA_ROWS; };
    const int steps = (op.pixel_bytes + PANEL_BYTES - 1) / PANEL_BYTES * op.side * op.side;
    u32 patch = 0, weight = 0;
    // Each tile's first MMA overwrites the sums. But NVRTC 12.4 makes every MMA wait if they start undefined.
    float sums[PARTS][OUTPUTS / 2] = {};
    each_tile<HEIGHT>(op, [&](int top, int left, int col) {
        int first[PARTS], end[PARTS];
        uint4 residuals[PARTS][Outlet::TURNS] = {};
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const int y = top + first_row(part) + warp % 4;
            first[part] = y * op.sweep.pitch + left, end[part] = y < op.sweep.height ? y * op.sweep.pitch + op.sweep.width : 0;
            // The residual is loaded before the MMAs, so that the epilogue does not wait for it.
            if (op.residual.data) Outlet::each(op.out, first[part], end[part], col, [&](int turn, int row, int col) { residuals[part][turn] = op.residual.packed(row, col); });
        }
        uint4 bias{};
        Outlet::each(op.out, 0, 2, col, [&](int, int, int col) { bias = op.bias.packed(0, col); });

        for (int step = 0, down = 0; step < steps; ++step, ++weight) {
            if (down == 0) shared.patch_ring.acquire(patch);
            shared.weight_ring.acquire(weight);
            const Operand x(shared.patches[patch % PATCH_STAGES].bytes[(first_row(0) + down) * WIDTH]), w(&shared.weights[weight % WEIGHT_STAGES]);
            begin_mmas();
#pragma unroll
            for (int byte = 0; byte < PANEL_BYTES; byte += MMA_BYTES) {
                for (int part = 0; part < PARTS; ++part) mma(sums[part], x.at(part * sizeof(Panel<MMA_ROWS * WIDTH>) + byte), w.at(byte), byte > 0 || step > 0);
            }
            commit_mmas();
            await_mmas<1>();
            if (step > 0) shared.weight_ring.release(weight - 1);
            if (step > 0 && down == 0) shared.patch_ring.release(patch - 1);
            if (++down == op.side) down = 0, ++patch;
        }
        for (auto& own : sums) finish_mmas(own);
        shared.weight_ring.release(weight - 1), shared.patch_ring.release(patch - 1);

#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            Outlet& outlet = shared.outlets[warp];
            outlet.fill([&](int i) -> float2 { return {sums[part][i], sums[part][i + 1]}; });
            Outlet::each(op.out, first[part], end[part], col, [&](int turn, int row, int col) {
                Eight x = unpack(outlet.own(turn));
                const Eight shift = unpack(bias), skip = unpack(residuals[part][turn]);
                EACH(i) x[i] += shift[i] + skip[i];
                op.out.packed(row, col) = pack(x);
            });
        }
    });
}

template <int HEIGHT>
INLINE void convolve(const Operands& op) {
    static_assert(sizeof(Shared<HEIGHT>) <= SHARED_BYTES);
    auto& shared = shared_memory<Shared<HEIGHT>>();
    if (threadIdx.x == 0) shared.patch_ring.init(4 * GROUPS), shared.weight_ring.init(4 * GROUPS);
    __syncthreads();
    follow_previous_kernel();
    specialize<GROUPS>([&](int warp) { if (warp == 0 && is_lead_lane()) fetch(op, shared); },
                       [&](int warp) { compute(op, shared, warp); });
}

KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_conv(BY_VALUE Operands op) { convolve<16>(op); }
KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_conv_low(BY_VALUE Operands op) { convolve<8>(op); }
