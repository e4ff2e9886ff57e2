// One matrix row, held in the registers of a thread block, with a warp for every 1024 columns.
//
// Kernels that work a row at a time are bound by instruction count before memory bandwidth. So each thread holds 32
// values, which keeps reductions few, as four *pieces* of eight values. The pieces lie 256 columns apart, so their
// addresses are constant offsets.
#pragma once
#include "matrix.cuh"

constexpr int PIECES = 4;

struct Row {
    // This thread's first column, and the number of columns from there to the row's end.
    int col, left;

    INLINE Row(int width) : col(threadIdx.x / 32 * 256 * PIECES + threadIdx.x % 32 * 8), left(width - col) {}

    INLINE bool has(int piece) const { return piece * 256 < left; }

    // Calls `visit(piece, at)` for each of this thread's pieces. `at` is the piece's offset from the first, in units of
    // eight values.
    template <typename Visit>
    INLINE void each(Visit visit) const {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            if (has(piece)) visit(piece, piece * 32);
        }
    }

    // Points to this thread's first piece in row `index` of `m`, taking the row to start at column `first`.
    INLINE uint4* in(const Matrix& m, int index, int first = 0) const { return &m.packed(index, first + col); }

    INLINE void load(uint4 (&pieces)[PIECES], const Matrix& m, int index, int first = 0) const {
        const uint4* from = in(m, index, first);
        each([&](int piece, int at) { pieces[piece] = from[at]; });
    }

    // `load`, for a row that no other block reads.
    INLINE void load_own(uint4 (&pieces)[PIECES], const Matrix& m, int index) const {
        const uint4* from = in(m, index);
        each([&](int piece, int at) { pieces[piece] = load_once(from + at); });
    }

    template <typename Packed>
    INLINE void store(const Matrix& m, int index, Packed packed) const {
        uint4* to = in(m, index);
        each([&](int piece, int at) { to[at] = packed(piece); });
    }
};
