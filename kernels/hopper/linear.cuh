// Linear layers on Hopper, in bf16 or FP8. They fuse what cuBLASLt cannot: SwiGLU, whose gate and up projections are never
// written to memory; the norm and RoPE of queries and keys; adding a gated result to the residual stream; and adapters'
// updates, which are a few more steps along the inner dimension. GELU is here too, since `epilogue.cuh` hides its time
// and cuBLASLt does not. In FP8, an activation's result can leave in FP8 for the next layer, as `segments.cuh` describes.
//
// The kernel is persistent: one block for each multiprocessor loops over tiles of 128 rows of x by two *runs* of 128
// rows of W. For SwiGLU the first run is of the gate projection and the second of the up projection, so that a gate
// value and its up value end in the same thread. A block's first warpgroup only issues copies. The other two each
// multiply 64 rows of x.
//
// Two blocks form a cluster, whose tiles have an operand in common. Each block fetches half of it and multicasts that to
// both. The two tiles are *stacked*, one above the other, so that they share W, the larger operand. Only in an odd last
// row of tiles do they lie side by side, and share x.
//
// Without SwiGLU the two runs are neighbours, and a tile may be cut to 240 columns where that fills the GPU's last wave.
//
// The kernels are spread over the files that include this one, so that they are compiled side by side.
#pragma once
#include "epilogue.cuh"

constexpr int GROUPS = 2;
constexpr int BLOCKS = 2;
constexpr int STAGES = 4;
// The rows of x in a tile.
constexpr int TILE = 128;
constexpr int UPDATES = 12;

struct Shared {
    struct Stage {
        Panel<TILE / GROUPS> x[GROUPS];
        Panel<RUN> w[2];
    } stages[STAGES];
    Outlet outlets[4 * GROUPS];
    Ring<STAGES, BLOCKS> ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// What a warpgroup multiplies in one stage.
struct Panels {
    Operand x, w;

    // Those of the stage that holds `item`, if these are the first stage's.
    INLINE Panels of(u32 item) const { return {x.in_stage<Shared::Stage>(item % STAGES), w.in_stage<Shared::Stage>(item % STAGES)}; }
};

// The two matrices of a product x wᵀ. Mirrors `Maps` in the cuda crate.
struct Maps {
    TensorMap<TILE / GROUPS> x;
    TensorMap<RUN> w;
};

// Mirrors `LinearOperands` in the cuda crate.
struct Operands {
    Maps maps;
    Output out;
    // The number of panels along the inner dimension.
    int steps;
    // The height of a band, in tiles, which is even. A band's rows of x stay in L2 while all the weights stream past.
    int band;
};

// Products in bf16 that are added to rectangles of x Wᵀ. TMA reads zeros outside their matrices, so a rectangle may cover
// any part of a tile. Mirrors `Updates` in the cuda crate.
struct Updates {
    Maps maps[UPDATES];
    struct Rectangle {
        int top, bottom, left, right;
        // The length of the update's inner dimension.
        int bytes;
    } rectangles[UPDATES];
    int count;
};

// A tile multiplies so many ROWS of W.
template <Finish FINISH, bool FP8, bool UPDATED, int ROWS>
struct Layer {
    static constexpr bool GATED = FINISH == Finish::Swiglu;
    // The columns of `out` in a tile.
    static constexpr int WIDTH = GATED ? RUN : ROWS;
    using Sums = float[ROWS / 2];

    const Operands& op;
    const Output& out;
    const Updates* updates;
    Shared& shared;
    // The stages that this warp has handled.
    u32 item = 0;
    // Whether it has acquired the next one. Even a barrier that is ready takes 100 cycles to answer, so it is asked early.
    bool has_next = false;

    // The rows of W from a tile's first run to its second.
    INLINE int gap() const { return GATED ? out.matrix.cols : RUN; }

    // Whether the tile that starts at `row` has another above or below it in its cluster.
    INLINE bool is_stacked(int row) const { return (row | TILE) < out.matrix.rows; }

    // The corner of one of this block's tiles. After its last tile, `exists` is false. The corner is then (0, 0), so loads
    // for that tile stay in bounds.
    struct Tile {
        int top, col;
        bool exists;
    };

    INLINE Tile tile(int round) const {
        const int down = (out.matrix.rows + TILE - 1) / TILE, across = (out.matrix.cols / WIDTH + BLOCKS - 1) / BLOCKS;
        const int pair = blockIdx.x / BLOCKS + round * (gridDim.x / BLOCKS);
        if (pair >= down * across) return {};
        const int band = pair / (op.band * across), top = band * op.band;
        const int height = min(op.band, down - top), within = pair - top * across;
        // Every other band runs backwards, starting with the weights that are still in L2.
        const int col = band % 2 ? across - 1 - within / height : within / height;
        // Two consecutive clusters fill a *square* of two tiles by two: the first its left half, and the second its right.
        const int tile_row = top + within % height, block = blockIdx.x % BLOCKS;
        if (is_stacked(tile_row * TILE)) return {(tile_row - tile_row % BLOCKS + block) * TILE, (col * BLOCKS + tile_row % BLOCKS) * WIDTH, true};
        return {tile_row * TILE, (col * BLOCKS + block) * WIDTH, true};
    }

    // `tile`, for a whole warp that asks for each round in turn. Its divisions are slow, and the tensor cores would wait for
    // them. So the lanes do those of 32 rounds at once, and each keeps its own tile's place in `held`.
    INLINE Tile tile_from_lanes(int round, int& held) const {
        constexpr int COLUMN_BITS = 12;
        if (round % 32 == 0) {
            const Tile own = tile(round + threadIdx.x % 32);
            held = own.exists ? own.top / TILE << COLUMN_BITS | own.col / WIDTH : -1;
        }
        const int place = uniform(__shfl_sync(ALL_LANES, held, round));
        return {(max(place, 0) >> COLUMN_BITS) * TILE, (max(place, 0) & (1 << COLUMN_BITS) - 1) * WIDTH, place >= 0};
    }

    // Calls `visit(index, byte)` for each panel of each update that touches a tile. Both blocks of a cluster must fill the
    // same stages, so it is enough that the update touches the tile's square.
    template <typename Visit>
    INLINE void each_update_step(int row, int col, Visit visit) const {
        if (!UPDATED) return;
        const int top = row - u32(row) % (BLOCKS * TILE), left = col - u32(col) % (BLOCKS * WIDTH);
#pragma unroll 1
        for (int index = 0; index < updates->count; ++index) {
            const Updates::Rectangle& own = updates->rectangles[index];
            const auto touches = [&](int first) { return own.left < first + BLOCKS * WIDTH && own.right > first; };
            if (own.top >= top + BLOCKS * TILE || own.bottom <= top || !(touches(left) || (GATED && touches(left + gap())))) continue;
#pragma unroll 1
            for (int byte = 0; byte < own.bytes; byte += PANEL_BYTES) visit(index, byte);
        }
    }

    INLINE void fetch_stage(const Maps& maps, int row, int col, int byte, bool shares_w) {
        const int block = blockIdx.x % BLOCKS;
        Shared::Stage& stage = shared.stages[item % STAGES];
        Barrier& landed = shared.ring.produce(item++, sizeof(stage));
        if (shares_w) {
            maps.w.load<BLOCKS>(&stage.w[block], col + block * gap(), byte, landed);
            UNROLLED(half, 2) maps.x.load(&stage.x[half], row + half * TILE / GROUPS, byte, landed);
        } else {
            maps.x.load<BLOCKS>(&stage.x[block], row + block * TILE / GROUPS, byte, landed);
            UNROLLED(run, 2) maps.w.load(&stage.w[run], col + run * gap(), byte, landed);
        }
    }

    INLINE void fetch() {
        for (int round = 0; tile(round).exists; ++round) {
            const int row = tile(round).top, col = tile(round).col;
            // A layer that adds may be too deep for its weights to stay in L2. So every other round starts with those read last.
            const bool backwards = FINISH == Finish::Add && round % 2;
#pragma unroll 1
            for (int step = 0; step < op.steps; ++step) {
                fetch_stage(op.maps, row, col, (backwards ? op.steps - 1 - step : step) * PANEL_BYTES, is_stacked(row));
            }
            each_update_step(row, col, [&](int index, int byte) {
                const Updates::Rectangle& own = updates->rectangles[index];
                fetch_stage(updates->maps[index], row - own.top, col - own.left, byte, is_stacked(row));
            });
        }
        // Any sooner, the next kernel's blocks would sit and wait on the multiprocessors that have no tile in the last wave.
        // Those are left to the side stream.
        admit_next_kernel();
    }

    // One step along the inner dimension. It leaves its MMAs running, and their stage taken.
    INLINE void multiply(Sums& sums, const Panels& first_stage, bool is_first) {
        const auto [x, w] = first_stage.of(item);
        if (__builtin_expect(!has_next, false)) shared.ring.acquire(item);
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < PANEL_BYTES; byte += MMA_BYTES) {
            const bool accumulate = byte > 0 || !is_first;
            FP8 ? mma_fp8(sums, x.at(byte), w.at(byte), accumulate) : mma(sums, x.at(byte), w.at(byte), accumulate);
        }
        commit_mmas();
        has_next = shared.ring.try_acquire(item + 1);
        await_mmas<1>();
        if (!is_first) shared.ring.release(item - 1);
        ++item;
    }

    // Follows on from `multiply`, and ends as it does.
    INLINE void update(Sums& sums, const Panels& first_stage, int row, int col) {
        each_update_step(row, col, [&](int index, int first) {
            const auto [x, w] = first_stage.of(item);
            shared.ring.acquire(item);
#pragma unroll 1
            for (int byte = 0; byte < min(PANEL_BYTES, updates->rectangles[index].bytes - first); byte += 2 * MMA_BYTES) {
                begin_mmas();
                mma(sums, x.at(byte), w.at(byte), true);
                mma(sums, x.at(byte + MMA_BYTES), w.at(byte + MMA_BYTES), true);
                commit_mmas();
                await_mmas<1>();
                if (byte == 0) shared.ring.release(item - 1);
            }
            ++item, has_next = false;
        });
    }

    // Applies FP8's scales, and any bias, to a tile's `sums`.
    INLINE void scale(Sums& sums, const float (&row_scales)[2], const ColumnFactors& columns) {
        UNROLLED(octet, ROWS / 8) {
            const float2 scales = columns.scales(GATED && octet >= RUN / 8, GATED ? octet % (RUN / 8) : octet);
            const float2 bias = widen_pair(GATED ? 0 : columns.biases(octet));
            UNROLLED(half, 2) {
                float &x = sums[4 * octet + 2 * half], &y = sums[4 * octet + 2 * half + 1];
                const float2 scaled{fmaf(x * row_scales[half], scales.x, bias.x), fmaf(y * row_scales[half], scales.y, bias.y)};
                // The MMAs of the updates need the results in the same registers.
                if (UPDATED) asm volatile("mov.f32 %0, %2; mov.f32 %1, %3;" : "+f"(x), "+f"(y) : "f"(scaled.x), "f"(scaled.y) : "memory");
                else x = scaled.x, y = scaled.y;
            }
        }
    }

    // Loads a word from each sector of a tile's scales, biases and gates, which brings them into L1 as no prefetch does. The
    // loads are made only if the result goes to `keep`.
    INLINE uint3 touch_factors(int row, int col) const {
        const int lane = threadIdx.x % 32;
        const Gates gates(out.gate, row, col);
        const auto word = [](const auto* at) { return __ldg(reinterpret_cast<const u32*>(at)); };
        const bool has_bias = !GATED && out.factors.bias && lane * 16 < ROWS, has_scale = FP8 && lane * 8 < ROWS;
        return {has_scale ? word(out.factors.cols + col + lane / 16 * gap() + lane % 16 * 8) : 0,
                has_bias ? word(out.factors.bias + col + lane * 16) : 0,
                FINISH == Finish::Add ? (lane < 16 ? gates.first[0] : gates.first[1])[lane % 16 * 8] : 0};
    }

    // Uses `words` to no effect, so that the compiler keeps their loads.
    static INLINE void keep(uint3 words) {
        if (words.x == ~0u || words.y == ~0u || words.z == ~0u) __nanosleep(0);
    }

    INLINE void compute(int warp) {
        // Updates need the scales at once, and so does a head's norm unless its turns are unrolled.
        constexpr bool SCALES_LATER = FP8 && !UPDATED && (FINISH != Finish::Rope || CAN_UNROLL);
        Epilogue<FINISH, FP8, SCALES_LATER, ROWS> pending{out, shared.outlets[warp]};
        const int group = warp / 4;
        const Panels first_stage{&shared.stages[0].x[group], shared.stages[0].w};
        // Each tile's first MMA overwrites the sums. But NVRTC 12.4 makes every MMA wait if they start undefined.
        Sums sums = {};
        // The round after the last tile only finishes that tile.
        for (int round = 0, held;; ++round) {
            const auto [top, col, exists] = tile_from_lanes(round, held);
            const bool has_work = exists && top + group * TILE / GROUPS < out.matrix.rows && col < out.matrix.cols;
            if (exists && !has_work) {
                for (int step = 0; step < op.steps; ++step) shared.ring.skip(item++);
                each_update_step(top, col, [&](int, int) { shared.ring.skip(item++); });
                has_next = false;
                continue;
            }
            const int row = top + 16 * warp, steps = exists ? op.steps : 0;
            float row_scales[2];
            uint3 touched;
            const auto look_ahead = [&] {
                if (FP8) UNROLLED(half, 2) row_scales[half] = out.factors.rows[min(row + row_of(2 * half), out.matrix.rows - 1)];
                touched = touch_factors(row, col);
            };
#pragma unroll(pending.IS_UNROLLED ? pending.TURNS : 1)
            for (int turn = 0; turn < pending.TURNS; ++turn) UNROLLED(side, 2) {
                pending.load_factors(side, turn);
                if (2 * turn + side < steps) multiply(sums, first_stage, turn + side == 0);
                pending.advance(side, turn);
                // The turns may take all the tile's steps, so these loads start during the last few.
                if (pending.IS_UNROLLED && turn == pending.TURNS - 2 && side == 1) look_ahead();
            }
            if (!exists) {
                // No MMA is running, but the compiler cannot tell, and would make every one wait for the one before.
                finish_mmas(sums);
                break;
            }
            if (!pending.IS_UNROLLED) look_ahead();
            pending.prepare(row, col);
#pragma unroll 1
            for (int step = 2 * pending.TURNS; step < steps; ++step) multiply(sums, first_stage, false);
            keep(touched);
            // RoPE needs no wait here, but without one the compiler runs out of registers.
            if (UPDATED && (FP8 || FINISH == Finish::Rope)) finish_mmas(sums);
            if (UPDATED && FP8) scale(sums, row_scales, {out, col});
            update(sums, first_stage, top, col);
            finish_mmas(sums);
            shared.ring.release(item - 1);
            if (FP8 && !UPDATED && !SCALES_LATER) scale(sums, row_scales, {out, col});
            pending.begin(sums, row_scales);
        }
        Outlet::await_sent();
        // A block must not exit while the cluster's other block may still arrive at its barriers.
        meet_cluster();
    }
};

template <Finish FINISH, bool FP8, bool UPDATED, int ROWS>
INLINE void linear(const Operands& op, const Updates* updates) {
    // The shuffle in `uniform` keeps this address in a register. The compiler would otherwise work it out again in every step.
    void* shared = __cvta_shared_to_generic(u32(uniform(shared_address(&shared_memory<Shared>()))));
    Layer<FINISH, FP8, UPDATED, ROWS> layer{op, op.out, updates, *static_cast<Shared*>(shared)};
    if (threadIdx.x == 0) layer.shared.ring.init(4 * GROUPS);
    meet_cluster();
    await_previous_kernel();
    specialize<GROUPS>([&](int warp) { if (warp == 0 && is_lead_lane()) layer.fetch(); }, [&](int warp) { layer.compute(warp); });
}

#define LAUNCH __cluster_dims__(BLOCKS) __launch_bounds__(128 * (1 + GROUPS), 1)
#define PLAIN(NAME, FINISH, FP8) \
    KERNEL void LAUNCH hopper_##NAME(BY_VALUE Operands op) { linear<Finish::FINISH, FP8, false, 2 * RUN>(op, nullptr); }
#define UPDATED(NAME, FINISH, FP8, ROWS) \
    KERNEL void LAUNCH hopper_updated_##NAME(BY_VALUE Operands op, BY_VALUE Updates updates) { linear<Finish::FINISH, FP8, true, ROWS>(op, &updates); }
