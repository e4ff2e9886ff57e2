// Turns the rows of a packed weight into bf16, just before the GEMM that reads them.
//
// One block a row, as `row.cuh` lays it out. Most of the time goes to writing the result.
#include "packed.cuh"

KERNEL void __launch_bounds__(1024) unpack_to_bf16(Matrix out, PackedRows from) {
    follow_previous_kernel();
    Eight pieces[PIECES];
    read_row(pieces, from);
    Row(from.cols).store(out, blockIdx.x, [&](int piece) { return pack(pieces[piece]); });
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
