// Attention on Hopper, for heads of 128, over a whole packed batch in one launch.
//
// The design follows Shah et al., "FlashAttention-3", 2024. There is a block for each multiprocessor, and it takes tiles
// of queries off a shared counter, so one that starts late (behind an exchange between GPUs, say) just takes fewer. Its
// first warpgroup only starts copies. Each of the other three has 64 queries, and shares the stream of keys and values
// with the rest. A warpgroup takes the softmax of one block of scores while the tensor cores multiply the weights of the
// block before it, and the other warpgroups fill what gaps remain.
//
// If `log_sum_exp` is given, it gets the natural logarithm of each query's sum, as f32 [heads, rows].
#include "wgmma.cuh"

constexpr int SIZE = 128;
constexpr int GROUPS = 3;
// A warpgroup's queries, and the keys in a block. More keys would not leave registers for two blocks at once.
constexpr int QUERIES = 64;
constexpr int KEYS = 64;
constexpr int STAGES = 4;
// Scores become exponents of two.
constexpr float SCALE = 0.08838834764831845f * LOG2_E;
// Weights are taken relative to a peak that may lag this far behind the true one, so the output is seldom rescaled.
constexpr float SLACK = 8;

// Mirrors `AttentionOperands` in the cuda crate.
struct Operands {
    TensorMap<QUERIES> q;
    TensorMap<KEYS> k, v;
    TensorMap<1> v_row;
    Matrix out, log_sum_exp;
    Packing queries, keys;
    // Zero before and after a launch.
    u32* counter;
    // The first heads have tiles for every warpgroup, and the rest for one fewer, which can even out the last wave.
    int large_heads, large_tiles, tiles;
};

// Some queries of one head, and their sequence's keys.
struct Tile {
    int head, first, end, first_key, key_end;

    INLINE int blocks() const { return (key_end - first_key + KEYS - 1) / KEYS; }
    // The first block is the one that may be short, so that its copy runs on into the same sequence.
    INLINE int first_keys() const { return key_end - first_key - (blocks() - 1) * KEYS; }
    INLINE int byte(int panel) const { return (2 * head + panel) * PANEL_BYTES; }
    INLINE bool has_work(int group) const { return first + group * QUERIES < end && key_end > first_key; }
};

struct Shared {
    Panel<QUERIES> q[GROUPS][2];
    Panel<KEYS> k[STAGES][2], v[STAGES][2];
    Outlet outlets[4 * GROUPS];
    Tile tiles[2];
    Ring<2> tile_ring;
    Ring<1> q_rings[GROUPS];
    Ring<STAGES> k_ring, v_ring;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Tiles are numbered by size, sequence and head: blocks that run together work on a few heads, whose keys stay in L2.
// Past the last comes an empty tile.
INLINE Tile find_tile(const Operands& op, int index) {
    const bool large = index < op.large_tiles;
    const int rows = (large ? GROUPS : GROUPS - 1) * QUERIES, first_head = large ? 0 : op.large_heads;
    const int heads = large ? op.large_heads : op.out.cols / SIZE - first_head;
    if (!large) index -= op.large_tiles;
#pragma unroll 1
    for (int sequence = 0; sequence < op.queries.count; ++sequence) {
        const int start = op.queries.starts[sequence], end = op.queries.starts[sequence + 1];
        const int per_head = (end - start + rows - 1) / rows;
        if (index < heads * per_head) {
            const int first = start + index % per_head * rows;
            return {first_head + index / per_head, first, min(end, first + rows), op.keys.starts[sequence], op.keys.starts[sequence + 1]};
        }
        index -= heads * per_head;
    }
    return {};
}

// One thread draws the block's tiles. Every block draws one number too many, and the last of those resets the counter.
template <typename Visit>
INLINE void deal_tiles(const Operands& op, Shared& shared, Visit visit) {
    for (u32 item = 0;; ++item) {
        const Tile tile = find_tile(op, atomicInc(op.counter, op.tiles + gridDim.x - 1));
        Barrier& dealt = shared.tile_ring.reserve(item);
        shared.tiles[item % 2] = tile;
        dealt.arrive();
        if (tile.first == tile.end) return;
        visit(tile);
    }
}

// The other warps follow it.
template <typename Visit>
INLINE void each_tile(Shared& shared, Visit visit) {
    for (u32 item = 0;; ++item) {
        shared.tile_ring.acquire(item);
        const Tile& own = shared.tiles[item % 2];
        const Tile tile{uniform(own.head), uniform(own.first), uniform(own.end), uniform(own.first_key), uniform(own.key_end)};
        shared.tile_ring.release_lane(item);
        if (tile.first == tile.end) return;
        visit(tile);
    }
}

INLINE void fetch_queries(const Operands& op, Shared& shared, int group) {
    u32 item = 0;
    each_tile(shared, [&](const Tile& tile) {
        if (!tile.has_work(group)) return;
        if (is_lead_lane()) {
            Barrier& landed = shared.q_rings[group].produce(item, sizeof(shared.q[group]));
            for (int p = 0; p < 2; ++p) op.q.load(&shared.q[group][p], tile.first + group * QUERIES, tile.byte(p), landed);
        }
        ++item;
    });
}

INLINE void fetch_keys_and_values(const Operands& op, Shared& shared) {
    u32 item = 0;
    deal_tiles(op, shared, [&](const Tile& tile) {
#pragma unroll 1
        for (int key = tile.first_key, end = key + tile.first_keys(); key < tile.key_end; key = end, end += KEYS, ++item) {
            Panel<KEYS>(&k)[2] = shared.k[item % STAGES], (&v)[2] = shared.v[item % STAGES];
            Barrier& k_landed = shared.k_ring.produce(item, sizeof(k));
            for (int p = 0; p < 2; ++p) op.k.load(&k[p], key, tile.byte(p), k_landed);
            Barrier& v_landed = shared.v_ring.produce(item, sizeof(v));
            if (key + KEYS <= tile.key_end) {
                for (int p = 0; p < 2; ++p) op.v.load(&v[p], key, tile.byte(p), v_landed);
                continue;
            }
            // Another sequence's values could be NaN, which a weight of zero does not hide. Row -1 reads as zeros.
#pragma unroll 1
            for (int row = 0; row < KEYS; ++row) {
                for (int p = 0; p < 2; ++p) op.v_row.load(v[p].bytes[row], key + row < end ? key + row : -1, tile.byte(p), v_landed);
            }
        }
    });
}

// A warpgroup's online softmax. A lane has parts of two rows, and value i of an accumulator is in row `half(i)`.
struct Softmax {
    float mixed[SIZE / 2] = {}, peak[2] = {negative_infinity(), negative_infinity()}, total[2] = {};
    float scores[KEYS / 2], shrink[2];
    u32 weights[KEYS / 4];

    static INLINE int half(int i) { return i / 2 % 2; }

    INLINE void start_scores(const Operand& q, const Operand& k) {
        begin_mmas();
#pragma unroll
        for (int step = 0; step < 8; ++step) {
            const int panel = step / 4, byte = step % 4 * MMA_BYTES;
            mma(scores, q.at(panel * sizeof(Panel<QUERIES>) + byte), k.at(panel * sizeof(Panel<KEYS>) + byte), step > 0);
        }
        commit_mmas();
    }

    INLINE void start_mixing(const Operand& v) {
        begin_mmas();
#pragma unroll
        for (int step = 0; step < KEYS / 16; ++step) mma(mixed, weights + 4 * step, v.at(step * 16 * PANEL_BYTES));
        commit_mmas();
    }

    // Turns the scores into weights, in place. Returns whether a peak rose, so that `mixed` must shrink.
    INLINE bool exponentiate() {
        float top[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 1; i < KEYS / 2; ++i) top[half(i)] = fmaxf(top[half(i)], scores[i]);
        const auto excess = [&](int row) { return fmaf(top[row], SCALE, -peak[row]); };
        const bool rose = __any_sync(ALL_LANES, fmaxf(excess(0), excess(1)) > SLACK);
        if (rose) {
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                top[row] = reduce_lanes(top[row], Max{}, 4);
                const float raised = excess(row) > SLACK ? top[row] * SCALE : peak[row];
                total[row] *= shrink[row] = exp2_fast(peak[row] - raised);
                peak[row] = raised;
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) total[half(i)] += scores[i] = exp2_fast(fmaf(scores[i], SCALE, -peak[half(i)]));
        return rose;
    }

    INLINE void pack_weights() {
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
    }

    // Runs through the tile's keys, whose first block is `item`.
    INLINE void attend(Shared& shared, int group, const Tile& tile, u32 item) {
        const Operand q(shared.q[group]);
        const auto score = [&](u32 item) { shared.k_ring.acquire(item), start_scores(q, shared.k[item % STAGES]); };
        const auto mix = [&](u32 item) { shared.v_ring.acquire(item), start_mixing({shared.v[item % STAGES], sizeof(Panel<KEYS>)}); };

        score(item);
        finish_mmas(scores);
        shared.k_ring.release(item);
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) scores[i] = column_of(i) < tile.first_keys() ? scores[i] : negative_infinity();
        exponentiate();
        pack_weights();
        for (int left = tile.blocks() - 1; left > 0; --left, ++item) {
            score(item + 1);
            mix(item);
            finish_mmas<1>(scores);
            shared.k_ring.release(item + 1);
            const bool rose = exponentiate();
            finish_mmas(mixed);
            shared.v_ring.release(item);
            if (rose) {
#pragma unroll
                for (int i = 0; i < SIZE / 2; ++i) mixed[i] *= shrink[half(i)];
            }
            pack_weights();
        }
        shared.q_rings[group].release(0);
        mix(item);
        finish_mmas(mixed);
        shared.v_ring.release(item);
    }

    // Writes the warp's 16 rows, from `first` on.
    INLINE void write(const Operands& op, Outlet& outlet, const Tile& tile, int first) {
        float factor[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float sum = reduce_lanes(total[row], Sum{}, 4);
            factor[row] = sum == 0 ? 0 : __fdividef(1, sum);
            if (const int own = first + row_of(2 * row); op.log_sum_exp.data && threadIdx.x % 4 == 0 && own < tile.end) {
                *op.log_sum_exp.f32(tile.head, own) = (peak[row] + __log2f(sum)) * (1 / LOG2_E);
            }
        }
        outlet.write(op.out, first, tile.end, tile.head * SIZE, [&](int i) -> float2 {
            return {mixed[i] * factor[half(i)], mixed[i + 1] * factor[half(i)]};
        });
    }
};

INLINE void compute(const Operands& op, Shared& shared, int warp) {
    const int group = warp / 4;
    u32 item = 0, query_item = 0;
    each_tile(shared, [&](const Tile& tile) {
        Softmax softmax;
        if (tile.has_work(group)) {
            shared.q_rings[group].acquire(query_item++);
            softmax.attend(shared, group, tile, item);
        } else {
#pragma unroll 1
            for (int block = 0; block < tile.blocks(); ++block) shared.k_ring.skip(item + block), shared.v_ring.skip(item + block);
        }
        item += tile.blocks();
        softmax.write(op, shared.outlets[warp], tile, tile.first + 16 * warp);
    });
}

KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_attention(BY_VALUE Operands op) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
        shared.tile_ring.init(5 * GROUPS * 32);
        for (auto& ring : shared.q_rings) ring.init(4);
        shared.k_ring.init(4 * GROUPS), shared.v_ring.init(4 * GROUPS);
    }
    __syncthreads();
    follow_previous_kernel();

    if (const int warp = uniform(threadIdx.x / 32); warp < 4) {
        keep_registers<32>();
        if (warp < GROUPS) fetch_queries(op, shared, warp);
        else if (is_lead_lane()) fetch_keys_and_values(op, shared);
    } else {
        take_registers<160>();
        compute(op, shared, warp - 4);
    }
}
