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
// Saturation turns weights too small for FP8 into zero.
//
// Each key block's weights are relative to that block's own maximum score. Its P V starts from a zero accumulator, and
// is then added to the output in f32. So neither FP8's narrow range nor the tensor cores' low-precision accumulation
// loses more as the sequence grows.
#include "key_block.cuh"

constexpr int STAGES = 4;
// INT8 score * query's absmax * keys' absmax * SCALE is the softmax's exponent in base 2. SCALE holds attention's 1 /
// √SIZE, log2(e), the Hadamard transform's 1 / SIZE, and INT8's 1 / 127².
constexpr float SCALE = 0.08838834764831845f * LOG2_E / SIZE / (127 * 127);
// The score accumulators start at this value, which keeps them positive.
constexpr int BIAS = 1 << 21;
// A weight's FP8 code is the third byte of a fixed-point number. Doubling the weight adds OCTAVE to that number.
constexpr float OCTAVE = 8 << 16;
// The fixed-point number for a block's maximum score, whose weight is 2^TOP_EXPONENT = 256. The fraction, 2750, keeps
// the other weights unbiased when their own fractions are truncated.
constexpr u32 TOP = (120 << 16) + 2750;
// The most that one unit of an INT8 score may add to the fixed-point number. The cap applies only when the real scores
// are thousands apart, and keeps rounding errors from pushing a code out of range.
constexpr float STEEPEST = 1 << 15;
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

struct Shared {
    Panel<QUERIES> q[GROUPS][1];
    KeyBlock blocks[STAGES];
    Outlet outlets[4 * GROUPS];
    Dealer dealer;
    Ring<1> q_rings[GROUPS];
    Ring<STAGES> ring;

    INLINE void init() { ring.init(4 * GROUPS); }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

INLINE void fetch_blocks(const Operands& op, Shared& shared) {
    u32 item = 0;
    shared.dealer.deal(op.work, [&](const Tile& tile) {
        const Packing& keys = op.work.keys;
        const KeyBlock* from = op.blocks.at(tile.head, KeyBlocks::first_slot(keys, keys.sequence_of(tile.first_key)));
#pragma unroll 1
        for (int left = tile.blocks(KEYS); left > 0; --left, ++item, ++from) {
            load_bulk(&shared.blocks[item % STAGES], from, KeyBlock::USED_BYTES, shared.ring.produce(item, KeyBlock::USED_BYTES));
        }
    });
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
        float slope[2], offset[2], exponent[2];
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            for (int distance = 1; distance < 4; distance *= 2) top[row] = max(top[row], __shfl_xor_sync(ALL_LANES, top[row], distance));
            const float scale = query_scale[row] * key_reach;
            slope[row] = fminf(scale * OCTAVE, STEEPEST);
            offset[row] = fmaf(__int_as_float(top[row]), -slope[row], __uint_as_float(TOP));
            exponent[row] = fmaf(top[row] - BIAS, scale, -TOP_EXPONENT);
        }
        const auto code = [&](int i) {
            return __float_as_uint(__saturatef(fmaf(__int_as_float(scores[i]), slope[half(i)], offset[half(i)])));
        };
#pragma unroll
        for (int word = 0; word < COUNT / 8; ++word) {
            const int i = word / 2 * 8 + word % 2 * 2;
            codes[word] = gather_bytes<2>(code(i), code(i + 1), code(i + 4), code(i + 5));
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
        const KeyBlock& block = shared.blocks[item % STAGES];
        const Operand k(&block.keys), v(&block.values);
        shared.ring.acquire(item);

        int scores[COUNT / 2];
#pragma unroll
        for (int& score : scores) asm volatile("mov.b32 %0, %1;" : "=r"(score) : "n"(BIAS));
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < SIZE; byte += MMA_BYTES) mma_int8(scores, q.at(byte), k.at(byte));
        commit_mmas();
        // Only lane 0 reads the scales, because only lane 0 releases the buffer: another lane's read could race with
        // the next copy.
        const float2 read = threadIdx.x % 32 == 0 ? block.scales : float2{};
        finish_mmas(scores);
        // A score is positive, so this is lane 0. Given a plain 0, the compiler would make the MMAs wait for the shuffles.
        const int reader = u32(scores[0]) >> 31;
        const float2 scales{__shfl_sync(ALL_LANES, read.x, reader), __shfl_sync(ALL_LANES, read.y, reader)};

        u32 codes[COUNT / 8];
        const float2 share = weigh<COUNT>(scores, codes, scales.x);

        float sums[SIZE / 2 + 4];
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < COUNT; byte += MMA_BYTES) mma_fp8(sums, codes + byte / 8, v.at(byte), byte > 0);
        commit_mmas();
        finish_mmas(sums);
        shared.ring.release(item);

        const float factor[2] = {share.x * scales.y, share.y * scales.y};
#pragma unroll
        for (int i = 0; i < SIZE / 2; ++i) mixed[i] = fmaf(sums[i], factor[half(i)], mixed[i]);
        total[0] = fmaf(sums[SIZE / 2], share.x, total[0]), total[1] = fmaf(sums[SIZE / 2 + 2], share.y, total[1]);
    }
};

INLINE void compute(const Operands& op, Shared& shared, int warp) {
    const int group = warp / 4;
    u32 item = 0, query_item = 0;
    shared.dealer.follow([&](const Tile& tile) {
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
            for (; item != end; ++item) shared.ring.skip(item);
        }
        softmax.write(op.work, shared.outlets[warp], tile, warp);
    });
}

KERNEL void __launch_bounds__(128 * (1 + GROUPS), 1) hopper_quantized_attention(BY_VALUE Operands op) {
    attend_to_tiles<Shared, fetch_blocks, compute>(op);
}
