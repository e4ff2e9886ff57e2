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

// One warp's `Mixture` on its way to another thread block, as the lanes hold it.
struct alignas(128) Handover {
    float4 mixed[SIZE / 8][32], peaks_and_totals[32];
    // Zero before and after a launch.
    u32 is_full;

    INLINE void give(const Mixture& from) {
        const int lane = threadIdx.x % 32;
        UNROLLED(i, SIZE / 8) mixed[i][lane] = {from.mixed[4 * i], from.mixed[4 * i + 1], from.mixed[4 * i + 2], from.mixed[4 * i + 3]};
        peaks_and_totals[lane] = {from.peak[0], from.peak[1], from.total[0], from.total[1]};
        __syncwarp();
        if (lane == 0) asm volatile("st.release.gpu.global.u32 [%0], 1;" ::"l"(&is_full) : "memory");
    }

    INLINE void add_to(Mixture& to) {
        const int lane = threadIdx.x % 32;
        asm volatile("{ .reg .pred empty; .reg .u32 flag; again: ld.acquire.gpu.global.u32 flag, [%0]; setp.eq.u32 empty, flag, 0;"
                     " @empty bra again; }" ::"l"(&is_full) : "memory");
        const float4 row = __ldcg(&peaks_and_totals[lane]);
        const float peaks[2] = {row.x, row.y}, totals[2] = {row.z, row.w};
        float kept[2], added[2];
        UNROLLED(half, 2) {
            const float raised = fmaxf(to.peak[half], peaks[half]);
            kept[half] = exp2_fast(to.peak[half] - raised), added[half] = exp2_fast(peaks[half] - raised);
            to.peak[half] = raised, to.total[half] = to.total[half] * kept[half] + totals[half] * added[half];
        }
        UNROLLED(i, SIZE / 8) {
            const float4 four = __ldcg(&mixed[i][lane]);
            const float values[4] = {four.x, four.y, four.z, four.w};
            UNROLLED(j, 4) to.mixed[4 * i + j] = to.mixed[4 * i + j] * kept[to.half(j)] + values[j] * added[to.half(j)];
        }
        __syncwarp();
        if (lane == 0) is_full = 0;
    }
};
// The cuda crate allocates this much for each warp of each lot.
static_assert(sizeof(Handover) == 8832);

// Mirrors `Lots` in the cuda crate.
struct Lots {
    // For each lot, one for each warp that computes.
    Handover* handovers;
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
#pragma unroll 1
            for (int lot = -piece.handover; cuts[lot].tile == cuts[-piece.handover].tile; ++lot) of(lot).add_to(sums);
        }
        return piece.handover <= 0;
    }
};

// What a thread block is dealt: whole tiles while there are any, and then the pieces of a lot. A key block has so many KEYS.
template <int KEYS>
struct Pieces {
    const Work& work;
    const Lots& lots;
    // The lot in hand, or -1, and the tile of its next piece.
    int lot = -1, tile = 0;

    INLINE Tile operator()() {
        if (lot < 0) {
            const int claim = work.claim();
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
