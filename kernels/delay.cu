// A timer on a stream, which stands in for a link between GPUs. One thread; `clock` holds one 64-bit value.
#include "matrix.cuh"

INLINE u64 nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

KERNEL void start_delay(Matrix clock, int duration) { *static_cast<u64*>(clock.data) = nanoseconds() + duration; }

KERNEL void finish_delay(Matrix clock) {
    const u64 deadline = *static_cast<u64*>(clock.data);
    while (nanoseconds() < deadline) __nanosleep(100);
}
