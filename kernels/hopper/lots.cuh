// Dividing attention's last tiles along their keys, so that all thread blocks end together (Osama et al., "Stream-K", 2023).
//
// The key blocks of those tiles are laid end to end, and cut into *lots* of equal work, at most one for each thread block. So a lot
// is a few *pieces*, each of which is some key blocks of one tile. The piece with a tile's first keys writes the output, once
// the tile's other pieces have handed it their sums.
//
// That wait cannot deadlock. Those other pieces each come first in a later lot, and lots are claimed from the last to the first.
#pragma once
#include "tiles.cuh"

// `hopper/lots.rs` in the cuda crate mirrors this.
constexpr int MOST_LOTS = 144;

// One warp's `Mixture` on its way to another thread block, as the lanes hold it. Each word tells by itself whether it has
// arrived, so neither side needs a fence, and taking it is one trip to L2.
struct alignas(128) Handover {
    // What every word holds before and after a launch. It is a NaN, so `give` may send another NaN in its place.
    static constexpr u32 EMPTY = ~0u;
    static constexpr int EIGHTS = SIZE / 16;

    // `mixed` in bf16, and then the peaks and totals in f32.
    uint4 vectors[EIGHTS + 1][32];

    INLINE void put(int index, uint4 x) {
        asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};"
                     ::"l"(&vectors[index][threadIdx.x % 32]), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
    }

    INLINE uint4 get(int index) const {
        uint4 x;
        asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(&vectors[index][threadIdx.x % 32]));
        return x;
    }

    INLINE void give(const Mixture& from) {
        const auto full = [](u32 word) { return min(word, EMPTY - 1); };
        const auto pair = [&](int i) { return full(pack(from.mixed[i], from.mixed[i + 1])); };
        const auto whole = [&](float x) { return full(__float_as_uint(x)); };
        UNROLLED(i, EIGHTS) put(i, {pair(8 * i), pair(8 * i + 2), pair(8 * i + 4), pair(8 * i + 6)});
        put(EIGHTS, {whole(from.peak[0]), whole(from.peak[1]), whole(from.total[0]), whole(from.total[1])});
    }

    INLINE void add_to(Mixture& to) {
        uint4 taken[EIGHTS + 1];
        u32 highest;
        do {
            highest = 0;
            UNROLLED(i, EIGHTS + 1) taken[i] = get(i);
            for (const uint4& x : taken) highest = max(max(max(highest, x.x), x.y), max(x.z, x.w));
        } while (__any_sync(ALL_LANES, highest == EMPTY));
        UNROLLED(i, EIGHTS + 1) put(i, {EMPTY, EMPTY, EMPTY, EMPTY});

        const auto [peak_0, peak_1, total_0, total_1] = taken[EIGHTS];
        const float peaks[2] = {__uint_as_float(peak_0), __uint_as_float(peak_1)};
        const float totals[2] = {__uint_as_float(total_0), __uint_as_float(total_1)};
        float kept[2], added[2];
        UNROLLED(half, 2) {
            const float raised = fmaxf(to.peak[half], peaks[half]);
            kept[half] = exp2_fast(to.peak[half] - raised), added[half] = exp2_fast(peaks[half] - raised);
            to.peak[half] = raised, to.total[half] = to.total[half] * kept[half] + totals[half] * added[half];
        }
        UNROLLED(i, EIGHTS) {
            const Eight values = unpack(taken[i]);
            EACH(j) to.mixed[8 * i + j] = to.mixed[8 * i + j] * kept[to.half(j)] + values[j] * added[to.half(j)];
        }
    }
};
// The cuda crate allocates this much for each warp of each lot.
static_assert(sizeof(Handover) == 4608);

// Mirrors `Lots` in the cuda crate.
struct Lots {
    // For each lot, one for each warp that computes.
    Handover* handovers;
    // So many `duets` are claimed first. They have the rows that follow the one sequence of `Work::queries`.
    int duets;
    // The tiles before `first_tile` are claimed whole.
    int first_tile, count;
    // Where each lot starts, and then where the last one ends. Tiles are counted from `first_tile`.
    struct Cut {
        u16 tile, block;
    } cuts[MOST_LOTS + 1];

    // Joins a warp's sums for `piece` with those of the tile's other pieces. Returns whether the warp is to write them.
    INLINE bool join(Mixture& sums, const Tile& piece, int warp) const {
        const auto of = [&](int lot) -> Handover& { return handovers[lot * 4 * GROUPS + warp]; };
        if (piece.handover > 0 && piece.has_work(warp / 4)) of(piece.handover).give(sums);
        if (piece.handover < 0 && piece.has_work(warp / 4)) {
            // The tile's last piece goes first, since it may be the short start of a lot, and ready long before the others.
            int end = -piece.handover;
            while (cuts[end].tile == cuts[-piece.handover].tile) ++end;
#pragma unroll 1
            while (end > -piece.handover) of(--end).add_to(sums);
        }
        return piece.handover <= 0;
    }
};

// What a thread block is dealt: duets and whole tiles while there are any, and then the pieces of a lot. A key block has so many KEYS.
template <int KEYS>
struct Pieces {
    const Work& work;
    const Lots& lots;
    // The lot in hand, or -1, and the tile of its next piece.
    int lot = -1, tile = 0;

    INLINE Tile operator()() {
        if (lot < 0) {
            const int claim = work.claim() - lots.duets;
            if (claim < 0) return {2 * (claim + lots.duets), work.queries.starts[1], work.out.rows, work.keys.starts[0], work.keys.starts[1], 0, true};
            if (claim < lots.first_tile) return work.tile(claim);
            lot = lots.first_tile + lots.count - 1 - claim;
            if (lot < 0) return {};
            tile = lots.cuts[lot].tile;
        }
        const Lots::Cut from = lots.cuts[lot], to = lots.cuts[lot + 1];
        Tile piece = work.tile(lots.first_tile + tile);
        if (tile == to.tile) piece.key_end = piece.first_key + to.block * KEYS, piece.handover = -(lot + 1);
        if (tile == from.tile && from.block > 0) piece.first_key += from.block * KEYS, piece.handover = lot;
        if (++tile == to.tile + (to.block > 0)) lot = -1;
        return piece;
    }
};
