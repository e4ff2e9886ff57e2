// Turns the rows of a packed weight into FP8, just before the GEMM that reads them.
//
// One block a row, as `row.cuh` lays it out.
#include "fp8.cuh"
#include "packed.cuh"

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
