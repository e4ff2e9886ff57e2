// Rounding the result of a GEMM or of attention to FP8 before its rows are complete.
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
    INLINE float stretch() const { return __uint_as_float(__float_as_uint(FP8_MAX) + (ONE - field << 23)); }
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

    INLINE bool has(int row) const { return u32(row) < u32(rows); }

    // The rows before `end`, which may lie outside the matrix.
    INLINE Segments above(int end) const { return {codes, peaks, max(min(end, rows), 0), count}; }

    INLINE u16& peak(int row, int segment) const { return peaks[i64(row) * count + segment]; }
};

// Where a lane writes its part of 16 rows of segments. Four lanes share a segment, and each lane has two rows. Two of
// the four each write one row's peak.
struct Places {
    u8* codes[2];
    u16* peak;
    bool has_row[2], has_peak;

    Places() = default;

    // Those of the segments whose corner is (top, left).
    INLINE Places(const Segments& out, int top, int left) {
        const u32 quarter = threadIdx.x % 4;
        UNROLLED(half, 2) {
            const int row = top + row_of(2 * half);
            codes[half] = out.codes.at(row, left + quarter * sizeof(uint4)), has_row[half] = out.has(row);
        }
        const int row = top + row_of(2 * quarter);
        peak = &out.peak(row, u32(left) / SEGMENT), has_peak = quarter < 2 && out.has(row);
    }
};

// A lane's part of the 16 segments in a panel, on their way to FP8 in three steps. The panel lies so many columns
// `further` than the `places` that a step is given.
struct Rounding {
    uint4 pieces[2][2];
    float stretches[2];

    // From a `panel` that this warp has just written.
    INLINE void load(Panel<16>& panel) {
        __syncwarp();
        UNROLLED(half, 2) UNROLLED(i, 2) pieces[half][i] = panel.piece(row_of(2 * half), threadIdx.x % 4 * 2 + i);
    }

    INLINE void measure(const Places& places, int further) {
        u32 pairs[2];
        UNROLLED(half, 2) pairs[half] = larger(pieces[half][0], pieces[half][1]);
        u32 both = larger(__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[0], pairs[1], 0x7632));
        for (int lanes = 1; lanes < 4; lanes *= 2) both = larger(both, __shfl_xor_sync(ALL_LANES, both, lanes));
        both = larger(both, pack(LEAST_REACH, LEAST_REACH)) & 0x7fff7fff;

        if (places.has_peak) places.peak[u32(further) / SEGMENT] = both >> threadIdx.x % 2 * 16;
        const auto stretch = [](float peak) { return Bound::of(peak).end_of_bin().stretch(); };
        stretches[0] = stretch(widen_pair(both).x), stretches[1] = stretch(widen_pair(both).y);
    }

    INLINE void write(const Places& places, int further) const {
        uint2 eights[2][2];
        UNROLLED(half, 2) UNROLLED(i, 2) eights[half][i] = encode(unpack(pieces[half][i]), stretches[half]);
        UNROLLED(half, 2) {
            const auto [first, second] = eights[half];
            if (places.has_row[half]) *reinterpret_cast<uint4*>(places.codes[half] + further) = {first.x, first.y, second.x, second.y};
        }
    }
};
