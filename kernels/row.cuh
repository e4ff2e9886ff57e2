// A row that is spread over the registers of a block, with a warp for every 1024 columns.
//
// Kernels like this are limited by their instructions before they are by memory. So a thread has 32 values, which makes
// reductions rare, and its pieces of eight lie a fixed distance apart, which makes their addresses free.
#pragma once
#include "matrix.cuh"

constexpr int PIECES = 4;

struct Row {
    // This thread's first column, and the row's columns from there on.
    int col, left;

    INLINE Row(int width) : col(threadIdx.x / 32 * 256 * PIECES + threadIdx.x % 32 * 8), left(width - col) {}

    // Calls `visit(piece, at)` for each of this thread's pieces. It starts `at` eights after the first.
    template <typename Visit>
    INLINE void each(Visit visit) const {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            if (piece * 256 < left) visit(piece, piece * 32);
        }
    }

    // The first piece in a row of `m`, or in the part of it from column `first` on.
    INLINE uint4* in(const Matrix& m, int index, int first = 0) const { return &m.packed(index, first + col); }

    INLINE void load(uint4 (&pieces)[PIECES], const Matrix& m, int index, int first = 0) const {
        const uint4* from = in(m, index, first);
        each([&](int piece, int at) { pieces[piece] = from[at]; });
    }

    template <typename Packed>
    INLINE void store(const Matrix& m, int index, Packed packed) const {
        uint4* to = in(m, index);
        each([&](int piece, int at) { to[at] = packed(piece); });
    }
};
