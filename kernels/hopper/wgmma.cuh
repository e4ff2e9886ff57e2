// Hopper's warpgroup MMA: four warps multiply asynchronously, with operands in panels of shared memory.
#pragma once
#include "pipeline.cuh"

// The shared-memory descriptor of an MMA's operand. `next_panel` is the distance in bytes to the next panel, which
// matters only for a transposed operand, since that spans two panels.
struct Operand {
    u32 low;

    INLINE Operand(const void* panel, int next_panel = 16)
        : low(shared_address(panel) % (1 << 18) >> 4 | next_panel >> 4 << 16) {}

    // The same operand in a later stage of a ring.
    template <typename Stage>
    INLINE Operand in_stage(u32 stage) const {
        Operand later = *this;
        later.low += stage * u32(sizeof(Stage) >> 4);
        return later;
    }

    // The descriptor for `bytes` past the operand's start. It states the 128-byte swizzle, and a `stride` in bytes
    // for every eight rows.
    INLINE u64 at(int bytes, int stride = sizeof(Panel<8>)) const { return u64(stride >> 4 | 1 << 30) << 32 | low + (bytes >> 4); }
};

// The bytes of a panel's row that one MMA consumes: 16 values of bf16, or 32 of FP8.
constexpr int MMA_BYTES = 32;

// A fence, after which MMAs may use registers that ordinary code wrote.
INLINE void begin_mmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void commit_mmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING committed groups of MMAs are still running.
template <int PENDING>
INLINE void await_mmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// `await_mmas`, which also keeps the compiler from reading the accumulator `d` before the wait.
template <int PENDING = 0, int COUNT>
INLINE void finish_mmas(float (&d)[COUNT]) {
    await_mmas<PENDING>();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(d[i])::"memory");
}

template <int COUNT>
INLINE void finish_mmas(int (&d)[COUNT]) {
    await_mmas<0>();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(d[i])::"memory");
}

// An accumulator d[64 x n] has n / 2 values in each thread, and warp w of the warpgroup holds rows 16 w to 16 w + 15.
// These two functions give the row, among those 16, and the column of a lane's value i.
INLINE int row_of(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
INLINE int column_of(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Inline assembly has no arrays, so an accumulator's registers are spelled out.
#define D4(R, i) R(d[i]), R(d[i + 1]), R(d[i + 2]), R(d[i + 3])
#define D16(R, i) D4(R, i), D4(R, i + 4), D4(R, i + 8), D4(R, i + 12)
#define D32(R, i) D16(R, i), D16(R, i + 16)
#define D52(R, i) D32(R, i), D16(R, i + 32), D4(R, i + 48)
#define D64(R, i) D32(R, i), D32(R, i + 32)
#define D68(R, i) D64(R, i), D4(R, i + 64)
#define D84(R, i) D68(R, i), D16(R, i + 68)
#define D88(R, i) D84(R, i), D4(R, i + 84)
#define D104(R, i) D88(R, i), D16(R, i + 88)
#define D108(R, i) D104(R, i), D4(R, i + 104)
#define D120(R, i) D64(R, i), D32(R, i + 64), D16(R, i + 96), D4(R, i + 112), D4(R, i + 116)
#define D128(R, i) D64(R, i), D64(R, i + 64)
#define TEN(t) ", %" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9"
#define SLOTS10 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9"
#define SLOTS16 SLOTS10 ", %10, %11, %12, %13, %14, %15"
#define SLOTS32 SLOTS10 TEN(1) TEN(2) ", %30, %31"
#define SLOTS52 SLOTS10 TEN(1) TEN(2) TEN(3) TEN(4) ", %50, %51"
#define SLOTS60 SLOTS10 TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define SLOTS64 SLOTS60 ", %60, %61, %62, %63"
#define SLOTS68 SLOTS64 ", %64, %65, %66, %67"
#define SLOTS84 SLOTS60 TEN(6) TEN(7) ", %80, %81, %82, %83"
#define SLOTS88 SLOTS84 ", %84, %85, %86, %87"
#define SLOTS104 SLOTS60 TEN(6) TEN(7) TEN(8) TEN(9) ", %100, %101, %102, %103"
#define SLOTS108 SLOTS104 ", %104, %105, %106, %107"
#define SLOTS120 SLOTS60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11)
#define SLOTS128 SLOTS120 ", %120, %121, %122, %123, %124, %125, %126, %127"

// d = a bᵀ, plus d if `accumulate`. Both operands are in shared memory.
#define SHARED_MMA(NAME, COUNT, SHAPE, OPERANDS, ACCUMULATE, FLAGS)                                                  \
    INLINE void NAME(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {                                             \
        asm volatile("{ .reg .pred add; setp.ne.b32 add, " ACCUMULATE ", 0; wgmma.mma_async.sync.aligned." SHAPE     \
                     " {" SLOTS##COUNT "}, " OPERANDS ", add, " FLAGS "; }"                                          \
                     : D##COUNT("+f", 0) : "l"(a), "l"(b), "r"(int(accumulate)));                                    \
    }

SHARED_MMA(mma, 32, "m64n64k16.f32.bf16.bf16", "%32, %33", "%34", "1, 1, 0, 0")
SHARED_MMA(mma, 52, "m64n104k16.f32.bf16.bf16", "%52, %53", "%54", "1, 1, 0, 0")
SHARED_MMA(mma, 64, "m64n128k16.f32.bf16.bf16", "%64, %65", "%66", "1, 1, 0, 0")
SHARED_MMA(mma, 68, "m64n136k16.f32.bf16.bf16", "%68, %69", "%70", "1, 1, 0, 0")
SHARED_MMA(mma, 84, "m64n168k16.f32.bf16.bf16", "%84, %85", "%86", "1, 1, 0, 0")
SHARED_MMA(mma, 88, "m64n176k16.f32.bf16.bf16", "%88, %89", "%90", "1, 1, 0, 0")
SHARED_MMA(mma, 104, "m64n208k16.f32.bf16.bf16", "%104, %105", "%106", "1, 1, 0, 0")
SHARED_MMA(mma, 108, "m64n216k16.f32.bf16.bf16", "%108, %109", "%110", "1, 1, 0, 0")
SHARED_MMA(mma, 120, "m64n240k16.f32.bf16.bf16", "%120, %121", "%122", "1, 1, 0, 0")
SHARED_MMA(mma, 128, "m64n256k16.f32.bf16.bf16", "%128, %129", "%130", "1, 1, 0, 0")
SHARED_MMA(mma_fp8, 120, "m64n240k32.f32.e4m3.e4m3", "%120, %121", "%122", "1, 1")
SHARED_MMA(mma_fp8, 128, "m64n256k32.f32.e4m3.e4m3", "%128, %129", "%130", "1, 1")

// The same with more than the 256 columns that one instruction takes.
template <int COUNT>
INLINE void mma(float (&d)[COUNT], u64 a, u64 b, bool accumulate) requires (COUNT > 128) {
    mma(reinterpret_cast<float (&)[68]>(d[0]), a, b, accumulate);
    mma(reinterpret_cast<float (&)[COUNT - 68]>(d[68]), a, b + (sizeof(Panel<136>) >> 4), accumulate);
}

// d += a b. `a` is in registers: eight consecutive values of another accumulator, packed as bf16.
INLINE void mma(float (&d)[64], const u32* a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SLOTS64 "}, {%64, %65, %66, %67}, %68, 1, 1, 1, 1;"
                 : D64("+f", 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// d += a bᵀ. `a` is in registers, as `load_fragments` leaves it.
INLINE void mma(float (&d)[16], uint4 a, u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" SLOTS16 "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : D16("+f", 0) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

// MMAs of integers. `mma_int8` is d += a bᵀ with signed bytes, and `mma_unsigned` is d = a bᵀ with unsigned ones.
#define INTEGER_MMAS(COUNT, SHAPE, OPERANDS)                                                                         \
    INLINE void mma_int8(int (&d)[COUNT], u64 a, u64 b) {                                                            \
        asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".s32.s8.s8 {" SLOTS##COUNT "}, " OPERANDS ", 1;"         \
                     : D##COUNT("+r", 0) : "l"(a), "l"(b));                                                          \
    }                                                                                                                \
    INLINE void mma_unsigned(int (&d)[COUNT], u64 a, u64 b) {                                                        \
        asm volatile("wgmma.mma_async.sync.aligned." SHAPE ".s32.u8.u8 {" SLOTS##COUNT "}, " OPERANDS ", 0;"         \
                     : D##COUNT("=r", 0) : "l"(a), "l"(b));                                                          \
    }

INTEGER_MMAS(16, "m64n32k32", "%16, %17")
INTEGER_MMAS(64, "m64n128k32", "%64, %65")

#define FP8_MMA(R, ADD)                                                                                                \
    asm volatile("wgmma.mma_async.sync.aligned.m64n136k32.f32.e4m3.e4m3 {" SLOTS68 "}, {%68, %69, %70, %71}, %72, " #ADD \
                 ", 1, 1;" : D68(R, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d = a bᵀ in FP8, plus d if `accumulate`. Without `accumulate`, d is only written, so the compiler may use its
// registers until this call. `a` is four registers, each with four consecutive values of a row. The registers alternate
// between the lane's two rows, as in an accumulator.
INLINE void mma_fp8(float (&d)[68], const u32* a, u64 b, bool accumulate) {
    if (accumulate) FP8_MMA("+f", 1);
    else FP8_MMA("=f", 0);
}
