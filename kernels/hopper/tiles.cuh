// What Hopper's two attention kernels share: the warps' roles, the scheduling of query tiles, and writing the output.
//
// The kernels are persistent, with one thread block for each multiprocessor. Thread blocks claim tiles of queries from
// a global counter, so one that starts late (behind an exchange between GPUs, say) just claims fewer. A thread block's
// first warpgroup only issues copies. The other three take 64 queries each, and read the same keys and values.
#pragma once
#include "segments.cuh"

// The head size, the warpgroups that compute, and the queries of each.
constexpr int SIZE = 128;
constexpr int GROUPS = 3;
constexpr int QUERIES = 64;

// The query rows [first, end) of one head, and the key rows [first_key, key_end) of their sequence.
struct Tile {
    int head, first, end, first_key, key_end;
    // For the pieces of `lots.cuh`. 0: a whole tile. n > 0: gives its sums to lot n's `Handover`s, and lot 0 never has any to give.
    // -n: adds up those of the lots from n on, and writes the output.
    int handover;
    // Whether it is a *duet*: at most QUERIES rows of two heads, each with a warpgroup of its own. Only `attention.cu` has duets.
    int is_duet;

    INLINE int blocks(int keys_each) const { return (key_end - first_key + keys_each - 1) / keys_each; }

    // The tile as one warpgroup works on it. A duet's second warpgroup has the first one's rows, of the next head.
    INLINE Tile seen_by(int group) const {
        Tile own = *this;
        if (is_duet && group == 1) own.head += 1, own.first -= QUERIES;
        return own;
    }

    INLINE bool has_work(int group) const { return first + group * QUERIES < end && key_end > first_key; }
};

// The output of a launch, and its division into tiles. Mirrors `Work` in the cuda crate.
struct Work {
    Matrix out;
    // Optional. Takes the place of `out` for as many rows as it has, from `first_in_fp8` on.
    Segments in_fp8;
    int first_in_fp8;
    // Optional. Receives the natural log-sum-exp of each query's scores, as f32 [heads, rows].
    Matrix log_sum_exp;
    Packing queries, keys;
    // How many claims have been made. It is zero before and after a launch.
    u32* counter;
    // The first `large_heads` heads are cut into `large_tiles` tiles of GROUPS * QUERIES queries. The other heads'
    // tiles are one warpgroup smaller, which can even out the last wave. So many `claims` bring work.
    int large_heads, large_tiles, claims;

    // Each thread block stops at its first claim that brings no work. The last such claim wraps the counter to zero.
    INLINE int claim() const { return atomicInc(counter, claims + gridDim.x - 1); }

    // Tiles are ordered by size, then sequence, then head, so thread blocks that run together work on a few heads,
    // whose keys stay in L2. An index past the last tile gives an empty tile.
    INLINE Tile tile(int index) const {
        const bool large = index < large_tiles;
        const int rows = (large ? GROUPS : GROUPS - 1) * QUERIES, first_head = large ? 0 : large_heads;
        const int heads = large ? large_heads : out.cols / SIZE - first_head;
        if (!large) index -= large_tiles;
#pragma unroll 1
        for (int sequence = 0; sequence < queries.count; ++sequence) {
            const int start = queries.starts[sequence], end = queries.starts[sequence + 1];
            const int per_head = (end - start + rows - 1) / rows;
            if (index < heads * per_head) {
                const int first = start + index % per_head * rows;
                return {first_head + index / per_head, first, min(end, first + rows), keys.starts[sequence], keys.starts[sequence + 1]};
            }
            index -= heads * per_head;
        }
        return {};
    }
};

// A thread block's tile scheduler. One thread claims tiles in `deal`, and the other warps receive them in `follow`.
struct Dealer {
    Tile tiles[2];
    Ring<2> ring;

    INLINE void init() { ring.init(5 * GROUPS * 32); }

    // Deals what `next` returns, up to its first empty tile.
    template <typename Next, typename Visit>
    INLINE void deal(Next next, Visit visit) {
        for (u32 item = 0;; ++item) {
            const Tile tile = next();
            Barrier& dealt = ring.reserve(item);
            tiles[item % 2] = tile;
            dealt.arrive();
            if (tile.first == tile.end) return;
            visit(tile);
        }
    }

    // Visits each tile that is dealt, as warpgroup `group` sees it.
    template <typename Visit>
    INLINE void follow(int group, Visit visit) {
        for (u32 item = 0;; ++item) {
            ring.acquire(item);
            const Tile& own = tiles[item % 2];
            const Tile tile{uniform(own.head), uniform(own.first), uniform(own.end), uniform(own.first_key), uniform(own.key_end),
                            uniform(own.handover), uniform(own.is_duet)};
            ring.release_lane(item);
            if (tile.first == tile.end) return;
            visit(tile.seen_by(group));
        }
    }
};

// Copies one warpgroup's queries to shared memory, tile after tile. A warp of the first warpgroup runs this. A head is
// PANELS panels wide.
template <int PANELS>
INLINE void fetch_queries(const TensorMap<QUERIES>& q, Panel<QUERIES> (&to)[PANELS], Ring<1>& ring, Dealer& dealer, int group) {
    u32 item = 0;
    dealer.follow(group, [&](const Tile& tile) {
        if (!tile.has_work(group)) return;
        if (is_lead_lane()) {
            Barrier& landed = ring.produce(item, sizeof(to));
            for (int p = 0; p < PANELS; ++p) q.load(&to[p], tile.first + group * QUERIES, (PANELS * tile.head + p) * PANEL_BYTES, landed);
        }
        ++item;
    });
}

// The whole body of an attention kernel. `Shared` must have `dealer`, `q`, `q_rings`, and an `init` that sets up the
// barriers of the keys and values. One thread runs `fetch`, which copies the keys and values, and the computing warps
// run `compute`.
template <typename Shared, auto fetch, auto compute, typename Operands>
INLINE void attend_to_tiles(const Operands& op) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
        shared.dealer.init();
        for (auto& ring : shared.q_rings) ring.init(4);
        shared.init();
    }
    __syncthreads();
    follow_previous_kernel();
    specialize<GROUPS>([&](int warp) {
        if (warp < GROUPS) fetch_queries(op.q, shared.q[warp], shared.q_rings[warp], shared.dealer, warp);
        else if (is_lead_lane()) fetch(op, shared);
    }, [&](int warp) { compute(op, shared, warp); });
}

// The state of an online softmax: `mixed` is the unnormalised output, `total` the denominator, and `peak` the running
// maximum, in base 2: a weight is 2^(scaled score - peak). A lane holds parts of two rows, and value i of an
// accumulator is in row `half(i)`.
struct Mixture {
    float mixed[SIZE / 2] = {}, peak[2] = {negative_infinity(), negative_infinity()}, total[2] = {};

    static INLINE int half(int i) { return i / 2 % 2; }

    // Normalises and writes the warp's 16 rows. `total` must already be summed over all the lanes of its row.
    INLINE void write(const Work& work, Outlet& outlet, const Tile& tile, int warp) {
        const int first = tile.first + 16 * warp;
        float factor[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            factor[row] = total[row] == 0 ? 0 : __fdividef(1, total[row]);
            if (const int own = first + row_of(2 * row); work.log_sum_exp.data && threadIdx.x % 4 == 0 && own < tile.end) {
                *work.log_sum_exp.f32(tile.head, own) = (peak[row] + __log2f(total[row])) * (1 / LOG2_E);
            }
        }
        outlet.fill([&](int i) -> float2 { return {mixed[i] * factor[half(i)], mixed[i + 1] * factor[half(i)]}; });
        Outlet::each(work.out, first, tile.end, tile.head * SIZE, [&](int turn, int row, int col) {
            if (!work.in_fp8.has(row - work.first_in_fp8)) work.out.packed(row, col) = outlet.own(turn);
        });
        if (!work.in_fp8.peaks) return;
        const Places places(work.in_fp8.above(tile.end - work.first_in_fp8), first - work.first_in_fp8, tile.head * SIZE);
        UNROLLED(side, 2) {
            Rounding rounding;
            rounding.load(outlet.panels[side]);
            rounding.measure(places, side * SEGMENT);
            rounding.write(places, side * SEGMENT);
        }
    }
};
