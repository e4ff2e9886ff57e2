// Quantises heads of size 128 to 8 bits, for `quantized_attention.cu`. It can also fuse the norm and RoPE of
// `qk_norm_rope.cu`, if the RoPE rotates adjacent pairs.
//
// Queries and keys become INT8, with a scale for each query and for each block of keys. Both are first multiplied by a
// Hadamard matrix, which keeps their dot products and spreads an outlier over the whole head. Values become FP8, with a
// scale for each block.
//
// A trained model's keys share a large offset, which would take most of INT8's range. So `centre_keys` first finds each
// sequence's *centre*, the mean of up to SAMPLES of its keys, and that is subtracted from them all. It moves all of a query's
// scores by the same amount, its *shift*, which changes the log-sum-exp and not the softmax.
#include "fp8.cuh"
#include "key_block.cuh"

constexpr int THREADS = KEYS * SIZE / 32;
// The mean of so many keys misses that of all by an eighth of their deviation, which widens their spread by under 1%.
constexpr int SAMPLES = 64;
// The golden ratio's fraction, times 2³².
constexpr u32 GOLDEN = 0x9e3779b9;

// Q, K or V in bf16. `sums` may be an FP8 GEMM's output, with its scales, `factors`, still to be applied.
struct Input {
    Matrix sums;
    Factors factors;

    // Unpacks the four pieces in `own` to f32, and applies any scales. `row_scale(p)` and `col(p)` give piece p's row
    // scale and first column.
    template <typename RowScale, typename Col>
    INLINE void finish(Eight (&pieces)[4], const uint4 (&own)[4], RowScale row_scale, Col col) const {
        if (factors.rows) {
#pragma unroll
            for (int p = 0; p < 4; ++p) pieces[p] = factors.of_columns(col(p)).apply(own[p], row_scale(p));
        } else {
#pragma unroll
            for (int p = 0; p < 4; ++p) pieces[p] = unpack(own[p]);
        }
    }
};

// Mirrors `QuantizeOperands` in the cuda crate.
struct Operands {
    Input q, k, v;
    // Each is optional.
    Matrix norm_weights, rotations;
    Packing queries, keys;
    // The INT8 queries as [rows, heads * SIZE], and each query's absmax as [heads, rows].
    u8* query_codes;
    float* query_reach;
    // Optional. Receives each query's shift as [heads, rows], in the units of the transformed queries and keys.
    float* query_shift;
    // [heads, sequences, SIZE], transformed like the keys.
    float* centres;
    KeyBlocks blocks;
    float eps;

    INLINE float* centre(int sequence) const { return centres + (blockIdx.x * keys.count + sequence) * SIZE; }
};

// The rows [first, end) that a slot holds, and their sequence.
struct Slot {
    int sequence, first, end;
};

INLINE Slot slot_of(const Packing& packing, int slot) {
    int sequence = 0;
    while (sequence + 1 < packing.count && KeyBlocks::first_slot(packing, sequence + 1) <= slot) ++sequence;
    const int first = packing.starts[sequence] + (slot - KeyBlocks::first_slot(packing, sequence)) * KEYS;
    return {sequence, first, min(first + KEYS, packing.starts[sequence + 1])};
}

// One head of one token's query or key, spread over four consecutive lanes.
struct Head {
    Eight pieces[4];

    static INLINE int lane() { return threadIdx.x % 4; }
    static INLINE int feature(int piece) { return 32 * piece + 8 * lane(); }

    INLINE float& operator[](int i) { return pieces[i / 8][i % 8]; }

    INLINE Head(const Operands& op, bool is_key, int row) {
        const Input& input = is_key ? op.k : op.q;
        const int first = blockIdx.x * SIZE;
        const float row_scale = input.factors.of_row(row);
        uint4 sums[4];
#pragma unroll
        for (int p = 0; p < 4; ++p) sums[p] = load_once(&input.sums.packed(row, first + feature(p)));
        input.finish(pieces, sums, [&](int) { return row_scale; }, [&](int p) { return first + feature(p); });
        if (op.norm_weights.data) normalize(op.norm_weights.bf16(is_key), op.eps);
        if (op.rotations.data) rotate(op.rotations.f32(row));
        spread();
    }

    INLINE void normalize(const u16* weights, float eps) {
        float squares[2] = {};
        for (const Eight& x : pieces) EACH(i) squares[i % 2] += x[i] * x[i];
        const float factor = rsqrtf(fmaf(reduce_lanes(squares[0] + squares[1], Sum{}, 4), 1.0f / SIZE, eps));
#pragma unroll
        for (int p = 0; p < 4; ++p) {
            const Eight weight = unpack(*reinterpret_cast<const uint4*>(weights + feature(p)));
            EACH(i) pieces[p][i] *= factor * weight[i];
        }
    }

    INLINE void rotate(const float* angles) {
#pragma unroll
        for (int p = 0; p < 4; ++p) pieces[p] = rotate_pairs(pieces[p], load_f32(angles + feature(p)));
    }

    // The Walsh-Hadamard transform: one butterfly for each bit of the feature index, lowest first. It multiplies L2
    // norms by √SIZE. Some features end up moved or negated, alike for queries and keys, which changes no dot product.
    INLINE void spread() {
        const auto within = [&](int bit) {
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                if (i & bit) continue;
                const float a = (*this)[i], b = (*this)[i | bit];
                (*this)[i] = a + b, (*this)[i | bit] = a - b;
            }
        };
        // `within(4)`, after which one of two lanes gets both lanes' sums and the other their differences. The next
        // `within(4)` is then the butterfly between those lanes, for which only half the values were shuffled.
        const auto trade = [&](int lanes) {
            const float sign = lane() & lanes ? -1 : 1;
#pragma unroll
            for (int i = 0; i < 32; ++i) {
                if (i & 4) continue;
                const float a = (*this)[i], b = (*this)[i | 4];
                (*this)[i] = fmaf(b, sign, a), (*this)[i | 4] = __shfl_xor_sync(ALL_LANES, fmaf(b, -sign, a), lanes);
            }
        };
        within(1), within(2), trade(1), trade(2), within(4), within(8), within(16);
    }

    INLINE void subtract(const float* centre) {
#pragma unroll
        for (int p = 0; p < 4; ++p) {
            const Eight mean = load_f32(centre + feature(p));
            EACH(i) pieces[p][i] -= mean[i];
        }
    }

    INLINE float dot(const float* centre) const {
        float sum = 0;
#pragma unroll
        for (int p = 0; p < 4; ++p) {
            const Eight mean = load_f32(centre + feature(p));
            EACH(i) sum = fmaf(pieces[p][i], mean[i], sum);
        }
        return reduce_lanes(sum, Sum{}, 4);
    }

    // The absmax of this lane's values.
    INLINE float largest() const {
        float so_far = LEAST_REACH;
        for (const Eight& x : pieces) so_far = magnitude(x, so_far);
        // fmaxf drops NaN. But the transform spreads a NaN to every value, so adding 0 times one value carries it into
        // the scale, and from there to the output.
        return fmaf(0, pieces[0][0], so_far);
    }

    // Quantises half of this lane's values to INT8, given their absmax. The bytes are stored in another order than the
    // features', but queries and keys share that order, so their dot products are unchanged.
    INLINE uint4 encode(int half, float reach) {
        // Adding this leaves the nearest integer in a float's lowest bits.
        constexpr float ROUNDER = 0x1.8p23f;
        const float stretch = 127 / reach;
        const auto code = [&](int i) { return __float_as_uint(fmaf((*this)[16 * half + i], stretch, ROUNDER)); };
        const auto four = [&](int i) { return gather_bytes(code(i), code(i + 1), code(i + 2), code(i + 3)); };
        return {four(0), four(4), four(8), four(12)};
    }
};

// The grid is (heads, sequences), and four threads take each sample. A sequence with at most SAMPLES keys gives them all.
// In a longer one the samples step by the golden ratio, since an even stride could keep to one column of the image.
KERNEL void __launch_bounds__(4 * SAMPLES) centre_keys(BY_VALUE Operands op) {
    __shared__ float keys[SAMPLES][SIZE + 1];
    const int first = op.keys.starts[blockIdx.y], length = op.keys.starts[blockIdx.y + 1] - first, sample = threadIdx.x / 4;
    const int count = min(length, SAMPLES);
    follow_previous_kernel();

    if (count == 0) {
        if (threadIdx.x < SIZE) op.centre(blockIdx.y)[threadIdx.x] = 0;
        return;
    }
    Head key(op, true, first + (length > SAMPLES ? int(__umulhi(sample * GOLDEN, length)) : min(sample, length - 1)));
    UNROLLED(i, 32) keys[sample][Head::feature(i / 8) + i % 8] = sample < count ? key[i] : 0;
    __syncthreads();
    if (threadIdx.x >= SIZE) return;
    float total = 0;
    for (const auto& own : keys) total += own[threadIdx.x];
    op.centre(blockIdx.y)[threadIdx.x] = __fdiv_rn(total, count);
}

INLINE void write_queries(const Operands& op, Slot rows) {
    const int own = rows.first + threadIdx.x / 4, row = min(own, rows.end - 1);
    Head query(op, false, row);
    if (op.query_shift) {
        const float shift = query.dot(op.centre(rows.sequence));
        if (own == row) op.query_shift[blockIdx.x * op.q.sums.rows + row] = shift;
    }
    const float reach = reduce_lanes(query.largest(), Max{}, 4);
    if (own != row) return;
    op.query_reach[blockIdx.x * op.q.sums.rows + row] = reach;
    uint4* codes = reinterpret_cast<uint4*>(op.query_codes + i64(row) * op.q.sums.cols + blockIdx.x * SIZE);
#pragma unroll
    for (int half = 0; half < 2; ++half) codes[4 * half + Head::lane()] = query.encode(half, reach);
}

INLINE void write_keys(const Operands& op, Slot rows, KeyBlock& out, BlockReducer& block) {
    Head key(op, true, min(int(rows.first + threadIdx.x / 4), rows.end - 1));
    key.subtract(op.centre(rows.sequence));
    const float reach = block.largest(key.largest());
    if (threadIdx.x == 0) out.scales.x = reach;
#pragma unroll
    for (int half = 0; half < 2; ++half) out.keys.piece(threadIdx.x / 4, 4 * half + Head::lane()) = key.encode(half, reach);
}

// A thread holds eight features of four tokens, and a warp 32 features of 32 tokens.
INLINE void write_values(const Operands& op, Slot rows, KeyBlock& out, BlockReducer& block) {
    const int place = threadIdx.x % 128 / 4 * 4, feature = threadIdx.x / 128 * 32 + threadIdx.x % 4 * 8;
    const int col = blockIdx.x * SIZE + feature;
    Eight tokens[4];
    float largest = LEAST_REACH;
    u32 ones = 0;
    uint4 sums[4];
    float row_scales[4];
#pragma unroll
    for (int t = 0; t < 4; ++t) {
        const int own = rows.first + KeyBlock::token_at(place + t), row = min(own, rows.end - 1);
        sums[t] = load_once(&op.v.sums.packed(row, col)), row_scales[t] = op.v.factors.of_row(row);
        if (own == row) ones |= FP8_ONE << 8 * t;
    }
    op.v.finish(tokens, sums, [&](int t) { return row_scales[t]; }, [&](int) { return col; });
    for (const Eight& token : tokens) largest = magnitude(token, largest);
    largest = block.largest(largest);
    if (threadIdx.x == 0) out.scales.y = largest * (1 / FP8_MAX);

    const float stretch = FP8_MAX / largest;
    const u32 counted = ones / FP8_ONE * 0xff;
    const auto word = [&](int row) -> u32& { return (&out.values.piece(row, place / 16).x)[place / 4 % 4]; };
    EACH(i) word(feature + i) = encode(tokens[0][i], tokens[1][i], tokens[2][i], tokens[3][i], stretch) & counted;
    if (feature < 64) word(SIZE + feature / 8) = ones;
}

// The grid is (heads, slots of KEYS tokens). A thread holds 32 values each of Q, K and V.
KERNEL void __launch_bounds__(THREADS, 2) quantize_heads(BY_VALUE Operands op) {
    __shared__ BlockReducer::Scratch scratch;
    BlockReducer block{scratch};
    const Slot queries = slot_of(op.queries, blockIdx.y), keys = slot_of(op.keys, blockIdx.y);
    follow_previous_kernel();

    if (queries.first < queries.end) write_queries(op, queries);
    if (keys.first >= keys.end) return;
    KeyBlock& out = *op.blocks.at(blockIdx.x, blockIdx.y);
    write_keys(op, keys, out, block);
    write_values(op, keys, out, block);
}
