// Attention on Hopper, for heads of 128, over a whole packed batch in one launch.
//
// The design follows Shah et al., "FlashAttention-3", 2024. A warpgroup computes the softmax of one key block's scores
// while the tensor cores multiply the previous block's softmax weights by V. The other warpgroups fill the remaining
// gaps.
#include "lots.cuh"

// The keys in a key block. With more, the registers could not hold two blocks' scores at once.
constexpr int KEYS = 64;
constexpr int STAGES = 4;
// 1 / √SIZE, times log2(e) so that the softmax can use exp2.
constexpr float SCALE = 0.08838834764831845f * LOG2_E;
// The running maximum, `peak`, may lag this far behind the true one, in base 2, so that the output is seldom rescaled.
constexpr float SLACK = 8;

// Mirrors `AttentionOperands` in the cuda crate.
struct Operands {
    TensorMap<QUERIES> q;
    TensorMap<KEYS> k, v;
    TensorMap<1> v_row;
    Work work;
    Lots lots;
};

// The number of keys in a tile's first key block. The short block comes first rather than last, so that a full-size
// copy of it overruns into the same sequence and not into the next.
INLINE int first_keys(const Tile& tile) { return tile.key_end - tile.first_key - (tile.blocks(KEYS) - 1) * KEYS; }

struct Shared {
    Panel<QUERIES> q[GROUPS][2];
    Panel<KEYS> k[STAGES][2], v[STAGES][2];
    Outlet outlets[4 * GROUPS];
    Dealer dealer;
    Ring<1> q_rings[GROUPS];
    Ring<STAGES> k_ring, v_ring;

    INLINE void init() { k_ring.init(4 * GROUPS), v_ring.init(4 * GROUPS); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Fetches one head's values for the key block [key, end) of a `tile`.
INLINE void fetch_values(const Operands& op, Shared& shared, const Tile& tile, int head, int key, int end, u32 item) {
    Panel<KEYS>(&v)[2] = shared.v[item % STAGES];
    Barrier& landed = shared.v_ring.produce(item, sizeof(v));
    if (key + KEYS <= tile.key_end) {
        for (int p = 0; p < 2; ++p) op.v.load(&v[p], key, (2 * head + p) * PANEL_BYTES, landed);
        return;
    }
    // The sequence is shorter than one block, and the next sequence's values could be NaN, which a weight of
    // zero would not hide. So V is copied row by row, and padded with row -1, which reads as zeros.
#pragma unroll 1
    for (int row = 0; row < KEYS; ++row) {
        for (int p = 0; p < 2; ++p) op.v_row.load(v[p].bytes[row], key + row < end ? key + row : -1, (2 * head + p) * PANEL_BYTES, landed);
    }
}

// A duet's two heads take turns in the rings.
INLINE void fetch_keys_and_values(const Operands& op, Shared& shared) {
    u32 item = 0;
    shared.dealer.deal(Pieces<KEYS>{op.work, op.lots}, [&](const Tile& tile) {
        const int heads = 1 + tile.is_duet;
#pragma unroll 1
        for (int key = tile.first_key, end = key + first_keys(tile); key < tile.key_end; key = end, end += KEYS, item += heads) {
#pragma unroll 1
            for (int turn = 0; turn < heads; ++turn) {
                Panel<KEYS>(&k)[2] = shared.k[(item + turn) % STAGES];
                Barrier& landed = shared.k_ring.produce(item + turn, sizeof(k));
                for (int p = 0; p < 2; ++p) op.k.load(&k[p], key, (2 * (tile.head + turn) + p) * PANEL_BYTES, landed);
            }
            // The first queries would otherwise land behind the copies that fill the rings.
            if (item == 0) shared.q_rings[0].acquire(0);
#pragma unroll 1
            for (int turn = 0; turn < heads; ++turn) fetch_values(op, shared, tile, tile.head + turn, key, end, item + turn);
        }
    });
}

struct Softmax : Mixture {
    float scores[KEYS / 2], shrink[2];
    u32 weights[KEYS / 4];

    // Starts scores = Q Kᵀ.
    INLINE void start_scores(const Operand& q, const Operand& k) {
        begin_mmas();
#pragma unroll
        for (int step = 0; step < 8; ++step) {
            const int panel = step / 4, byte = step % 4 * MMA_BYTES;
            mma(scores, q.at(panel * sizeof(Panel<QUERIES>) + byte), k.at(panel * sizeof(Panel<KEYS>) + byte), step > 0);
        }
        commit_mmas();
    }

    // Starts mixed += weights V.
    INLINE void start_mixing(const Operand& v) {
        begin_mmas();
#pragma unroll
        for (int step = 0; step < KEYS / 16; ++step) mma(mixed, weights + 4 * step, v.at(step * 16 * PANEL_BYTES));
        commit_mmas();
    }

    // Turns the scores into softmax weights, in place. Returns whether a row's `peak` rose, in which case the caller
    // must multiply `mixed` by `shrink`.
    INLINE bool exponentiate() {
        float top[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 1; i < KEYS / 2; ++i) top[half(i)] = fmaxf(top[half(i)], scores[i]);
        const auto excess = [&](int row) { return fmaf(top[row], SCALE, -peak[row]); };
        const bool rose = __any_sync(ALL_LANES, fmaxf(excess(0), excess(1)) > SLACK);
        if (rose) {
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                top[row] = reduce_lanes(top[row], Max{}, 4);
                const float raised = excess(row) > SLACK ? top[row] * SCALE : peak[row];
                total[row] *= shrink[row] = exp2_fast(peak[row] - raised);
                peak[row] = raised;
            }
        }
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) total[half(i)] += scores[i] = exp2_fast(fmaf(scores[i], SCALE, -peak[half(i)]));
        return rose;
    }

    INLINE void pack_weights() {
#pragma unroll
        for (int i = 0; i < KEYS / 4; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
    }

    // Attends to all the key blocks of a tile that has so many HEADS. `item` is the first one's number in the rings.
    template <int HEADS>
    INLINE void attend(Shared& shared, int group, const Tile& tile, u32 item) {
        if (HEADS == 2) item += group;
        const Operand q(shared.q[group]);
        const auto release = [&](Ring<STAGES>& ring, u32 item) {
            ring.release(item);
            if (HEADS == 2) ring.skip(group == 0 ? item + 1 : item - 1);
        };
        const auto score = [&](u32 item) { shared.k_ring.acquire(item), start_scores(q, shared.k[item % STAGES]); };
        const auto mix = [&](u32 item) { shared.v_ring.acquire(item), start_mixing({shared.v[item % STAGES], sizeof(Panel<KEYS>)}); };

        score(item);
        finish_mmas(scores);
        release(shared.k_ring, item);
#pragma unroll
        for (int i = 0; i < KEYS / 2; ++i) scores[i] = column_of(i) < first_keys(tile) ? scores[i] : negative_infinity();
        exponentiate();
        pack_weights();
        for (int left = tile.blocks(KEYS) - 1; left > 0; --left, item += HEADS) {
            score(item + HEADS);
            mix(item);
            finish_mmas<1>(scores);
            release(shared.k_ring, item + HEADS);
            const bool rose = exponentiate();
            finish_mmas(mixed);
            release(shared.v_ring, item);
            if (rose) {
#pragma unroll
                for (int i = 0; i < SIZE / 2; ++i) mixed[i] *= shrink[half(i)];
            }
            pack_weights();
        }
        shared.q_rings[group].release(0);
        mix(item);
        finish_mmas(mixed);
        release(shared.v_ring, item);
#pragma unroll
        for (float& sum : total) sum = reduce_lanes(sum, Sum{}, 4);
    }
};

INLINE void compute(const Operands& op, Shared& shared, int warp) {
    const int group = warp / 4;
    u32 item = 0, query_item = 0;
    shared.dealer.follow(group, [&](const Tile& tile) {
        Softmax softmax;
        const int items = tile.blocks(KEYS) * (1 + tile.is_duet);
        if (tile.has_work(group)) {
            shared.q_rings[group].acquire(query_item++);
            tile.is_duet ? softmax.attend<2>(shared, group, tile, item) : softmax.attend<1>(shared, group, tile, item);
        } else {
#pragma unroll 1
            for (int own = 0; own < items; ++own) shared.k_ring.skip(item + own), shared.v_ring.skip(item + own);
        }
        item += items;
        if (op.lots.join(softmax, tile, warp)) softmax.write(op.work, shared.outlets[warp], tile, warp);
    });
}

KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_attention(BY_VALUE Operands op) {
    attend_to_tiles<Shared, fetch_keys_and_values, compute>(op);
}
