// Linear layers in bf16 on Hopper for a prompt's few tokens, which take as long as reading their weights. The GPU is no quicker
// with this than with cuBLASLt, but a slow host is: it has one launch to make rather than two, and a cheaper one.
//
// Like `transposed_linear.cu`, this computes W xᵀ. A tile is 128 rows of W by all the tokens. Few layers have enough tiles to keep the
// memory busy, so each tile has a cluster, whose thread blocks divide the inner dimension and then add up each other's sums. The grid
// is (blocks of a cluster, tiles), and several blocks share a multiprocessor. A block's last warp only issues copies.
#include "wgmma.cuh"

// `hopper/short_linear.rs` in the cuda crate mirrors these.
constexpr int GROUPS = 2, GROUP_FEATURES = 64, TOKENS = 64, STAGES = 3;

constexpr int FEATURES = GROUPS * GROUP_FEATURES, MULTIPLYING_WARPS = 4 * GROUPS, THREADS = 32 * (MULTIPLYING_WARPS + 1);

// Mirrors `ShortOperands` in the cuda crate.
struct Operands {
    TensorMap<TOKENS> x;
    TensorMap<GROUP_FEATURES> w;
    Matrix out;
    // Optional.
    const u16* bias;
    // The number of panels along the inner dimension, which is at least one for each block of a cluster.
    int steps;
    // Whether SwiGLU follows. One warpgroup then has the gate projection of a tile's columns, and the other their up projection.
    int is_gated;
};

// The same place in the shared memory of another `block` of the cluster.
INLINE const float* in_block(const float* own, int block) {
    const float* other;
    asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(block));
    return other;
}

struct Layer {
    struct Stage {
        Panel<GROUP_FEATURES> w[GROUPS];
        Panel<TOKENS> x;
    };

    struct Shared {
        union {
            Stage stages[STAGES];
            // The padding puts the values that a warp writes at once in different banks.
            float sums[TOKENS][FEATURES + 4];
        };
        Ring<STAGES> ring;
    };
    static_assert(sizeof(Shared) == STAGES * sizeof(Stage) + 1024);

    const Operands& op;
    Shared& shared;
    // The tile's columns in `out`, and this block's panels.
    const int width = op.is_gated ? GROUP_FEATURES : FEATURES, col = blockIdx.y * width;
    const int2 steps = share_of(op.steps, blockIdx.x, gridDim.x);

    INLINE int first_weight(int group) const { return col + group * (op.is_gated ? op.out.cols : GROUP_FEATURES); }

    INLINE void fetch() {
        await_previous_kernel();
        for (int step = steps.x, item = 0; step < steps.y; ++step, ++item) {
            Stage& stage = shared.stages[item % STAGES];
            Barrier& landed = shared.ring.produce(item, sizeof(stage));
            UNROLLED(group, GROUPS) op.w.load(&stage.w[group], first_weight(group), step * PANEL_BYTES, landed);
            op.x.load(&stage.x, 0, step * PANEL_BYTES, landed);
        }
        admit_next_kernel();
    }

    INLINE void multiply(float (&sums)[TOKENS / 2], int group) {
        const Operand first_w(&shared.stages[0].w[group]), first_x(&shared.stages[0].x);
#pragma unroll 1
        for (int item = 0; item < steps.y - steps.x; ++item) {
            const Operand w = first_w.in_stage<Stage>(item % STAGES), x = first_x.in_stage<Stage>(item % STAGES);
            shared.ring.acquire(item);
            begin_mmas();
            UNROLLED(part, PANEL_BYTES / MMA_BYTES) mma(sums, w.at(part * MMA_BYTES), x.at(part * MMA_BYTES), true);
            commit_mmas(), finish_mmas(sums);
            shared.ring.release(item);
        }
    }

    // The cluster's sums for eight features of a token, from the tile's `feature` on, with their bias.
    INLINE Eight total(int token, int feature) const {
        const int first = first_weight(feature / GROUP_FEATURES) + feature % GROUP_FEATURES;
        Eight all = unpack(op.bias ? *reinterpret_cast<const uint4*>(op.bias + first) : uint4{});
#pragma unroll 4
        for (int block = 0; block < gridDim.x; ++block) {
            const Eight part = load_f32(in_block(&shared.sums[token][feature], block));
            EACH(i) all[i] += part[i];
        }
        return all;
    }

    INLINE void run() {
        const int warp = uniform(threadIdx.x / 32);
        if (threadIdx.x == 0) shared.ring.init(MULTIPLYING_WARPS);
        __syncthreads();
        float sums[TOKENS / 2] = {};
        if (warp < MULTIPLYING_WARPS) multiply(sums, warp / 4);
        else if (is_lead_lane()) fetch();
        __syncthreads();
        if (warp < MULTIPLYING_WARPS) UNROLLED(i, TOKENS / 2) shared.sums[column_of(i)][16 * warp + row_of(i)] = sums[i];
        sync_cluster();

        // The cluster's warps take turns with the tile's results, eight to a lane.
        const int eights = min(width, op.out.cols - col) / 8;
        const int first = (warp * gridDim.x + blockIdx.x) * 32 + threadIdx.x % 32;
        for (int index = first; index < op.out.rows * eights; index += gridDim.x * THREADS) {
            const int token = index / eights, feature = index % eights * 8;
            Eight x = total(token, feature);
            if (op.is_gated) {
                const Eight up = total(token, GROUP_FEATURES + feature);
                EACH(i) x[i] = silu(x[i]) * up[i];
            }
            op.out.packed(token, col + feature) = pack(x);
        }
        // A block must not exit while the others may still read its sums.
        meet_cluster();
    }
};

KERNEL void __launch_bounds__(THREADS, 3) hopper_short_linear(BY_VALUE Operands op) { Layer{op, shared_memory<Layer::Shared>()}.run(); }
