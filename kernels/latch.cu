// How the main stream waits for the others without an event. `streams/latches.rs` in the cuda crate says why.
#include "matrix.cuh"

// `streams/latches.rs` mirrors this.
constexpr int STREAMS = 4;

// A number for each stream.
struct Counts {
    u64 of[STREAMS];
};

// Sets its stream's `counter` to `count`, once all earlier work in that stream has ended.
KERNEL void send_signal(u64* counter, u64 count) {
    await_previous_kernel();
    asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(counter), "l"(count) : "memory");
}

// Holds its stream until each of the `counters` has reached what is `awaited` of it. There is a thread for each.
// The next kernel is not admitted before then, since it could take the multiprocessors that the awaited work needs.
KERNEL void latch(const Counts* counters, BY_VALUE Counts awaited) {
    u64 count;
    do asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(count) : "l"(&counters->of[threadIdx.x]) : "memory");
    while (count < awaited.of[threadIdx.x]);
    __syncthreads();
    admit_next_kernel();
    await_previous_kernel();
}
