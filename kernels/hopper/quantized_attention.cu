// Attention in 8 bits on Hopper, from the operands that `quantize_heads.cu` makes: Q Kᵀ in INT8 and P V in FP8, as in
// Zhang et al., "SageAttention2", 2024. `quantized_attention.rs` in the CPU crate has the same arithmetic in plain
// loops.
//
// In 8 bits the tensor cores are twice as fast, so the softmax's exponentials would take as long as the two products.
// So no exponential of a score is computed. The bits of an FP8 number are nearly its logarithm, so one multiply-add
// turns a score into the FP8 bits (the *code*) of its softmax weight. That errs by 3.1%, where rounding the exact
// exponential errs by 2.7%. The softmax's denominator is the sum of those same approximate weights.
//
// The integer units would be the next bottleneck, so that multiply-add is done in f32, on subnormal numbers. A
// subnormal's bits, read as an integer, are proportional to its value, so nothing is converted in either direction.
// Packing the codes saturates them, which turns weights too small for FP8 into zero.
//
// Each key block's weights are relative to that block's own maximum score. Its P V starts from a zero accumulator, and
// is then added to the output in f32. So neither FP8's narrow range nor the tensor cores' low-precision accumulation
// loses more as the sequence grows.
#include "key_block.cuh"

constexpr int STAGES = 4;
// INT8 score * query's absmax * keys' absmax * SCALE is the softmax's exponent in base 2. SCALE holds attention's 1 /
// √SIZE, log2(e), the Hadamard transform's 1 / SIZE, and INT8's 1 / 127².
constexpr float SCALE = 0.08838834764831845f * LOG2_E / SIZE / (127 * 127);
// Added to every score, to keep it positive. An MMA of two `BiasOperand`s writes it, with less power than setting each register.
constexpr int BIAS = 255 * 255 * MMA_BYTES;
// Doubling a weight adds OCTAVE to its code.
constexpr float OCTAVE = 8;
// The code of a block's maximum score, whose weight is 2^TOP_EXPONENT = 256.
constexpr u32 TOP = 120;
// Before its truncation that code has this fraction, which keeps the other weights unbiased when theirs are truncated.
constexpr float TOP_FRACTION = 0.042f;
// The most that one unit of an INT8 score may add to a code. The cap applies only when the real scores are thousands apart,
// and keeps rounding errors from pushing a code out of range.
constexpr float STEEPEST = 0.5f;
constexpr float TOP_EXPONENT = 8;
// The running maximum, `peak`, may lag this far behind the true one, in base 2, so that the output is seldom rescaled.
constexpr float SLACK = 16;
// A sequence's last block often holds little more than a short prompt. With at most so many keys, its padding is skipped.
constexpr int FEW_KEYS = MMA_BYTES;

// Mirrors `QuantizedOperands` in the cuda crate.
struct Operands {
    TensorMap<QUERIES> q;
    const float* query_reach;
    // Given whenever the log-sum-exp is wanted.
    const float* query_shift;
    KeyBlocks blocks;
    Work work;
};

// An MMA's operand whose bytes are all 255. Its descriptor has no stride, so these eight rows stand for any number.
struct BiasOperand {
    Panel<8> rows;

    INLINE void init() {
        UNROLLED(row, 8) UNROLLED(index, 8) rows.piece(row, index) = {~0u, ~0u, ~0u, ~0u};
        publish_shared();
    }

    INLINE u64 descriptor() const { return Operand(&rows).at(0, 0); }
};

struct Shared {
    Panel<QUERIES> q[GROUPS][1];
    KeyBlock blocks[STAGES];
    Outlet outlets[4 * GROUPS];
    BiasOperand bias;
    Dealer dealer;
    Ring<1> q_rings[GROUPS];
    Ring<STAGES> ring;

    INLINE void init() { ring.init(128 * GROUPS), bias.init(); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void fetch_blocks(const Operands& op, Shared& shared) {
    u32 item = 0;
    shared.dealer.deal([&] { return op.work.tile(op.work.claim()); }, [&](const Tile& tile) {
        const Packing& keys = op.work.keys;
        const KeyBlock* from = op.blocks.at(tile.head, KeyBlocks::first_slot(keys, keys.sequence_of(tile.first_key)));
#pragma unroll 1
        for (int left = tile.blocks(KEYS); left > 0; --left, ++item, ++from) {
            load_bulk(&shared.blocks[item % STAGES], from, KeyBlock::USED_BYTES, shared.ring.produce(item, KeyBlock::USED_BYTES));
        }
    });
}

// What turns a row's scores into codes: score * slope + offset, with the score, the offset and the code all as subnormals.
struct Line {
    float slope, offset;

    Line() = default;

    // For scores whose maximum is `top`, and of which one unit adds `scale` to the exponent. A subnormal offset is a whole
    // number of codes, so the slope is bent a little for `top` to land on TOP_FRACTION. The largest weight is then exact, unless
    // the scores are hundreds apart.
    INLINE Line(float top, float scale) {
        // Adding this leaves a float no fraction.
        constexpr float ROUNDER = 0x1p23f;
        const float straight = fminf(scale * OCTAVE, STEEPEST), rise = fmaf(top, straight, ROUNDER) - ROUNDER;
        slope = fmaf(fmaf(top, -straight, rise + TOP_FRACTION), inverse_fast(top), straight);
        offset = fmaf(rise, -__uint_as_float(1), __uint_as_float(TOP));
    }

    // The code is negative if the weight is too small for FP8.
    INLINE int code(int score) const { return __float_as_int(__fmaf_rz(__int_as_float(score), slope, offset)); }
};

// Four integers as bytes, with `a` first in memory. Those below zero become zero.
INLINE u32 pack_saturated(int a, int b, int c, int d) {
    u32 word;
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(word) : "r"(d), "r"(c));
    asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(b), "r"(a));
    return word;
}

struct Softmax : Mixture {
    float query_scale[2];

    // Turns a key block's scores into FP8 softmax weights, `codes`. Returns, for each of the lane's two rows, the
    // multiplier that makes those weights relative to the row's `peak`.
    template <int COUNT>
    INLINE float2 weigh(const int (&scores)[COUNT / 2], u32 (&codes)[COUNT / 8], float key_reach) {
        int top[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < COUNT / 2; i += 2) top[half(i)] = max(top[half(i)], max(scores[i], scores[i + 1]));
        Line lines[2];
        float exponent[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            for (int distance = 1; distance < 4; distance *= 2) top[row] = max(top[row], __shfl_xor_sync(ALL_LANES, top[row], distance));
            const float scale = query_scale[row] * key_reach;
            lines[row] = Line(top[row], scale), exponent[row] = fmaf(float(top[row]) - BIAS, scale, -TOP_EXPONENT);
        }
        const auto code = [&](int i) { return lines[half(i)].code(scores[i]); };
#pragma unroll
        for (int word = 0; word < COUNT / 8; ++word) {
            const int i = word / 2 * 8 + word % 2 * 2;
            codes[word] = pack_saturated(code(i), code(i + 1), code(i + 4), code(i + 5));
        }
        if (__any_sync(ALL_LANES, fmaxf(exponent[0] - peak[0], exponent[1] - peak[1]) > SLACK)) raise_peaks(exponent);
        return {exp2_fast(exponent[0] - peak[0]), exp2_fast(exponent[1] - peak[1])};
    }

    INLINE void raise_peaks(const float (&exponent)[2]) {
        float shrink[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            const float raised = exponent[row] - peak[row] > SLACK ? exponent[row] : peak[row];
            total[row] *= shrink[row] = exp2_fast(peak[row] - raised);
            peak[row] = raised;
        }
#pragma unroll
        for (int i = 0; i < SIZE / 2; ++i) mixed[i] *= shrink[half(i)];
    }

    // Attends to the first COUNT keys of block `item` of the ring. The registers cannot hold Q Kᵀ and P V at once, so the
    // warpgroup waits for each product, and the other warpgroups fill the gaps. Making the warpgroups take turns
    // (ping-pong scheduling) is slower than leaving the order to chance.
    template <int COUNT>
    INLINE void attend(Shared& shared, const Operand& q, u32 item) {
        const auto in_stage = [&](const void* first) { return Operand(first).in_stage<KeyBlock>(item % STAGES); };
        const Operand k = in_stage(&shared.blocks[0].keys), v = in_stage(&shared.blocks[0].values);
        shared.ring.acquire(item);

        int scores[COUNT / 2];
        begin_mmas();
        mma_unsigned(scores, shared.bias.descriptor(), shared.bias.descriptor());
#pragma unroll
        for (int byte = 0; byte < SIZE; byte += MMA_BYTES) mma_int8(scores, q.at(byte), k.at(byte));
        commit_mmas();
        const float2 scales = shared.blocks[item % STAGES].scales;
        finish_mmas(scores);

        u32 codes[COUNT / 8];
        const float2 share = weigh<COUNT>(scores, codes, scales.x);

        float sums[SIZE / 2 + 4];
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < COUNT; byte += MMA_BYTES) mma_fp8(sums, codes + byte / 8, v.at(byte), byte > 0);
        commit_mmas();
        finish_mmas(sums);
        shared.ring.release_lane(item);

        const float factor[2] = {share.x * scales.y, share.y * scales.y};
#pragma unroll
        for (int i = 0; i < SIZE / 2; ++i) mixed[i] = fmaf(sums[i], factor[half(i)], mixed[i]);
        total[0] = fmaf(sums[SIZE / 2], share.x, total[0]), total[1] = fmaf(sums[SIZE / 2 + 2], share.y, total[1]);
    }
};

INLINE void compute(const Operands& op, Shared& shared, int warp) {
    const int group = warp / 4;
    u32 item = 0, query_item = 0;
    shared.dealer.follow(group, [&](const Tile& tile) {
        const u32 end = item + tile.blocks(KEYS);
        const auto own_query = [&](int row) {
            return tile.head * op.work.out.rows + min(tile.first + 16 * warp + row_of(2 * row), tile.end - 1);
        };
        Softmax softmax;
        if (tile.has_work(group)) {
#pragma unroll
            for (int row = 0; row < 2; ++row) softmax.query_scale[row] = op.query_reach[own_query(row)] * SCALE;
            shared.q_rings[group].acquire(query_item++);
            const bool ends_short = (tile.key_end - tile.first_key - 1) % KEYS < FEW_KEYS;
#pragma unroll 1
            for (; item != end - ends_short; ++item) softmax.attend<KEYS>(shared, shared.q[group], item);
            if (ends_short) softmax.attend<FEW_KEYS>(shared, shared.q[group], item++);
            shared.q_rings[group].release(0);
            if (op.query_shift) {
#pragma unroll
                for (int row = 0; row < 2; ++row) softmax.peak[row] += op.query_shift[own_query(row)] * (SCALE * 127 * 127);
            }
        } else {
#pragma unroll 1
            for (; item != end; ++item) shared.ring.acquire(item), shared.ring.release_lane(item);
        }
        softmax.write(op.work, shared.outlets[warp], tile, warp);
    });
}

KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_quantized_attention(BY_VALUE Operands op) {
    attend_to_tiles<Shared, fetch_blocks, compute>(op);
}
