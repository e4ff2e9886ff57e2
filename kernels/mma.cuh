// What the kernels that use the tensor cores of any GPU from Ampere on share: asynchronous copies to shared memory
// (cp.async), loads of fragments from there (ldmatrix), and the warp-wide MMA (mma.sync).
#pragma once
#include "matrix.cuh"

// The address of the block's dynamic shared memory.
INLINE u32 shared_base() {
    extern __shared__ __align__(1024) u8 bytes[];
    return __cvta_generic_to_shared(bytes);
}

// Rows of COLS bf16 values in shared memory. The 16-byte words of each row are permuted, so that the same word of any
// eight consecutive rows falls into different banks.
template <int COLS>
struct Swizzled {
    static constexpr int WORDS = COLS / 8, ROW_BYTES = 2 * COLS;

    // Where a word lies, in bytes. The permutation repeats every eight rows.
    static INLINE u32 offset(u32 row, u32 word) {
        return row * ROW_BYTES + (word ^ (WORDS < 8 ? row * WORDS / 8 % WORDS : row % 8)) * 16;
    }

    // From the offset of word 0 or 1 of a row, that of the word which lies an even number of `words` further on.
    static INLINE u32 further(u32 offset, u32 words) { return (offset ^ words % 8 * 16) + words / 8 * 128; }
};

// Starts copying 16 bytes to shared memory.
INLINE void start_copy(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// The same, but unless `inside`, it reads nothing and writes zeros.
INLINE void start_copy(u32 to, const void* from, bool inside) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(inside ? 16 : 0) : "memory");
}

// Waits until every thread of the block has got here and its copies have landed.
INLINE void await_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Loads four 8x8 matrices from shared memory. Lane i supplies the address of row i % 8 of matrix i / 8.
INLINE uint4 load_fragments(u32 row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(row) : "memory");
    return r;
}

// The same, with each matrix transposed.
INLINE uint4 load_transposed_fragments(u32 row) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "r"(row) : "memory");
    return r;
}

// d[16x8] += a[16x16] b[16x8]. A lane holds columns 2 (lane % 4) and the next of d: in row lane / 4 as d[0] and d[1],
// and eight rows lower as d[2] and d[3].
INLINE void multiply_add(float (&d)[4], uint4 a, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
