// What the GEMMs that compute W xᵀ have in common. Each warpgroup multiplies 64 rows of W, and a tile's tokens lie along the width
// of its MMAs.
#pragma once
#include "wgmma.cuh"

// The rows of W that one warpgroup multiplies.
constexpr int GROUP_FEATURES = 64;

// A `Ring` of any number of STAGES up to eight. Dividing by three or five would hold up each step, so it has a power of two of
// SLOTS, and its items skip those that have no stage.
template <int STAGES, int BLOCKS, int SLOTS = STAGES <= 4 ? 4 : 8>
struct SkippingRing : Ring<SLOTS, BLOCKS> {
    static_assert(STAGES <= SLOTS);

    static INLINE u32 stage(u32 item) { return item % SLOTS; }
    static INLINE u32 next(u32 item) { return item + (item % SLOTS == STAGES - 1 ? SLOTS - STAGES + 1 : 1); }
    // The item that so many `earlier` ones come before.
    static INLINE u32 after(u32 earlier) { return earlier / STAGES * SLOTS + earlier % STAGES; }
};

// A multiplying warp's place in a `SkippingRing`.
struct Cursor {
    // The next item, and whether it has landed.
    u32 item = 0;
    bool has_landed = false;
    // The item whose MMAs are running.
    u32 running = 0;

    // Adds the product of the next item's panels, `w` and `x`, to `sums`. It leaves its MMAs running, and their stage taken.
    //
    // The tensor cores would wait for any long pause between two steps. So a step asks the next one's barrier, which takes
    // 100 cycles to answer even when it is ready, and frees the stage of the one before, both among its own MMAs.
    template <typename Ring, int COUNT>
    INLINE void step(Ring& ring, float (&sums)[COUNT], Operand w, Operand x, bool is_first) {
        const auto part = [&](int index) { mma(sums, w.at(index * MMA_BYTES), x.at(index * MMA_BYTES), index > 0 || !is_first); };
        if (__builtin_expect(!has_landed, false)) ring.acquire(item);
        const u32 previous = running;
        running = item, item = ring.next(item);
        begin_mmas();
        part(0), commit_mmas(), await_mmas<1>();
        if (!is_first) ring.release(previous);
        part(1), has_landed = ring.try_acquire(item);
        part(2), part(3), commit_mmas();
    }
};

// Rounds a warp's 16 features to bf16, and puts them in the *tray*, which has a panel for each warpgroup and a token to a row. A lane
// has two of the features. If BIASED, each gets its bias.
template <bool BIASED, int TOKENS, int COUNT>
INLINE void fill_tray(Panel<TOKENS>* tray, int warp, const float (&sums)[COUNT], const u16 (&biases)[2]) {
    // Of each eight tokens, the lane gives the address of one's first eight features, or of its second eight.
    const u32 lane = threadIdx.x % 32, spot = shared_address(&tray[warp / 4].piece(lane % 8, warp % 4 * 2 + lane / 8 % 2));
    UNROLLED(octet, COUNT / 4) {
        const auto pair = [&](int half) {
            const float first = sums[4 * octet + 2 * half], second = sums[4 * octet + 2 * half + 1], bias = widen(biases[half]);
            return BIASED ? pack(first + bias, second + bias) : pack(first, second);
        };
        asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};"
                     ::"r"(spot + octet * u32(sizeof(Panel<8>))), "r"(pair(0)), "r"(pair(1)) : "memory");
    }
}
