// The work of kernels/shrink.cu on Hopper, for many rows: out = scale * x downᵀ, for several jobs.
//
// The time is that of reading x. To keep the GPU full, the blocks of a cluster share out the inner dimension of one tile,
// and two blocks fit a multiprocessor. The grid is (BLOCKS times the tiles down, tiles across, jobs). A block's last warp
// only issues copies.
#include "shrink.cuh"
#include "wgmma.cuh"

constexpr int WARPS = 4, ROWS = 16 * WARPS;
constexpr int BLOCK_BYTES = 110 << 10;
constexpr int BLOCKS = 2;
// The columns of one MMA.
constexpr int RUN = 32;

// Mirrors `ShrinkOperands` in the cuda crate's `hopper` module.
struct Operands {
    TensorMap<ROWS> x;
    // Their panels have as many rows as a tile has columns.
    TensorMap<0> downs[JOBS];
    Job jobs[JOBS];
    // For FP8, the scales of the rows of x.
    Codes codes;
    // The number of panels along a row of x.
    int steps;
};

// The four values at `address` in the shared memory of block `block` of the cluster.
INLINE float4 load_from_block(const float4* address, int block) {
    float4 x;
    asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [twin]; }"
                 : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "r"(shared_address(address)), "r"(block) : "memory");
    return x;
}

// A tile has ROWS rows and WIDTH columns.
template <int WIDTH, bool FP8>
struct Tile {
    // The panels of `down` that meet one of x, and the MMAs along them.
    static constexpr int PANELS = FP8 ? 2 : 1, DEPTH = PANELS * PANEL_BYTES / MMA_BYTES;

    struct Stage {
        Panel<ROWS> x;
        Panel<WIDTH> down[PANELS];
    };
    static constexpr int STAGES = (BLOCK_BYTES - 1024) / sizeof(Stage);

    struct Shared {
        union {
            Stage stages[STAGES];
            // Each thread's sums over this block's share of the inner dimension.
            float4 partial[WIDTH / 8][32 * WARPS];
        };
        Ring<STAGES> ring;
    };
    static_assert(sizeof(Shared) <= BLOCK_BYTES);

    // This lane's operand of MMA `index` in `panel`, in bf16. Its warp has the 16 rows from `top` on.
    static INLINE uint4 fragment(Panel<ROWS>& panel, int top, int index) {
        const int lane = threadIdx.x % 32;
        if (!FP8) return load_fragments(shared_address(&panel.piece(top + lane % 16, 2 * index + lane / 16)));
        const uint4 upper = panel.piece(top + lane_row(), index), lower = panel.piece(top + lane_row() + 8, index);
        const auto own = [&](u32 low, u32 high) { return widen_codes(__byte_perm(low, high, 0x1000 + lane % 4 * 0x2020)); };
        return {own(upper.x, upper.y), own(lower.x, lower.y), own(upper.z, upper.w), own(lower.z, lower.w)};
    }

    static INLINE void run(const Operands& op) {
        Shared& shared = shared_memory<Shared>();
        const Job& job = op.jobs[blockIdx.z];
        const int warp = uniform(threadIdx.x / 32), block = blockIdx.x % BLOCKS;
        const int top = blockIdx.x / BLOCKS * ROWS, left = blockIdx.y * WIDTH;
        const int2 steps = share_of(op.steps, block, BLOCKS);
        if (threadIdx.x == 0) shared.ring.init(WARPS);
        __syncthreads();
        follow_previous_kernel();
        if (top >= job.out.rows || left >= job.out.cols) return;

        float sums[WIDTH / RUN][RUN / 2] = {};
        if (warp < WARPS) {
            for (int item = 0; item < steps.y - steps.x; ++item) {
                Stage& stage = shared.stages[item % STAGES];
                shared.ring.acquire(item);
                uint4 x[DEPTH];
                UNROLLED(k, DEPTH) x[k] = fragment(stage.x, 16 * warp, k);
                begin_mmas();
                UNROLLED(k, DEPTH) {
                    const Operand down(&stage.down[k * PANELS / DEPTH]);
                    UNROLLED(n, WIDTH / RUN) mma(sums[n], x[k], down.at(n * RUN * PANEL_BYTES + k * MMA_BYTES % PANEL_BYTES));
                }
                commit_mmas();
                UNROLLED(n, WIDTH / RUN) finish_mmas(sums[n]);
                shared.ring.release(item);
            }
        } else if (is_lead_lane()) {
            for (int item = 0; item < steps.y - steps.x; ++item) {
                Stage& stage = shared.stages[item % STAGES];
                Barrier& landed = shared.ring.produce(item, sizeof(stage));
                const int byte = (steps.x + item) * PANEL_BYTES;
                op.x.load(&stage.x, job.first_row + top, byte, landed);
                UNROLLED(p, PANELS) op.downs[blockIdx.z].load(&stage.down[p], left, PANELS * byte + p * PANEL_BYTES, landed);
            }
        }
        __syncthreads();
        if (warp < WARPS) {
            UNROLLED(i, WIDTH / 8) {
                const float* own = sums[i / 4] + i % 4 * 4;
                shared.partial[i][threadIdx.x] = {own[0], own[1], own[2], own[3]};
            }
        }
        sync_cluster();
        // Each block adds up some of the columns, always in the same order.
        if (warp < WARPS) {
            UNROLLED(round, WIDTH / 8 / BLOCKS) {
                const int i = round * BLOCKS + block;
                float total[4] = {};
                UNROLLED(other, BLOCKS) {
                    const float4 part = load_from_block(&shared.partial[i][threadIdx.x], other);
                    total[0] += part.x, total[1] += part.y, total[2] += part.z, total[3] += part.w;
                }
                job.store<FP8>(total, top + 16 * warp, left + 8 * i, op.codes);
            }
        }
        // A block must not exit while another may still read its shared memory.
        sync_cluster();
    }
};

#define LAUNCH __cluster_dims__(BLOCKS) __launch_bounds__(32 * WARPS + 32, 2)
#define SHRINK(WIDTH)                                                                                   \
    KERNEL void LAUNCH hopper_shrink_##WIDTH(BY_VALUE Operands op) { Tile<WIDTH, false>::run(op); }     \
    KERNEL void LAUNCH hopper_shrink_##WIDTH##_fp8(BY_VALUE Operands op) { Tile<WIDTH, true>::run(op); }

// `WIDTHS` in the cuda crate mirrors these.
SHRINK(32)
SHRINK(64)
SHRINK(96)
SHRINK(192)
