// Reading a row of a packed weight into the registers of a block, as `row.cuh` lays it out. `packed.rs` in the backend
// crate explains the format.
//
// The kernels that use this have a file for each precision, so that they are compiled side by side.
#pragma once
#include "dtypes.cuh"
#include "row.cuh"

// Rows that are stored alike. Mirrors `PackedRows` in the cuda crate.
struct PackedRows {
    const u8* data;
    int row_bytes;
    int dtype;
    // The values before a row's first column.
    int skipped;
    // Whether a row's last four bytes are its scale.
    int scaled;
    int cols;
    // For `unpack_rotated`: how many values are rotated together.
    int group;

    INLINE const u8* row() const { return data + i64(blockIdx.x) * row_bytes; }
    INLINE float scale() const { return scaled ? read<float>(row() + row_bytes - 4) : 1; }
};

// Decodes this thread's pieces of the `width` values from `first` on. A piece past the end repeats the last, so that no
// branch keeps the loads of all pieces from being in flight together.
template <Dtype DTYPE>
INLINE void decode_pieces(Eight (&pieces)[PIECES], const u8* row, int first, int width) {
    const int col = Row(width).col;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
        pieces[piece] = decode<DTYPE>(row, first + min(col + 256 * piece, width - 8));
    }
}

// This thread's pieces of its block's row, scaled. Those past the row's end are zero.
INLINE void read_row(Eight (&pieces)[PIECES], const PackedRows& from) {
    const float scale = from.scale();
    switch (from.dtype) {
#define CASE(DTYPE) \
    case DTYPE: decode_pieces<DTYPE>(pieces, from.row(), from.skipped, from.cols); break;
        CASE(F32) CASE(F16) CASE(BF16) CASE(E4M3) CASE(E5M2) CASE(I8)
        CASE(Q4_0) CASE(Q4_1) CASE(Q5_0) CASE(Q5_1) CASE(Q8_0)
        CASE(Q2_K) CASE(Q3_K) CASE(Q4_K) CASE(Q5_K) CASE(Q6_K)
#undef CASE
        default: __trap();
    }
    const int left = Row(from.cols).left;
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
        const float factor = 256 * piece < left ? scale : 0;
        EACH(i) pieces[piece][i] *= factor;
    }
}
