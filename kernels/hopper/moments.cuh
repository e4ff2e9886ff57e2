// Normalising rows that are spread over several thread blocks. Each block has a *span* of a row. It posts the span's moments on a
// *board* in global memory, and waits there for those of the row's other spans.
#pragma once
#include "norm.cuh"

// `hopper/norming_linear.rs` in the cuda crate mirrors this.
constexpr int MOST_SPANS = 24;
// The lanes that share a span, and the rows that a warp then has in one *turn*.
constexpr int SPAN_LANES = 8, TURN_ROWS = 32 / SPAN_LANES;

// The sums of some values and of their squares. An RMS norm removes no mean, so its `total` is 0.
struct Moments {
    float total, squares;
};

// The moments of the values that a span's lanes have. The whole warp must call this.
template <int EIGHTS>
INLINE Moments moments_of(const Eight (&values)[EIGHTS], const Norm& norm) {
    float total = 0, squares[2] = {};
    if (norm.kind == Norm::LAYER) {
        for (const Eight& x : values) EACH(i) total += x[i];
        total = reduce_lanes(total, Sum{}, SPAN_LANES);
    }
    for (const Eight& x : values) EACH(i) squares[i % 2] += x[i] * x[i];
    return {total, reduce_lanes(squares[0] + squares[1], Sum{}, SPAN_LANES)};
}

// A row's norm, without its weights. By default it changes nothing.
struct Standardizer {
    float factor = 1, offset = 0;

    INLINE float operator()(float x) const { return fmaf(x, factor, offset); }
};

// The `squares` of a word that has not been posted. It is a NaN, so `post` may send another NaN in its place.
constexpr u32 EMPTY = ~0u;

// Has a word for each of so many ROWS in each span. A word tells by itself whether it has been posted, so neither side needs a fence.
template <int ROWS>
struct Board {
    uint2* words;
    // The rows from `end` on are neither posted nor awaited.
    int spans, end;

    // A warp's four rows share a sector, which one store then fills.
    INLINE uint2* word(int row, int span) const { return words + span * ROWS + row; }

    INLINE void post(int row, int span, Moments own) const {
        const u64 bits = u64(min(__float_as_uint(own.squares), EMPTY - 1)) << 32 | __float_as_uint(own.total);
        if (threadIdx.x % SPAN_LANES == 0 && row < end) {
            asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(word(row, span)), "l"(bits) : "memory");
        }
    }

    // Waits for the moments of rows `first`, `first + TURN_ROWS` and so on, and works out their `norms`. A row has `width` values. Every
    // block adds a row's moments in the same order, and so gets the same bits. The whole warp must call this.
    template <int TURNS>
    INLINE void collect(Standardizer (&norms)[TURNS], int first, int width, float eps) const {
        constexpr int EACH_LANE = MOST_SPANS / SPAN_LANES;
        const auto span = [](int index) { return int(threadIdx.x % SPAN_LANES + index * SPAN_LANES); };
        // The other words lie at constant offsets from this one. Addresses of their own would take too many registers.
        const uint2* first_word = word(first, span(0));
        uint2 taken[TURNS][EACH_LANE];
        UNROLLED(turn, TURNS) UNROLLED(index, EACH_LANE) taken[turn][index] = {0, first + turn * TURN_ROWS < end && span(index) < spans ? EMPTY : 0};
        // Only the words that are still missing are read again. Reading them all would hold up the blocks that are late.
        for (u32 highest = EMPTY; __any_sync(ALL_LANES, highest == EMPTY);) {
            UNROLLED(turn, TURNS) UNROLLED(index, EACH_LANE) if (uint2& own = taken[turn][index]; own.y == EMPTY) {
                asm volatile("{ .reg .b64 bits; ld.relaxed.gpu.global.u64 bits, [%2]; mov.b64 {%0, %1}, bits; }"
                             : "=r"(own.x), "=r"(own.y) : "l"(first_word + index * SPAN_LANES * ROWS + turn * TURN_ROWS) : "memory");
            }
            highest = 0;
            UNROLLED(turn, TURNS) for (const uint2& own : taken[turn]) highest = max(highest, own.y);
        }
        UNROLLED(turn, TURNS) {
            float total = 0, squares = 0;
            for (const uint2& own : taken[turn]) total += __uint_as_float(own.x), squares += __uint_as_float(own.y);
            const auto mean_of = [&](float share) { return __fdividef(reduce_lanes(share, Sum{}, SPAN_LANES), width); };
            // This difference loses the variance only where the mean is so large that bf16 has lost the row's spread too.
            const float mean = mean_of(total), variance = fabsf(mean_of(squares) - mean * mean), factor = rsqrtf(variance + eps);
            norms[turn] = {factor, -mean * factor};
        }
    }
};
