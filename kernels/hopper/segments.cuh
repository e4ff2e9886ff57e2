// Rounding a GEMM's result to FP8 before its rows are complete.
//
// FP8 has one scale for each row, but a thread block sees only a few columns. So each *segment* of a row gets a scale of its
// own, and `unify_scales.cu` then rewrites those that disagree with their row. To make those few, a scale depends only on the
// *bin* of magnitudes that the segment's absmax, its *peak*, falls in. FP8 has an exponent, so a loose scale costs little.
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

// For each half of two pairs of bf16, the larger magnitude. Its sign means nothing.
INLINE u32 larger(u32 a, u32 b) {
    asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 larger(uint4 a, uint4 b) {
    return larger(larger(larger(a.x, a.y), larger(a.z, a.w)), larger(larger(b.x, b.y), larger(b.z, b.w)));
}

// An FP8 matrix that is made segment by segment. Mirrors `SegmentsView` in the cuda crate.
struct Segments {
    Codes codes;
    // Each segment's peak in bf16, as [rows, count]. It is null if there is no such matrix.
    u16* peaks;
    int rows, count;

    INLINE u16& peak(int row, int segment) const { return peaks[i64(row) * count + segment]; }

    // The two steps of rounding the 16 segments of a `panel` that this warp has just written, whose corner is (top, left).
    // Four lanes share a segment, and each lane has two rows. The first step returns the stretch of each of those.
    INLINE float2 measure(Panel<16>& panel, int top, int left) const {
        const u32 quarter = threadIdx.x % 4;
        __syncwarp();
        u32 pairs[2];
        UNROLLED(half, 2) pairs[half] = larger(piece_of(panel, half, 0), piece_of(panel, half, 1));
        u32 both = larger(__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[0], pairs[1], 0x7632));
        for (int lanes = 1; lanes < 4; lanes *= 2) both = larger(both, __shfl_xor_sync(ALL_LANES, both, lanes));
        both = larger(both, pack(LEAST_REACH, LEAST_REACH)) & 0x7fff7fff;

        const int row = top + row_of(2 * quarter);
        if (quarter < 2 && row < rows) peak(row, u32(left) / SEGMENT) = both >> 16 * quarter;
        const auto stretch = [](float peak) { return Bound::of(peak).end_of_bin().stretch(); };
        return {stretch(widen_pair(both).x), stretch(widen_pair(both).y)};
    }

    INLINE void write(Panel<16>& panel, int top, int left, float2 stretches) const {
        uint2 eights[2][2];
        UNROLLED(half, 2) UNROLLED(i, 2) eights[half][i] = encode(unpack(piece_of(panel, half, i)), half ? stretches.y : stretches.x);
        UNROLLED(half, 2) {
            const auto [first, second] = eights[half];
            const int row = top + row_of(2 * half);
            uint4* to = reinterpret_cast<uint4*>(codes.at(row, left)) + threadIdx.x % 4;
            if (row < rows) *to = {first.x, first.y, second.x, second.y};
        }
    }

    // Piece `i` of the two that the lane has in one of its rows.
    static INLINE uint4 piece_of(Panel<16>& panel, int half, int i) { return panel.piece(row_of(2 * half), threadIdx.x % 4 * 2 + i); }
};
