// What Hopper's two attention kernels share: their warps' roles, dealing out the queries, and writing their results.
//
// There is a block for each multiprocessor, and it takes tiles of queries off a shared counter, so one that starts late
// (behind an exchange between GPUs, say) just takes fewer. Its first warpgroup only starts copies. Each of the other three
// has 64 queries, and shares the stream of keys and values with the rest.
#pragma once
#include "wgmma.cuh"

constexpr int SIZE = 128;
constexpr int GROUPS = 3;
constexpr int QUERIES = 64;

// Some queries of one head, and their sequence's keys.
struct Tile {
    int head, first, end, first_key, key_end;

    INLINE int blocks(int keys_each) const { return (key_end - first_key + keys_each - 1) / keys_each; }
    INLINE bool has_work(int group) const { return first + group * QUERIES < end && key_end > first_key; }
};

// Mirrors `Work` in the cuda crate.
struct Work {
    Matrix out;
    // If it is given, it gets the natural logarithm of each query's sum, as f32 [heads, rows].
    Matrix log_sum_exp;
    Packing queries, keys;
    // Zero before and after a launch.
    u32* counter;
    // The first heads have tiles for every warpgroup, and the rest for one fewer, which can even out the last wave.
    int large_heads, large_tiles, tiles;

    // Tiles are numbered by size, sequence and head: blocks that run together work on a few heads, whose keys stay in L2.
    // Past the last comes an empty tile.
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

// Passes a block's tiles from the one thread that draws them to the other warps.
struct Dealer {
    Tile tiles[2];
    Ring<2> ring;

    INLINE void init() { ring.init(5 * GROUPS * 32); }

    // Every block draws one number too many, and the last of those resets the counter.
    template <typename Visit>
    INLINE void deal(const Work& work, Visit visit) {
        for (u32 item = 0;; ++item) {
            const Tile tile = work.tile(atomicInc(work.counter, work.tiles + gridDim.x - 1));
            Barrier& dealt = ring.reserve(item);
            tiles[item % 2] = tile;
            dealt.arrive();
            if (tile.first == tile.end) return;
            visit(tile);
        }
    }

    template <typename Visit>
    INLINE void follow(Visit visit) {
        for (u32 item = 0;; ++item) {
            ring.acquire(item);
            const Tile& own = tiles[item % 2];
            const Tile tile{uniform(own.head), uniform(own.first), uniform(own.end), uniform(own.first_key), uniform(own.key_end)};
            ring.release_lane(item);
            if (tile.first == tile.end) return;
            visit(tile);
        }
    }
};

// A warpgroup's queries, whose heads are PANELS wide. A warp of the first warpgroup keeps fetching them.
template <int PANELS>
INLINE void fetch_queries(const TensorMap<QUERIES>& q, Panel<QUERIES> (&to)[PANELS], Ring<1>& ring, Dealer& dealer, int group) {
    u32 item = 0;
    dealer.follow([&](const Tile& tile) {
        if (!tile.has_work(group)) return;
        if (is_lead_lane()) {
            Barrier& landed = ring.produce(item, sizeof(to));
            for (int p = 0; p < PANELS; ++p) q.load(&to[p], tile.first + group * QUERIES, (PANELS * tile.head + p) * PANEL_BYTES, landed);
        }
        ++item;
    });
}

// A kernel's whole body. Its `Shared` has a `dealer`, `q`, `q_rings`, and an `init` for the barriers of its keys and values,
// which one thread is to `fetch`.
template <typename Shared, auto fetch, auto compute, typename Operands>
INLINE void attend_to_tiles(const Operands& op) {
    Shared& shared = shared_memory<Shared>();
    if (threadIdx.x == 0) {
        shared.dealer.init();
        for (auto& ring : shared.q_rings) ring.init(4);
        shared.init();
    }
    __syncthreads();
    specialize<GROUPS>([&](int warp) {
        if (warp < GROUPS) fetch_queries(op.q, shared.q[warp], shared.q_rings[warp], shared.dealer, warp);
        else if (is_lead_lane()) fetch(op, shared);
    }, [&](int warp) { compute(op, shared, warp); });
}

// The state of an online softmax. A lane has parts of two rows, and value i of an accumulator is in row `half(i)`.
// Weights are powers of two, relative to `peak`.
struct Mixture {
    float mixed[SIZE / 2] = {}, peak[2] = {negative_infinity(), negative_infinity()}, total[2] = {};

    static INLINE int half(int i) { return i / 2 % 2; }

    // Writes the warp's 16 rows. By now `total` must be that of the whole row.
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
        outlet.write(work.out, first, tile.end, tile.head * SIZE, [&](int i) -> float2 {
            return {mixed[i] * factor[half(i)], mixed[i + 1] * factor[half(i)]};
        });
    }
};
