// A convolution, from 1x1 to 3x3, of a channels-last image on any GPU from Ampere on, as an implicit GEMM that is fused with
// its bias and residual. Unlike cuDNN it needs no execution plan for each shape.
//
// The grid is (output channels, columns, rows) of tiles. A block goes through the input's channels a slice at a time.
// It copies the slice's patch of pixels, halo included, to shared memory once, and the weights one column of the filter
// at a time. The taps of a column read the same rows of pixels, each one row lower, so a warp loads each row once for all.
#include "mma.cuh"
#include "sweep.cuh"

// A warp takes ROWS rows of 16 pixels, and 32 output channels.
constexpr int ROWS = 8;
constexpr int WARPS_DOWN = 2;
constexpr int WARPS_DEEP = 2;
// The input channels in a slice.
constexpr int SLICE = 32;
constexpr int WIDTH = 16, HEIGHT = ROWS * WARPS_DOWN, OUTPUTS = 32 * WARPS_DEEP, THREADS = 32 * WARPS_DOWN * WARPS_DEEP;

using Layout = Swizzled<SLICE>;

// Mirrors `ConvOperands` in the cuda crate. `residual` is optional.
struct Operands {
    Matrix out, x, w, bias, residual;
    Sweep sweep;
};

template <int SIDE>
struct Tile {
    static constexpr int PATCH_WIDTH = WIDTH + SIDE - 1, PATCH_PIXELS = (HEIGHT + SIDE - 1) * PATCH_WIDTH;
    static constexpr u32 LINE_BYTES = PATCH_WIDTH * Layout::ROW_BYTES, PATCH_BYTES = PATCH_PIXELS * Layout::ROW_BYTES;
    static constexpr u32 TAP_BYTES = OUTPUTS * Layout::ROW_BYTES;
    // The pixels, or rows of weights, that the block copies with one word for each thread.
    static constexpr int AT_ONCE = THREADS / Layout::WORDS;

    const Operands& op;
    const int first_output = blockIdx.x * OUTPUTS, left = blockIdx.y * WIDTH, top = blockIdx.z * HEIGHT;
    const u32 lane = threadIdx.x % 32, warp_row = threadIdx.x / 32 / WARPS_DEEP * ROWS, warp_output = threadIdx.x / 32 % WARPS_DEEP * 32;
    float sums[ROWS][4][4] = {};

    // Shared memory holds two patches, and then two columns of the filter.
    static INLINE u32 patch(u32 slice) { return shared_base() + slice % 2 * PATCH_BYTES; }
    static INLINE u32 taps(u32 step) { return shared_base() + 2 * PATCH_BYTES + step % 2 * SIDE * TAP_BYTES; }

    // An odd filter is centred. Knowing that saves registers, of which there are none to spare.
    static INLINE int padding(int stated) { return SIDE % 2 ? SIDE / 2 : stated; }

    // Starts copying a slice's patch, with zeros beyond the image's edge and beyond its last channel.
    INLINE void fetch_patch(u32 slice) const {
        const u32 word = threadIdx.x % Layout::WORDS, channel = slice * SLICE + word * 8;
        UNROLLED(turn, (PATCH_PIXELS + AT_ONCE - 1) / AT_ONCE) {
            const u32 pixel = turn * AT_ONCE + threadIdx.x / Layout::WORDS, row = pixel / PATCH_WIDTH, col = pixel % PATCH_WIDTH;
            const u32 y = top + row - padding(op.sweep.above), x = left + col - padding(op.sweep.before);
            const bool inside = y < u32(op.sweep.height) && x < u32(op.sweep.width) && channel < u32(op.x.cols);
            if (pixel < PATCH_PIXELS) start_copy(patch(slice) + row * LINE_BYTES + Layout::offset(col, word), op.x.bf16(y * op.sweep.width + x, channel), inside);
        }
    }

    // Starts copying a slice's weights for one column of the filter. Each 32 output channels are reordered so that the
    // MMAs leave eight consecutive ones in a lane.
    INLINE void fetch_taps(u32 slice, u32 across) const {
        const u32 word = threadIdx.x % Layout::WORDS, channel = slice * SLICE + word * 8;
        UNROLLED(turn, (OUTPUTS + AT_ONCE - 1) / AT_ONCE) {
            const u32 row = turn * AT_ONCE + threadIdx.x / Layout::WORDS;
            const int output = first_output + row / 32 * 32 + row % 8 / 2 * 8 + row % 32 / 8 * 2 + row % 2;
            const bool inside = output < op.w.rows && channel < u32(op.x.cols);
            UNROLLED(down, SIDE) {
                const u32 to = taps(slice * SIDE + across) + down * TAP_BYTES + Layout::offset(row, word);
                if (OUTPUTS % AT_ONCE == 0 || row < OUTPUTS) start_copy(to, op.w.bf16(output, (down * SIDE + across) * op.x.cols + channel), inside);
            }
        }
    }

    // Adds what one column of the filter makes of 16 channels of a slice.
    INLINE void multiply(u32 slice, u32 across, int k) {
        const u32 own_pixel = Layout::further(Layout::offset(across + lane % 16, lane / 16), 2 * k);
        const u32 own_weight = Layout::further(Layout::offset(warp_output + lane / 16 * 8 + lane % 8, lane / 8 % 2), 2 * k);
        uint4 w[SIDE][2];
        UNROLLED(down, SIDE) UNROLLED(n, 2) {
            w[down][n] = load_fragments(taps(slice * SIDE + across) + own_weight + down * TAP_BYTES + 16 * n * Layout::ROW_BYTES);
        }
        UNROLLED(line, ROWS + SIDE - 1) {
            const uint4 x = load_fragments(patch(slice) + own_pixel + (warp_row + line) * LINE_BYTES);
            UNROLLED(down, SIDE) UNROLLED(n, 2) {
                if (line < down || line - down >= ROWS) continue;
                multiply_add(sums[line - down][2 * n], x, w[down][n].x, w[down][n].y);
                multiply_add(sums[line - down][2 * n + 1], x, w[down][n].z, w[down][n].w);
            }
        }
    }

    INLINE void write() const {
        const int output = first_output + warp_output + lane % 4 * 8;
        if (output >= op.out.cols) return;
        const auto each_pixel = [&](auto visit) {
            UNROLLED(row, ROWS) UNROLLED(half, 2) {
                const int y = top + warp_row + row, x = left + lane / 4 + 8 * half;
                if (y < op.sweep.height && x < op.sweep.width) visit(row, half, y * op.sweep.pitch + x);
            }
        };
        // The residual is loaded ahead of all the stores, or else each load would wait for the store before it.
        uint4 residuals[ROWS][2] = {};
        if (op.residual.data) each_pixel([&](int row, int half, int pixel) { residuals[row][half] = op.residual.packed(pixel, output); });
        const Eight shift = unpack(op.bias.packed(0, output));
        each_pixel([&](int row, int half, int pixel) {
            Eight x = unpack(residuals[row][half]);
            EACH(i) x[i] += sums[row][i / 2][2 * half + i % 2] + shift[i];
            op.out.packed(pixel, output) = pack(x);
        });
    }

    INLINE void convolve() {
        const u32 slices = (op.x.cols + SLICE - 1) / SLICE;
        const bool idle = __all_sync(ALL_LANES, first_output + warp_output >= op.out.cols);
        fetch_patch(0), fetch_taps(0, 0);
#pragma unroll 1
        for (u32 slice = 0; slice < slices; ++slice) {
#pragma unroll 1
            for (u32 across = 0; across < SIDE; ++across) {
                await_copies();
                if (across + 1 < SIDE) fetch_taps(slice, across + 1);
                else if (slice + 1 < slices) fetch_taps(slice + 1, 0);
                if (across == 0 && slice + 1 < slices) fetch_patch(slice + 1);
                if (!idle) UNROLLED(k, SLICE / 16) multiply(slice, across, k);
            }
        }
        write();
    }
};

KERNEL void __launch_bounds__(THREADS, 2) portable_conv_1(BY_VALUE Operands op) { Tile<1>{op}.convolve(); }
KERNEL void __launch_bounds__(THREADS, 2) portable_conv_2(BY_VALUE Operands op) { Tile<2>{op}.convolve(); }
KERNEL void __launch_bounds__(THREADS, 2) portable_conv_3(BY_VALUE Operands op) { Tile<3>{op}.convolve(); }
