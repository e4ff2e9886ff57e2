// Fused attention on any GPU from Ampere on, with an online softmax (Dao, "FlashAttention-2", 2023).
//
// One launch handles a whole packed batch, with or without a causal mask and grouped-query attention, and unlike cuDNN
// it needs no execution plan for each shape. If `log_sum_exp` is given, it receives the natural log-sum-exp of each
// query's scores, as f32 [heads, rows]. The BIASED instances are T5's, which adds a bias to scores that it does not scale.
//
// The grid is (query tiles of the longest sequence, heads, sequences). The next key block is copied to shared memory
// while the warps work on this one.
#include "mma.cuh"

constexpr int WARPS = 4;
// A warp takes this many strips of 16 queries, which share every fragment of K and V that it loads.
constexpr int STRIPS = 2;
// The keys in a key block.
constexpr int KEYS = 32;
// A query's first HELD pieces of 16 values stay in registers. The rest are parked in shared memory, which leaves registers
// enough for two thread blocks on a multiprocessor.
constexpr int HELD = 4;
constexpr int THREADS = 32 * WARPS, QUERIES = 16 * STRIPS * WARPS;
// The running maximum, `peak`, may lag this far behind the true one, in base 2, so that the output is seldom rescaled.
constexpr float SLACK = 8;

// Starts copying one head of a key block from row `first` on. Rows from `end` on belong to another sequence and could
// hold NaN, which a weight of zero would not hide, so the last row is repeated in their place.
template <int SIZE>
INLINE void fetch(u32 to, const Matrix& from, int first, int end, int head) {
    using Layout = Swizzled<SIZE>;
    constexpr int ROWS = THREADS / Layout::WORDS;
    const int row = threadIdx.x / Layout::WORDS, word = threadIdx.x % Layout::WORDS;
    const u8* column = reinterpret_cast<const u8*>(from.bf16(0, head * SIZE + word * 8));
    UNROLLED(turn, KEYS / ROWS) {
        const u32 source = min(first + turn * ROWS + row, end - 1);
        start_copy(to + Layout::offset(row, word) + turn * ROWS * Layout::ROW_BYTES, column + u64(source) * u32(2 * from.stride));
    }
}

// A warp's queries and their online softmax. A lane has a share in two rows of each strip: its row r is row
// lane / 4 + 8 r of the warp's.
template <int SIZE, bool BIASED>
struct Softmax {
    using Layout = Swizzled<SIZE>;
    static constexpr int ROWS = 2 * STRIPS;
    // 1 / √SIZE unless BIASED, times log2(e) so that the softmax can use exp2.
    static constexpr float SCALE = LOG2_E * (BIASED ? 1.0f : SIZE == 32 ? 0.17677669529663687f : SIZE == 64 ? 0.125f : 0.08838834764831845f);

    uint4 queries[STRIPS][SIZE / 16];
    float scores[STRIPS][KEYS / 8][4];
    // The unnormalised output, the running maximum of the scaled scores, and this lane's part of the denominator.
    float mixed[STRIPS][SIZE / 8][4] = {}, peak[ROWS], total[ROWS] = {};
    const u32 lane = threadIdx.x % 32;

    // Value i of this lane's row `row` in `scores` or `mixed`.
    template <int TILES>
    static INLINE float& at(float (&values)[STRIPS][TILES][4], int row, int i) { return values[row / 2][i / 2][row % 2 * 2 + i % 2]; }

    // Where this lane parks piece `d` of a strip's queries, past the stages of K and V.
    INLINE uint4& parked(int strip, int d) {
        extern __shared__ __align__(1024) u8 bytes[];
        return reinterpret_cast<uint4*>(bytes + 4 * KEYS * Layout::ROW_BYTES)[((d - HELD) * STRIPS + strip) * THREADS + threadIdx.x];
    }

    // `first` is this lane's first row of `q`. Rows from `end` on repeat the last.
    INLINE Softmax(const Matrix& q, int first, int end, int head) {
        UNROLLED(strip, STRIPS) {
            const auto row = [&](int half) { return reinterpret_cast<const u32*>(q.bf16(min(first + 16 * strip + 8 * half, end - 1), head * SIZE)) + lane % 4; };
            const u32 *upper = row(0), *lower = row(1);
            UNROLLED(d, SIZE / 16) (d < HELD ? queries[strip][d] : parked(strip, d)) = {upper[8 * d], lower[8 * d], upper[8 * d + 4], lower[8 * d + 4]};
        }
        UNROLLED(row, ROWS) peak[row] = negative_infinity();
    }

    // scores = Q Kᵀ.
    INLINE void score(u32 keys) {
        const u32 own = Layout::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
        UNROLLED(row, ROWS) UNROLLED(i, KEYS / 4) at(scores, row, i) = 0;
        UNROLLED(d, SIZE / 16) {
            uint4 q[STRIPS];
            UNROLLED(strip, STRIPS) q[strip] = d < HELD ? queries[strip][d] : parked(strip, d);
            UNROLLED(n, KEYS / 16) {
                const uint4 k = load_fragments(keys + Layout::further(own, 2 * d) + 16 * n * Layout::ROW_BYTES);
                UNROLLED(strip, STRIPS) multiply_add(scores[strip][2 * n], q[strip], k.x, k.y);
                UNROLLED(strip, STRIPS) multiply_add(scores[strip][2 * n + 1], q[strip], k.z, k.w);
            }
        }
    }

    // `bias` is one head's row, for keys from `reach` before their query to `reach` after it. Those beyond take its ends.
    // The block's first key lies `ahead` of this lane's first row.
    INLINE void add_bias(const float* bias, int reach, int ahead) {
        const int first = reach + ahead + int(lane % 4 * 2);
        UNROLLED(row, ROWS) UNROLLED(i, KEYS / 4) at(scores, row, i) += bias[min(max(first + i / 2 * 8 + i % 2 - 8 * row, 0), 2 * reach)];
    }

    // Hides all but the first `visible(row)` keys of the block from each row.
    template <typename Visible>
    INLINE void mask(Visible visible) {
        UNROLLED(row, ROWS) {
            const int limit = visible(row) - int(lane % 4 * 2);
            UNROLLED(i, KEYS / 4) if (i / 2 * 8 + i % 2 >= limit) at(scores, row, i) = negative_infinity();
        }
    }

    // Raises `peak` if a score of the warp exceeds it by more than SLACK, and rescales what has been summed.
    INLINE void follow_peak() {
        float top[ROWS];
        bool rose = false;
        UNROLLED(row, ROWS) {
            top[row] = at(scores, row, 0);
            UNROLLED(i, KEYS / 4 - 1) top[row] = fmaxf(top[row], at(scores, row, i + 1));
            rose |= fmaf(top[row], SCALE, -peak[row]) > SLACK;
        }
        if (!__any_sync(ALL_LANES, rose)) return;
        UNROLLED(row, ROWS) {
            // A row's peak depends on its own scores alone, so its result does not depend on which rows share its warp.
            const float highest = reduce_lanes(top[row], Max{}, 4);
            const float raised = fmaf(highest, SCALE, -peak[row]) > SLACK ? highest * SCALE : peak[row];
            const float shrink = exp2_fast(peak[row] - raised);
            peak[row] = raised;
            total[row] *= shrink;
            UNROLLED(i, SIZE / 4) at(mixed, row, i) *= shrink;
        }
    }

    // mixed += exp2(scores - peak) V.
    INLINE void mix(u32 values) {
        const u32 own = Layout::offset(lane % 16, lane / 16);
        const auto weigh = [&](int row, int tile) {
            const auto weight = [&](int i) { return exp2_fast(fmaf(at(scores, row, 2 * tile + i), SCALE, -peak[row])); };
            const float low = weight(0), high = weight(1);
            total[row] += low + high;
            return pack(low, high);
        };
        UNROLLED(n, KEYS / 16) {
            uint4 weights[STRIPS];
            UNROLLED(strip, STRIPS) {
                weights[strip] = {weigh(2 * strip, 2 * n), weigh(2 * strip + 1, 2 * n), weigh(2 * strip, 2 * n + 1), weigh(2 * strip + 1, 2 * n + 1)};
            }
            UNROLLED(d, SIZE / 16) {
                const uint4 v = load_transposed_fragments(values + Layout::further(own, 2 * d) + 16 * n * Layout::ROW_BYTES);
                UNROLLED(strip, STRIPS) multiply_add(mixed[strip][2 * d], weights[strip], v.x, v.y);
                UNROLLED(strip, STRIPS) multiply_add(mixed[strip][2 * d + 1], weights[strip], v.z, v.w);
            }
        }
    }

    // A query without keys gets zeros, and a log-sum-exp of minus infinity.
    INLINE void write(const Matrix& out, const Matrix& log_sum_exp, int first, int end, int head) {
        UNROLLED(row, ROWS) {
            const float sum = reduce_lanes(total[row], Sum{}, 4), factor = sum == 0 ? 0 : __fdividef(1, sum);
            if (first + 8 * row >= end) continue;
            if (log_sum_exp.data && lane % 4 == 0) *log_sum_exp.f32(head, first + 8 * row) = (peak[row] + __log2f(sum)) * (1 / LOG2_E);
            u32* pairs = reinterpret_cast<u32*>(out.bf16(first + 8 * row, head * SIZE)) + lane % 4;
            UNROLLED(d, SIZE / 8) pairs[4 * d] = pack(at(mixed, row, 2 * d) * factor, at(mixed, row, 2 * d + 1) * factor);
        }
    }
};

INLINE void swap(u32& a, u32& b) {
    const u32 first = a;
    a = b, b = first;
}

template <int SIZE, bool BIASED = false>
INLINE void attend(Matrix out, Matrix log_sum_exp, Matrix q, Matrix k, Matrix v, const Packing& query_rows,
                   const Packing& key_rows, bool causal, Matrix bias = {}) {
    follow_previous_kernel();
    constexpr u32 BLOCK_BYTES = KEYS * Swizzled<SIZE>::ROW_BYTES;
    const int start = query_rows.starts[blockIdx.z], end = query_rows.starts[blockIdx.z + 1];
    const int key_start = key_rows.starts[blockIdx.z], key_end = key_rows.starts[blockIdx.z + 1];
    const int first_query = start + blockIdx.x * QUERIES;
    if (first_query >= end) return;
    const int head = blockIdx.y, kv_head = head / (q.cols / k.cols);
    const int warp_row = first_query + threadIdx.x / 32 * 16 * STRIPS, own_row = warp_row + threadIdx.x % 32 / 4;
    const auto first_unseen = [&](int row) { return causal ? min(key_end, key_start + row - start + 1) : key_end; };
    const int seen_by_all = first_unseen(first_query), seen_by_any = first_unseen(first_query + QUERIES - 1);

    // Shared memory has two stages, each with a block of K and then one of V.
    const auto fetch_block = [&](u32 stage, int key) {
        if (key >= seen_by_any) return;
        fetch<SIZE>(stage, k, key, key_end, kv_head);
        fetch<SIZE>(stage + BLOCK_BYTES, v, key, key_end, kv_head);
    };
    u32 stage = shared_base(), spare = stage + 2 * BLOCK_BYTES;
    fetch_block(stage, key_start);
    Softmax<SIZE, BIASED> softmax(q, own_row, end, head);
    const bool idle = __all_sync(ALL_LANES, warp_row >= end);
#pragma unroll 1
    for (int key = key_start; key < seen_by_any; key += KEYS, swap(stage, spare)) {
        await_copies();
        fetch_block(spare, key + KEYS);
        if (idle) continue;
        softmax.score(stage);
        if constexpr (BIASED) softmax.add_bias(bias.f32(head), bias.cols / 2, (key - key_start) - (own_row - start));
        if (key + KEYS > seen_by_all) softmax.mask([&](int row) { return first_unseen(own_row + 8 * row) - key; });
        softmax.follow_peak();
        softmax.mix(stage + BLOCK_BYTES);
    }
    softmax.write(out, log_sum_exp, own_row, end, head);
}

#define ATTENTION(SIZE)                                                                              \
    KERNEL void __launch_bounds__(THREADS, 2) portable_attention_##SIZE(                             \
        Matrix out, Matrix log_sum_exp, Matrix q, Matrix k, Matrix v, BY_VALUE Packing query_rows,   \
        BY_VALUE Packing key_rows, int causal) {                                                     \
        attend<SIZE>(out, log_sum_exp, q, k, v, query_rows, key_rows, causal);                       \
    }

ATTENTION(32)
ATTENTION(64)
ATTENTION(128)

// `bias` is f32 [heads, 2 * reach + 1], and need not be aligned.
#define BIASED_ATTENTION(SIZE)                                                                       \
    KERNEL void __launch_bounds__(THREADS, 2) portable_biased_attention_##SIZE(                      \
        Matrix out, Matrix bias, Matrix q, Matrix k, Matrix v, BY_VALUE Packing query_rows,          \
        BY_VALUE Packing key_rows, int causal) {                                                     \
        attend<SIZE, true>(out, {}, q, k, v, query_rows, key_rows, causal, bias);                    \
    }

BIASED_ATTENTION(32)
BIASED_ATTENTION(64)
