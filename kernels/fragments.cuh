// MMAs whose operands come straight from global memory, for an adapter's thin products, which reuse too little to gain
// from shared memory.
//
// A product does not depend on the order of its inner dimension. So a lane loads eight consecutive values of a row as
// one *word*, and the words of four neighbouring lanes make a *chunk*, which is the inner dimension of two MMAs.
#pragma once
#include "mma.cuh"

constexpr int CHUNK = 32;

// The first column of this lane's word, in the chunk that starts at `col`.
INLINE int word_in(int col) { return col + threadIdx.x % 4 * 8; }

// The row, of eight, that this lane loads from.
INLINE int lane_row() { return threadIdx.x % 32 / 4; }

INLINE uint4 load_word(const Matrix& m, int row, int col, bool inside) { return inside ? m.packed(row, col) : uint4{}; }

// d[16x8] += a[16x32] b[8x32]ᵀ. `upper` and `lower` are this lane's words of the first and the last eight rows of a.
INLINE void multiply_chunk(float (&d)[4], uint4 upper, uint4 lower, uint4 b) {
    multiply_add(d, uint4{upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
    multiply_add(d, uint4{upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}
