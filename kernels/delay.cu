// What `--emulate-links` runs in place of NCCL's kernel. Like that, it writes what the exchange receives. Each block asks for
// nearly all of a multiprocessor's shared memory, and so keeps GEMMs and attention off it. A block counts from its own
// start: one that had to wait for a multiprocessor ends late, as a transfer would.
#include "matrix.cuh"

// The loads that a thread has in flight together.
constexpr int BATCH = 4;
// `links/emulated.rs` in the cuda crate mirrors this.
constexpr int FILLS = 64;

// Fills `to` with copies of `from`, or with zeros if that is empty. Mirrors `Fill` in the cuda crate.
struct Fill {
    u64 to, to_bytes, from, from_bytes;

    template <typename Word>
    INLINE void run(u32 thread, u32 threads) const {
        const u32 count = to_bytes / sizeof(Word), period = from_bytes / sizeof(Word);
        for (u32 first = thread; first < count; first += BATCH * threads) {
            Word words[BATCH] = {};
            if (period) UNROLLED(i, BATCH) words[i] = reinterpret_cast<const Word*>(from)[(first + i * threads) % period];
            UNROLLED(i, BATCH) if (first + i * threads < count) reinterpret_cast<Word*>(to)[first + i * threads] = words[i];
        }
    }
};

// Mirrors `Exchange` in the cuda crate.
struct Exchange {
    Fill fills[FILLS];
    int count;
    float seconds;
};

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

KERNEL void __launch_bounds__(640) hold_multiprocessors(BY_VALUE Exchange exchange) {
    const u64 deadline = nanoseconds() + static_cast<u64>(exchange.seconds * 1e9f);
    for (int index = 0; index < exchange.count; ++index) {
        const Fill& fill = exchange.fills[index];
        // Each fill starts in another block, so that small ones run side by side.
        const u32 thread = (blockIdx.x + index) % gridDim.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
        const bool is_aligned = (fill.to | fill.to_bytes | fill.from | fill.from_bytes) % sizeof(uint4) == 0;
        is_aligned ? fill.run<uint4>(thread, threads) : fill.run<u8>(thread, threads);
    }
    if (threadIdx.x == 0) while (nanoseconds() < deadline) __nanosleep(100);
    // The other threads keep their places until then.
    __syncthreads();
}
