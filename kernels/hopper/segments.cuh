// Rounding a GEMM's result to FP8 before its rows are complete.
//
// FP8 has one scale for each row, but a thread block sees only a few columns. So each *segment* of a row gets a scale of its
// own, and `unify_scales.cu` then rewrites those that disagree with their row. To make those few, a scale depends only on the
// *bin* of magnitudes that the segment's absmax falls in. FP8 has an exponent, so a loose scale costs little. What is lost is
// that a row's largest value is no longer exact, which matters where one outlier dominates the row.
#pragma once
#include "fp8.cuh"
#include "wgmma.cuh"

// The columns of a segment, which is a row of a panel in bf16. The cuda crate's `hopper/segments.rs` mirrors this.
constexpr int SEGMENT = PANEL_BYTES / 2;
// A bin spans so many powers of two. The usual activations of a normalised input lie in the one that ends at 2^USUAL_END.
// Above that, each power of two is a bin, since a loose scale would flush an outlier's neighbours to zero.
constexpr int BIN = 8, USUAL_END = 5;

// A power of two that some magnitudes are below. It is held as an f32 exponent field: that of the numbers in [0.5, 1) stands
// for 1, and that of [1, 2) for 2.
struct Bound {
    static constexpr int ONE = 126;

    u32 field;

    static INLINE Bound of(float magnitude) { return {__float_as_uint(magnitude) >> 23}; }

    INLINE Bound end_of_bin() const {
        constexpr u32 FIRST_END = (ONE + USUAL_END) % BIN;
        return {field > ONE + USUAL_END ? field : (field + BIN - 1 - FIRST_END) / BIN * BIN + FIRST_END};
    }

    INLINE float over(Bound other) const { return exp2_fast(int(field - other.field)); }
    INLINE float scale() const { return over({ONE}) * (1 / FP8_MAX); }
    INLINE float stretch() const { return Bound{ONE}.over(*this) * FP8_MAX; }
};

// An FP8 matrix that is made segment by segment. Mirrors `SegmentsView` in the cuda crate.
struct Segments {
    Codes codes;
    // The `Bound` of each segment, as [rows, count]. It is null if there is no such matrix.
    u8* bounds;
    int rows, count;

    INLINE u8& bound(int row, int segment) const { return bounds[i64(row) * count + segment]; }

    // Rounds the 16 segments of a `panel` that this warp has just written, and stores them from (top, left) on.
    INLINE void write(Panel<16>& panel, int top, int left) const {
        const u32 quarter = threadIdx.x % 4;
        __syncwarp();
        UNROLLED(half, 2) {
            const int row = row_of(2 * half);
            const uint4 low = panel.piece(row, 2 * quarter), high = panel.piece(row, 2 * quarter + 1);
            const Bound own = Bound::of(reduce_lanes(magnitude(low, magnitude(high, LEAST_REACH)), Max{}, 4));
            const float stretch = own.end_of_bin().stretch();
            const uint2 first = encode(unpack(low), stretch), second = encode(unpack(high), stretch);
            if (top + row >= rows) continue;
            reinterpret_cast<uint4*>(codes.at(top + row, left))[quarter] = {first.x, first.y, second.x, second.y};
            if (quarter == 0) bound(top + row, u32(left) / SEGMENT) = own.field;
        }
    }
};
