// Turns the rows of a packed weight into bf16, FP8 or INT8, just before the GEMM that reads them. `packed.rs` in the
// backend crate explains the format.
//
// One block a row, as `row.cuh` lays it out. Most of the time goes to writing the result.
#include "dtypes.cuh"
#include "fp8.cuh"
#include "int8.cuh"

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

KERNEL void __launch_bounds__(1024) unpack_to_bf16(Matrix out, PackedRows from) {
    follow_previous_kernel();
    Eight pieces[PIECES];
    read_row(pieces, from);
    Row(from.cols).store(out, blockIdx.x, [&](int piece) { return pack(pieces[piece]); });
}

KERNEL void __launch_bounds__(1024) unpack_to_fp8(Codes out, PackedRows from) {
    __shared__ BlockReducer::Scratch scratch;
    BlockReducer block{scratch};
    follow_previous_kernel();
    Eight pieces[PIECES];
    read_row(pieces, from);

    float largest = 0;
#pragma unroll
    for (const Eight& x : pieces) largest = magnitude(x, largest);
    const float stretch = begin_fp8_row(out, blockIdx.x, largest, block);
    const Row row(from.cols);
    uint2* codes = out.eights(blockIdx.x, row.col);
    row.each([&](int piece, int at) { codes[at] = encode(pieces[piece], stretch); });
}

KERNEL void __launch_bounds__(1024) unpack_to_int8(Codes out, PackedRows from) {
    __shared__ BlockReducer::Scratch scratch;
    BlockReducer block{scratch};
    follow_previous_kernel();
    Eight pieces[PIECES];
    read_row(pieces, from);
    store_int8(out, blockIdx.x, from.cols, pieces, block);
}

// For each of a warp's 256 values, the one whose column differs in bit BIT. The whole warp must call this.
template <int BIT>
INLINE Eight partners(const Eight& x) {
    Eight y;
    EACH(i) y[i] = BIT < 3 ? x[i ^ (1 << BIT) % 8] : __shfl_xor_sync(ALL_LANES, x[i], (1 << BIT) / 8);
    return y;
}

// Mixes the four values whose columns differ in the two bits from BIT on: each becomes their sum, less twice the one
// that differs from it in both bits. This is one factor of ComfyUI's rotation, times 2.
template <int BIT>
INLINE void mix_fours(Eight& x) {
    const Eight neighbours = partners<BIT>(x);
    Eight differences;
    EACH(i) differences[i] = x[i] - neighbours[i];
    const Eight across = partners<BIT + 1>(differences);
    EACH(i) x[i] += neighbours[i] + across[i];
}

// ComfyUI's rotated INT8, to bf16. Threads are laid over all the values of the row's groups, skipped ones included, so
// that no group spans two warps.
KERNEL void __launch_bounds__(1024) unpack_rotated(Matrix out, PackedRows from) {
    follow_previous_kernel();
    const int width = (from.skipped + from.cols + from.group - 1) & -from.group;
    const float scale = from.scale() / sqrtf(from.group);
    Eight pieces[PIECES];
    decode_pieces<I8>(pieces, from.row(), 0, width);
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
        Eight& x = pieces[piece];
        mix_fours<0>(x);
        mix_fours<2>(x);
        if (from.group >= 64) mix_fours<4>(x);
        if (from.group >= 256) mix_fours<6>(x);
        EACH(i) x[i] *= scale;
        const int col = Row(width).col + 256 * piece - from.skipped;
        if (col >= 0 && col < from.cols) out.packed(blockIdx.x, col) = pack(x);
    }
}
