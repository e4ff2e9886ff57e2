// Turns the rows of a packed weight into INT8, just before the GEMM that reads them.
//
// One block a row, as `row.cuh` lays it out.
#include "int8.cuh"
#include "packed.cuh"

KERNEL void __launch_bounds__(1024) unpack_to_int8(Codes out, PackedRows from) {
    __shared__ BlockReducer::Scratch scratch;
    BlockReducer block{scratch};
    follow_previous_kernel();
    Eight pieces[PIECES];
    read_row(pieces, from);
    store_int8(out, blockIdx.x, from.cols, pieces, block);
}
