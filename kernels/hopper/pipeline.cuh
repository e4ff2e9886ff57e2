// Moving tiles on Hopper: the tensor memory accelerator (TMA), and the barriers between it and the warps that compute.
//
// In shared memory a matrix is cut into *panels* that lie side by side. A panel is 128 bytes wide, with TMA's 128-byte
// swizzle.
#pragma once
#include "matrix.cuh"

constexpr int PANEL_BYTES = 128;
// The shared memory that each block is launched with: all that a multiprocessor offers.
constexpr int SHARED_BYTES = 227 << 10;

template <int ROWS>
struct alignas(1024) Panel {
    u8 bytes[ROWS][PANEL_BYTES];

    // The 16 bytes at `index` (0 to 7) in a row, found through the swizzle.
    INLINE uint4& piece(u32 row, u32 index) { return *reinterpret_cast<uint4*>(&bytes[row][(index ^ row) % 8 * 16]); }
};

template <typename Layout>
INLINE Layout& shared_memory() {
    extern __shared__ __align__(1024) u8 bytes[];
    return *reinterpret_cast<Layout*>(bytes);
}

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Broadcasts lane 0's value, so that the compiler knows that it is the same in every lane.
INLINE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// `x`, in a register. The compiler would otherwise work it out again for each use, which takes long for an address in shared memory.
INLINE u32 pinned(u32 x) { return __shfl_sync(ALL_LANES, x, threadIdx.x % 32); }

// True in exactly one lane of the warp, always the same one. The compiler can keep that lane's values in uniform
// registers.
INLINE bool is_lead_lane() {
    u32 lead;
    asm volatile("{ .reg .pred lead; elect.sync _|lead, 0xffffffff; selp.u32 %0, 1, 0, lead; }" : "=r"(lead));
    return lead;
}

// Lets TMA and MMAs see what this thread has written to shared memory.
INLINE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// `sync_cluster` that orders no memory but the initialisation of barriers, and so need not wait for earlier stores.
INLINE void meet_cluster() {
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// Warp specialisation. The block's first warpgroup is the producer: it runs `copy`, which only issues copies. The other
// GROUPS warpgroups are consumers: they run `compute`, and get most of the registers. Both functions receive the warp's
// index among the warps of that role. The barriers must be initialised first, and the previous kernel awaited.
template <int GROUPS, typename Copy, typename Compute>
INLINE void specialize(Copy copy, Compute compute) {
    static_assert(GROUPS == 2 || GROUPS == 3);
    if (const int warp = uniform(threadIdx.x / 32); warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 24 : 32));
        copy(warp);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(GROUPS == 2 ? 240 : 160));
        compute(warp - 4);
    }
}

// An mbarrier in shared memory.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
    }

    // Arrives at the barrier with the same address in block `block` of the cluster.
    INLINE void arrive(int block) {
        asm volatile("{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [twin]; }"
                     ::"r"(shared_address(this)), "r"(block) : "memory");
    }

    INLINE void arrive() { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

    // Arrives, and keeps the barrier's phase from completing until copies have also delivered `bytes`.
    INLINE void expect(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }

    // Whether `wait` would return at once.
    INLINE bool test(u32 parity) {
        u32 done;
        asm volatile("{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [%1], %2; selp.u32 %0, 1, 0, done; }"
                     : "=r"(done) : "r"(shared_address(this)), "r"(parity) : "memory");
        return done;
    }

    INLINE void wait(u32 parity) {
        asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
};

// The full and empty barriers of a circular queue of STAGES buffers, between one producer thread and some consumer
// warps. Each side counts the items that it has handled; item `n` lives in buffer `n % STAGES`. When BLOCKS blocks
// multicast into each other's buffers, a buffer is free only once all the blocks have released it.
template <int STAGES, int BLOCKS = 1>
struct Ring {
    Barrier full[STAGES], empty[STAGES];

    INLINE void init(int consumers) {
        for (int stage = 0; stage < STAGES; ++stage) full[stage].init(1), empty[stage].init(consumers * BLOCKS);
    }

    // Producer: waits until the item's buffer is free, and returns the barrier that will signal that it is full.
    INLINE Barrier& reserve(u32 item) {
        empty[item % STAGES].wait(~(item / STAGES) & 1);
        return full[item % STAGES];
    }

    // Producer: `reserve` for a buffer that asynchronous copies will fill with `bytes`.
    INLINE Barrier& produce(u32 item, int bytes) {
        Barrier& landed = reserve(item);
        landed.expect(bytes);
        return landed;
    }

    // Consumer: waits until the item's buffer is full.
    INLINE void acquire(u32 item) { full[item % STAGES].wait(item / STAGES & 1); }

    // Consumer: `acquire`, if that would not have to wait.
    INLINE bool try_acquire(u32 item) { return full[item % STAGES].test(item / STAGES & 1); }

    // Consumer: frees the item's buffer on behalf of the whole warp.
    INLINE void release(u32 item) {
        const int lane = threadIdx.x % 32;
        if (lane < BLOCKS) BLOCKS == 1 ? empty[item % STAGES].arrive() : empty[item % STAGES].arrive(lane);
    }

    // Consumer: `release` for a buffer that lanes read with ordinary loads. Every lane calls this, so `init` must be
    // given the number of lanes rather than of warps.
    INLINE void release_lane(u32 item) { empty[item % STAGES].arrive(); }

    // Consumer: passes over an item that this warp does not need.
    INLINE void skip(u32 item) { acquire(item), release(item); }
};

// Starts an asynchronous copy of contiguous bytes that already have their shared-memory layout.
INLINE void load_bulk(void* to, const void* from, int bytes, Barrier& landed) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}

// TMA's descriptor of a matrix of bytes, which copies one panel of ROWS rows at a time. The cuda crate's `tensor_map`
// makes it.
template <int ROWS>
struct alignas(128) TensorMap {
    u64 opaque[16];

    // Starts a copy into this block, or a multicast into all BLOCKS of the cluster. Bytes outside the matrix read as
    // zero.
    template <int BLOCKS = 1>
    INLINE void load(void* to, int row, int byte, Barrier& landed) const {
        if (BLOCKS == 1) {
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
                         ::"r"(shared_address(to)), "l"(this), "r"(byte), "r"(row), "r"(shared_address(&landed)) : "memory");
        } else {
            asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
                         " [%0], [%1, {%2, %3}], [%4], %5;"
                         ::"r"(shared_address(to)), "l"(this), "r"(byte), "r"(row), "r"(shared_address(&landed)),
                           "h"(u16((1 << BLOCKS) - 1)) : "memory");
        }
    }

    // Starts to bring a panel into L2.
    INLINE void prefetch(int row, int byte) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(this), "r"(byte), "r"(row));
    }
};

// TMA's descriptor of a matrix of bf16, which writes one panel of 16 rows at a time. The cuda crate's `result_map` makes it.
struct alignas(128) ResultMap {
    u64 opaque[16];

    // Starts a copy out of this block, which with ADD is added to what the matrix holds. Values outside it are left out.
    template <bool ADD>
    INLINE void store(const Panel<16>& from, int row, int col) const {
        if (ADD) {
            asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];"
                         ::"l"(this), "r"(col), "r"(row), "r"(shared_address(&from)) : "memory");
        } else {
            asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                         ::"l"(this), "r"(col), "r"(row), "r"(shared_address(&from)) : "memory");
        }
    }
};

// TMA's descriptor of a channels-last image, which copies one rectangle of pixels at a time.
struct alignas(128) ImageMap {
    u64 opaque[16];

    INLINE void load(void* to, int top, int left, int byte, Barrier& landed) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
                     ::"r"(shared_address(to)), "l"(this), "r"(byte), "r"(left), "r"(top), "r"(shared_address(&landed)) : "memory");
    }
};

// A warp's staging buffer in shared memory, between its accumulators and global memory. `fill` rounds 16 rows of 128
// values to bf16. The warp then reads them back two rows a *turn*, with eight consecutive values in each lane, so that
// its stores are coalesced.
struct Outlet {
    static constexpr int TURNS = 8;

    Panel<16> panels[2];

    INLINE uint4& piece(u32 row, u32 index) { return panels[index / 8].piece(row, index); }

    // The address that this lane gives to `put`.
    INLINE u32 spot() { return shared_address(&piece(threadIdx.x % 16, threadIdx.x % 32 / 16)); }

    // Writes the 16 columns from `first` on. `packed(i)` returns pair i of this lane's four, in an accumulator's order.
    template <typename Packed>
    static INLINE void put(u32 spot, u32 first, Packed packed) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     ::"r"((spot ^ 2 * first % PANEL_BYTES) + 2 * first / PANEL_BYTES * u32(sizeof(Panel<16>))),
                       "r"(packed(0)), "r"(packed(1)), "r"(packed(2)), "r"(packed(3)));
    }

    // Writes all the columns. `pair(i)` returns values i and i + 1 of this lane's 64, in an accumulator's order.
    template <typename Pair>
    INLINE void fill(Pair pair) {
        __syncwarp();
#pragma unroll
        for (int first = 0; first < 128; first += 16) {
            put(spot(), first, [&](int i) {
                const float2 values = pair(first / 2 + 2 * i);
                return pack(values.x, values.y);
            });
        }
        __syncwarp();
    }

    // This lane's eight values in a turn.
    INLINE uint4 own(int turn) { return piece(2 * turn + threadIdx.x % 32 / 16, threadIdx.x % 16); }

    // Calls `visit(turn, row, col)` for each turn, with the position in `out` of this lane's values. Skips rows from
    // `end` on, and columns outside `out`.
    template <typename Visit>
    static INLINE void each(const Matrix& out, int first_row, int end, int first_col, Visit visit) {
        const int row = first_row + threadIdx.x % 32 / 16, col = first_col + threadIdx.x % 16 * 8;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (row + 2 * turn < end && col < out.cols) visit(turn, row + 2 * turn, col);
        }
    }

    // Has TMA empty the buffer while the warp goes on, with the second panel so many columns `further` than the first.
    // Nothing may be written to the buffer before `await_sent`.
    template <bool ADD>
    INLINE void send(const ResultMap& out, int first_row, int first_col, int further) {
        publish_shared();
        __syncwarp();
        if (is_lead_lane()) {
            for (int panel = 0; panel < 2; ++panel) out.store<ADD>(panels[panel], first_row, first_col + panel * further);
            asm volatile("cp.async.bulk.commit_group;" ::: "memory");
        }
        __syncwarp();
    }

    // Waits until TMA has read all that the warp has sent. A block must not exit before that.
    static INLINE void await_sent() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }
};
