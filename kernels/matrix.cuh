// What every kernel shares: matrix views, 16-byte loads and stores, and reductions.
//
// NVRTC comes without the toolkit's headers, so bf16 is handled as bits. Arithmetic is always in f32.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define KERNEL extern "C" __global__
#define INLINE __device__ __forceinline__
// Marks a kernel argument that is indexed in place, in constant memory, instead of being copied to the stack.
#define BY_VALUE const __grid_constant__

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr float LOG2_E = 1.4426950408889634f;

INLINE float negative_infinity() { return __uint_as_float(0xff800000u); }

// Waits for the stream's previous kernel (programmatic dependent launch). A kernel that is launched with `Grid::early`, in
// the cuda crate, must call this before it touches global memory.
INLINE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the stream's next kernel start, once a thread of every block has called this.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Both of those, as most kernels begin.
INLINE void follow_previous_kernel() { await_previous_kernel(), admit_next_kernel(); }

// A row-major matrix of bf16 or f32. Mirrors `View` in the cuda crate. Unless a kernel says otherwise, `cols`, `stride`
// and the first column are multiples of 8. An optional operand that is absent has a null `data`.
struct Matrix {
    void* data;
    int stride;
    int rows;
    int cols;
    int is_f32;

    INLINE u16* bf16(int row, int col = 0) const { return static_cast<u16*>(data) + col + i64(row) * stride; }
    INLINE float* f32(int row, int col = 0) const { return static_cast<float*>(data) + col + i64(row) * stride; }
    // The eight bf16 values from `col` on, as one 16-byte word.
    INLINE uint4& packed(int row, int col) const { return *reinterpret_cast<uint4*>(bf16(row, col)); }
};

// Mirrors `Starts` in the cuda crate: the first row of each sequence of a packed batch, and then the row count.
struct Packing {
    int count;
    int starts[65];

    // The loop has no early exit. NVRTC 12.4 would let lanes that left it at different times go on apart, even into an MMA.
    INLINE int sequence_of(int row) const {
        int sequence = 0;
#pragma unroll 1
        for (int later = 1; later < count; ++later) sequence += row >= starts[later];
        return sequence;
    }
};

// Converts bf16 to f32.
INLINE float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }

// Converts two bf16 values to f32.
INLINE float2 widen_pair(u32 bits) { return {widen(bits), __uint_as_float(bits & 0xffff0000u)}; }

// Two values rounded to bf16, `low` first in memory.
INLINE u32 pack(float low, float high) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

// Packs the lowest byte of each of four words into one word, with `a`'s byte first in memory.
INLINE u32 gather_bytes(u32 a, u32 b, u32 c, u32 d) { return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410); }

// Eight consecutive values of a row, in f32: the unit that a thread loads, computes on and stores.
struct Eight {
    float at[8];

    INLINE float& operator[](int i) { return at[i]; }
    INLINE float operator[](int i) const { return at[i]; }
};

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define EACH(i) UNROLLED(i, 8)

INLINE Eight unpack(uint4 bits) {
    const u32 words[4] = {bits.x, bits.y, bits.z, bits.w};
    Eight x;
    EACH(i) x[i] = __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000u : words[i / 2] << 16);
    return x;
}

INLINE uint4 pack(const Eight& x) { return {pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7])}; }

INLINE Eight load_f32(const float* values) {
    const float4 a = reinterpret_cast<const float4*>(values)[0], b = reinterpret_cast<const float4*>(values)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

// RoPE on adjacent pairs: rotates (x[2j], x[2j + 1]) by the angle whose cosine and sine are angles[2j] and angles[2j +
// 1].
INLINE Eight rotate_pairs(const Eight& x, const Eight& angles) {
    Eight y;
    EACH(i) y[i] = x[i] * angles[i & ~1] + (i % 2 ? x[i ^ 1] : -x[i ^ 1]) * angles[i | 1];
    return y;
}

// `load` and `store` accept a matrix of either bf16 or f32.
INLINE Eight load(const Matrix& m, int row, int col) {
    return m.is_f32 ? load_f32(m.f32(row, col)) : unpack(m.packed(row, col));
}

INLINE void store(const Matrix& m, int row, int col, const Eight& x) {
    if (m.is_f32) {
        reinterpret_cast<float4*>(m.f32(row, col))[0] = {x[0], x[1], x[2], x[3]};
        reinterpret_cast<float4*>(m.f32(row, col))[1] = {x[4], x[5], x[6], x[7]};
    } else {
        m.packed(row, col) = pack(x);
    }
}

// A thread's position in a matrix, in a launch with one thread for every eight values. `inside` is false for the spare
// threads past the last row.
struct Place {
    int row;
    int col;
    bool inside;
};

INLINE Place place_in(const Matrix& m) {
    const u32 index = blockIdx.x * blockDim.x + threadIdx.x, per_row = m.cols / 8;
    return {int(index / per_row), int(index % per_row * 8), index / per_row < u32(m.rows)};
}

// Splits `count` items into `parts` nearly equal ranges, and returns range `index` as [first, end).
INLINE int2 share_of(int count, u32 index, u32 parts) {
    const u32 each = count / parts, extra = count % parts, first = index * each + min(index, extra);
    return {int(first), int(first + each + (index < extra))};
}

// Loads 16 bytes that no other thread needs. They bypass L1, and so evict none of the vectors that all rows share.
INLINE uint4 load_once(const uint4* from) {
    uint4 x;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w) : "l"(from));
    return x;
}

INLINE void prefetch(const void* global) { asm volatile("prefetch.global.L1 [%0];" ::"l"(global)); }

// Brings rows `first` to `end` of a bf16 matrix into L2, as far as it has them. So many `threads` share the work. It is
// safe before `follow_previous_kernel`.
INLINE void prefetch_rows(const Matrix& m, int first, int end, int thread, int threads) {
    constexpr int LINE = 64;
    first = max(first, 0), end = min(end, m.rows);
    const int lines = (m.cols + LINE - 1) / LINE;
    for (int line = thread; line < (end - first) * lines; line += threads) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(m.bf16(first + line / lines, line % lines * LINE)));
    }
}

INLINE float exp2_fast(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float inverse_fast(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Accurate to 2^-11, far finer than the bf16 rounding of its input.
INLINE float tanh_fast(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

// For SWIGLU, the first half of a layer's outputs is the gate projection and the second half the up projection.
enum Activation { NONE, GELU, SWIGLU };

INLINE float silu(float x) { return __fdividef(x, 1.0f + exp2_fast(-LOG2_E * x)); }

// GELU's tanh approximation.
INLINE float gelu(float x) { return x * fmaf(0.5f, tanh_fast(x * fmaf(x * x, 0.035677408f, 0.79788456f)), 0.5f); }

struct Sum {
    INLINE float operator()(float a, float b) const { return a + b; }
};

struct Max {
    INLINE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Reduces `x` over each aligned group of `lanes` lanes, a power of two. The whole warp must call this.
template <typename Combine>
INLINE float reduce_lanes(float x, Combine combine, int lanes = 32) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
        if (distance < lanes) x = combine(x, __shfl_xor_sync(ALL_LANES, x, distance));
    }
    return x;
}

// Reductions over a block of whole warps, in a fixed order. Every thread must make the same calls, and gets the result.
struct BlockReducer {
    // Double-buffered, so that each reduction needs only one barrier.
    using Scratch = float[2][32];

    Scratch& scratch;
    int half = 0;

    // Gives lane i the value of warp i, or `neutral` if there is no such warp.
    INLINE float swap(float of_warp, float neutral) {
        half ^= 1;
        if (threadIdx.x % 32 == 0) scratch[half][threadIdx.x / 32] = of_warp;
        __syncthreads();
        return threadIdx.x % 32 < blockDim.x / 32 ? scratch[half][threadIdx.x % 32] : neutral;
    }

    INLINE float sum(float x) { return reduce_lanes(swap(reduce_lanes(x, Sum{}), 0), Sum{}); }

    INLINE float max(float x) { return reduce_lanes(swap(reduce_lanes(x, Max{}), negative_infinity()), Max{}); }

    // `max` for non-negative values. They order as integers, so one instruction reduces a warp.
    INLINE float largest(float x) {
        const auto in_warp = [](float x) { return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(x))); };
        return in_warp(swap(in_warp(x), 0));
    }
};
