// Linear layers in bf16 on Hopper, for products whose shapes would leave the tiles or the last wave of `linear.cuh` half empty.
//
// An MMA is 64 rows high, and any multiple of 8 wide. This kernel computes W xᵀ, so that the tokens lie along the width. A tile is
// then 128 rows of W by a number of TOKENS that the host picks to fill the GPU: four tiles of 264 cover the 1,056 tokens of a
// small image, for example. A launch takes several *jobs*. Either they are products that share its waves, such as the heads for
// different ranks, or they are the *terms* of one product whose input lies in several matrices.
//
// Some kernels also have *narrow* tiles. If those are a little narrower, a job has as many as still cover its tokens: 1,032 tokens
// are three tiles of 256 and one of 264. Narrow tiles of half the TOKENS are the *halves* of a launch's last few tiles, which twice
// as many blocks then share.
//
// The kernel is persistent. Each thread block has three kinds of warp:
//
// - One issues copies. In a cluster of two BLOCKS, whose tiles have the same tokens, each block fetches half of those for both.
// - Two warpgroups multiply 64 rows of W each. They round a tile's sums to bf16, and put them in the tray.
// - Three warps finish the tray while the next tile is multiplied, and the warpgroups help them with the last tile. They apply
//   SwiGLU, or nothing, or the work of `qk_norm_rope.cu` for heads of 128 and adjacent pairs.
#include "rope.cuh"
#include "transposed.cuh"

// `hopper/transposed_linear.rs` in the cuda crate mirrors these.
constexpr int GROUPS = 2, JOBS = 8;

constexpr int FINISHING_WARPS = 3, MULTIPLYING_WARPS = 4 * GROUPS;

// Mirrors `Job` in the cuda crate.
struct Job {
    // Its panel has the tokens that one block fetches.
    TensorMap<0> x;
    TensorMap<GROUP_FEATURES> w;
    // Its columns are a whole number of tiles.
    Matrix out;
    // Optional.
    const u16* bias;
    // Its norm has weights. In a layer without heads, `first_value` is 0.
    Rope rope;
    // The number of panels along the inner dimension.
    int steps;
    // The height of a band, in tiles. A band's tokens stay in L2 while all the weights stream past.
    int band;
    // In a kernel that mixes widths: how many of a column's tiles, from its first on, are narrow, and how many are not.
    int narrow, wide;
    // Where its tiles end among those of all jobs, with a cluster's tiles counted as one. Terms all have the same tiles.
    int end;
};

// Mirrors `TransposedOperands` in the cuda crate. The last job is repeated to fill the list.
struct Operands {
    Job jobs[JOBS];
    // The jobs that a tile adds up, and the sum of their steps.
    int terms, steps;
    // How many of the last tiles are in halves. Those all lie in the last round.
    int halved;
};

INLINE Eight swiglu(Eight gate, const Eight& up) {
    EACH(i) gate[i] = silu(gate[i]) * up[i];
    return gate;
}

// The RMS norm of a head that is spread over half a warp. The whole warp must call this.
INLINE Eight normalize_head(Eight x, const Eight& weight, float eps) {
    float squares = 0;
    EACH(i) squares += x[i] * x[i];
    const float factor = rsqrtf(fmaf(reduce_lanes(squares, Sum{}, 16), 1.0f / 128, eps));
    EACH(i) x[i] *= factor * weight[i];
    return x;
}

// A kernel without narrow tiles has a NARROW of 0.
template <bool GATED, int TOKENS, int BLOCKS, int NARROW>
struct Layer {
    static constexpr bool HAS_HALVES = 2 * NARROW == TOKENS, MIXES_WIDTHS = NARROW > 0 && !HAS_HALVES;
    // The columns of `out` in a tile. With SwiGLU, one warpgroup has their gate projection and the other their up projection.
    static constexpr int WIDTH = GATED ? GROUP_FEATURES : GROUPS * GROUP_FEATURES;
    // The tokens that one block fetches. A copy starts on a multiple of 8, so those of two blocks may overlap.
    static constexpr int FETCHED = (TOKENS / 8 + BLOCKS - 1) / BLOCKS * 8;
    static_assert(!HAS_HALVES || FETCHED == NARROW, "a cluster's first block fetches all the tokens of a half");

    struct Stage {
        Panel<GROUP_FEATURES> w[GROUPS];
        Panel<TOKENS> x;
    };
    using Tray = Panel<TOKENS>[GROUPS];
    static constexpr int STAGES = (SHARED_BYTES - sizeof(Tray) - 1) / sizeof(Stage);
    using Ring = SkippingRing<STAGES, BLOCKS>;

    struct Shared {
        Stage stages[STAGES];
        Tray tray;
        Ring ring;
        Barrier tray_filled, tray_emptied;
    };
    static_assert(sizeof(Shared) <= SHARED_BYTES);

    const Operands& op;
    Shared& shared;
    // The tiles of this block, which are at least one.
    const int rounds = (op.jobs[JOBS - 1].end + op.halved - 1 - blockIdx.x / BLOCKS) / (gridDim.x / BLOCKS) + 1;

    // A tile, by its corner in `out`. That of a cluster's second block may lie beyond the last column.
    struct Tile {
        const Job& job;
        int top, col;
        bool is_narrow;

        INLINE bool has_columns() const { return col < job.out.cols; }
        INLINE int first_weight(int group) const { return col + group * (GATED ? job.out.cols : GROUP_FEATURES); }
    };

    INLINE Tile tile(int round) const {
        const int clusters = gridDim.x / BLOCKS, turn = blockIdx.x / BLOCKS + round * clusters;
        // The tile's place among the halves, if it is one.
        const int half = HAS_HALVES ? turn - (op.jobs[JOBS - 1].end - op.halved) : -1, among_all = half < 0 ? turn : turn - (half + 1) / 2;
        int number = 0, index = among_all;
        UNROLLED(earlier, JOBS - 1) if (op.jobs[earlier].end <= among_all) number = earlier + 1, index = among_all - op.jobs[earlier].end;
        const Job& job = op.jobs[number];
        const u32 down = (job.out.rows + TOKENS - 1) / TOKENS, across = (job.out.cols / WIDTH + BLOCKS - 1) / BLOCKS;
        const u32 first = index / (job.band * across) * job.band, height = min(job.band, down - first), within = index - first * across;
        // With two widths, each round shifts a column's wide tiles on to other blocks, so that all get their share.
        const u32 shift = MIXES_WIDTHS ? (among_all - within % height) / clusters * job.wide : 0;
        const int row = first + (within + shift) % height, col = (within / height * BLOCKS + blockIdx.x % BLOCKS) * WIDTH;
        if (MIXES_WIDTHS) return {job, row * TOKENS - min(row, job.narrow) * (TOKENS - NARROW), col, row < job.narrow};
        return {job, row * TOKENS + (half < 0 ? 0 : half % 2 * NARROW), col, half >= 0};
    }

    INLINE void fetch() {
        const int first_token = blockIdx.x % BLOCKS * (TOKENS - FETCHED);
        u32 item = 0;
        for (int round = 0; round < rounds; ++round) {
            const Tile own = tile(round);
            const int fetchers = HAS_HALVES && own.is_narrow ? 1 : BLOCKS;
#pragma unroll 1
            for (const Job* term = &own.job; term < &own.job + op.terms; ++term) {
#pragma unroll 1
                for (int byte = 0; byte < term->steps * PANEL_BYTES; byte += PANEL_BYTES, item = Ring::next(item)) {
                    Stage& stage = shared.stages[Ring::stage(item)];
                    Barrier& landed = shared.ring.produce(item, sizeof(stage.w) + fetchers * FETCHED * PANEL_BYTES);
                    UNROLLED(group, GROUPS) term->w.load(&stage.w[group], own.first_weight(group), byte, landed);
                    if (blockIdx.x % BLOCKS < fetchers) term->x.load<BLOCKS>(stage.x.bytes[first_token], own.top + first_token, byte, landed);
                }
            }
        }
        // Any sooner, the next kernel's blocks would take the multiprocessors that are left to NCCL and the side stream.
        admit_next_kernel();
    }

    // How far a multiplying warp has come.
    struct Progress {
        // The rounds that it has done, and whether the next one's tile is narrow.
        int done;
        bool is_narrow;
        Cursor cursor;
    };

    // Multiplies each tile, and leaves it in the tray.
    INLINE void multiply(int warp) {
        for (Progress at{0, tile(0).is_narrow}; at.done < rounds;) {
            multiply_while<false>(warp, at);
            if constexpr (NARROW > 0) multiply_while<true>(warp, at);
        }
    }

    // The same for as long as the tiles are of one width. Each width has sums of its own, or the compiler would make every MMA wait.
    template <bool IS_NARROW>
    INLINE void multiply_while(int warp, Progress& at) {
        const Operand first_w(&shared.stages[0].w[warp / 4]), first_x(&shared.stages[0].x);
        // Each tile's first MMA overwrites the sums. But NVRTC 12.4 makes every MMA wait if they start undefined.
        float sums[(IS_NARROW ? NARROW : TOKENS) / 2] = {};
        const auto step = [&](bool is_first) {
            const u32 stage = Ring::stage(at.cursor.item);
            at.cursor.step(shared.ring, sums, first_w.in_stage<Stage>(stage), first_x.in_stage<Stage>(stage), is_first);
        };
        for (; at.done < rounds && at.is_narrow == IS_NARROW; ++at.done) {
            step(true);
            u16 biases[2] = {};
            if (const Tile own = tile(at.done); !GATED && own.job.bias && own.has_columns()) {
                UNROLLED(half, 2) biases[half] = own.job.bias[own.col + 16 * warp + row_of(2 * half)];
            }
            at.is_narrow = NARROW > 0 && at.done + 1 < rounds && tile(at.done + 1).is_narrow;
#pragma unroll 1
            for (int later = 1; later < op.steps; ++later) step(false);
            shared.tray_emptied.wait(~at.done & 1);
            finish_mmas(sums);
            shared.ring.release(at.cursor.running);
            fill_tray<!GATED>(shared.tray, warp, sums, biases);
            shared.tray_filled.arrive();
        }
    }

    // Writes the share of one `warp`, among so many WARPS, of the tile in the tray. A lane has eight columns.
    template <int WARPS>
    INLINE void finish(int round, int warp) {
        constexpr int LANES = WIDTH / 8, STRIDE = WARPS * 32 / LANES, TURNS = (TOKENS + STRIDE - 1) / STRIDE;
        // The rows whose loads are in flight together. Nothing hides those of the last tile, so it has as many as the registers hold.
        constexpr int BATCH = WARPS == FINISHING_WARPS ? 4 : TURNS > 10 ? (TURNS + 1) / 2 : TURNS;
        const Tile own = tile(round);
        if (!own.has_columns()) return shared.tray_filled.wait(round & 1);
        const Rope& rope = own.job.rope;
        const int piece = threadIdx.x % LANES, rows = min(own.is_narrow ? NARROW : TOKENS, own.job.out.rows - own.top);
        const bool rotates = !GATED && own.col < rope.first_value;
        const Eight weight = unpack(rotates ? rope.weights.packed(own.col >= rope.first_key, 8 * piece) : uint4{});
#pragma unroll 1
        for (int first = 0; first < rows; first += BATCH * STRIDE) {
            // A row past the end repeats the last, so that no branch keeps the rows from being worked on together.
            const auto row = [&](int turn) { return min(first + turn * STRIDE + int(warp * 32 + threadIdx.x % 32) / LANES, rows - 1); };
            Eight angles[BATCH];
            if (rotates) UNROLLED(turn, BATCH) angles[turn] = load_f32(rope.rotations.f32(own.top + row(turn), 8 * piece));
            // With the wait here, the compiler cannot put those loads off.
            shared.tray_filled.wait(round & 1);
            uint4 values[BATCH];
            UNROLLED(turn, BATCH) values[turn] = shared.tray[piece / 8].piece(row(turn), piece);
            if (GATED) UNROLLED(turn, BATCH) values[turn] = pack(swiglu(unpack(values[turn]), unpack(shared.tray[1].piece(row(turn), piece))));
            if (rotates) UNROLLED(turn, BATCH) values[turn] = pack(rotate_pairs(normalize_head(unpack(values[turn]), weight, rope.eps), angles[turn]));
            UNROLLED(turn, BATCH) own.job.out.packed(own.top + row(turn), own.col + 8 * piece) = values[turn];
        }
    }

    INLINE void run() {
        if (threadIdx.x == 0) {
            shared.ring.init(MULTIPLYING_WARPS);
            shared.tray_filled.init(32 * MULTIPLYING_WARPS), shared.tray_emptied.init(32 * FINISHING_WARPS);
        }
        const int warp = uniform(threadIdx.x / 32);
        meet_cluster();
        await_previous_kernel();
        if (warp == 0) {
            if (is_lead_lane()) fetch();
            return;
        }
        if (warp > FINISHING_WARPS) multiply(warp - FINISHING_WARPS - 1);
        else for (int round = 0; round < rounds - 1; ++round) finish<FINISHING_WARPS>(round, warp - 1), shared.tray_emptied.arrive();
        finish<FINISHING_WARPS + MULTIPLYING_WARPS>(rounds - 1, warp - 1);
        // A block must not exit while the cluster's other block may still arrive at its barriers.
        if (BLOCKS > 1) meet_cluster();
    }
};

#define TRANSPOSED(NAME, GATED, TOKENS, BLOCKS, NARROW)                           \
    KERNEL void __cluster_dims__(BLOCKS) __launch_bounds__(128 * (1 + GROUPS), 1) \
        hopper_##NAME##_##TOKENS##_##BLOCKS(BY_VALUE Operands op) {               \
        using Own = Layer<GATED, TOKENS, BLOCKS, NARROW>;                         \
        Own{op, shared_memory<Own::Shared>()}.run();                              \
    }

// The cuda crate has the same lists.
TRANSPOSED(transposed, false, 176, 2, 168)
TRANSPOSED(transposed, false, 208, 2, 104)
TRANSPOSED(transposed, false, 256, 2, 0)
TRANSPOSED(transposed, false, 264, 2, 256)
TRANSPOSED(transposed, false, 208, 1, 0)
TRANSPOSED(transposed, false, 216, 1, 0)
TRANSPOSED(transposed, false, 256, 1, 0)
TRANSPOSED(transposed_swiglu, true, 264, 2, 256)
TRANSPOSED(transposed_swiglu, true, 272, 2, 256)
