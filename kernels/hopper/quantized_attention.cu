// Attention in 8 bits on Hopper, from the operands that `quantize_heads.cu` makes: scores in INT8, and mixing in FP8, as in
// Zhang et al., "SageAttention2", 2024. `quantized_attention.rs` in the CPU crate has the same arithmetic, plainly.
//
// At twice the tensor cores' rate, exponentials would take as long as the products. So none is computed: the bits of an
// FP8 number are nearly its logarithm, and one multiply-add turns a score into its weight's code. That errs by 3.1%,
// where exact rounding errs by 2.7%, and the weights are divided by the sum of those same codes.
//
// The integer units would be the next limit, so that multiply-add is done in f32, among the subnormal numbers. Their bits
// are their value as an integer, which saves converting either way, and saturation cuts off what is too faint for FP8.
//
// Each block of keys is weighed against its own top score, and mixed from zero, before it is added in f32. FP8's short
// range, and the tensor cores' short sums, then cost nothing however long the sequence is.
#include "key_block.cuh"

constexpr int STAGES = 4;
// Turns a score times its query's and its keys' reach into an exponent of two: 1 / √SIZE, the transform's 1 / SIZE, and
// the codes' 1 / 127².
constexpr float SCALE = 0.08838834764831845f * LOG2_E / SIZE / (127 * 127);
// Scores start from this, which keeps them positive.
constexpr int BIAS = 1 << 21;
// A weight's code is the third byte of a fixed-point number, in which doubling adds this much.
constexpr float OCTAVE = 8 << 16;
// That number for the top score, whose weight is 256. Its fraction leaves the other codes unbiased when theirs is cut off.
constexpr u32 TOP = (120 << 16) + 2750;
// With scores thousands apart, the slope is held to this, lest its rounding errors take a code out of range.
constexpr float STEEPEST = 1 << 15;
constexpr float TOP_EXPONENT = 8;
// The peak may lag this far behind the true one, so the output is seldom rescaled.
constexpr float SLACK = 16;

// Mirrors `QuantizedOperands` in the cuda crate.
struct Operands {
    TensorMap<QUERIES> q;
    const float* query_reach;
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

    // Turns a block's scores into codes, and gives what each row's must be multiplied by.
    INLINE float2 weigh(const int (&scores)[KEYS / 2], u32 (&codes)[KEYS / 8], float key_reach) {
        int top[2] = {scores[0], scores[2]};
#pragma unroll
        for (int i = 0; i < KEYS / 2; i += 2) top[half(i)] = max(top[half(i)], max(scores[i], scores[i + 1]));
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
        for (int word = 0; word < KEYS / 8; ++word) {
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

    // Takes in the block that is `item`. There are no registers for two products at once, so it waits for each, and the
    // other warpgroups fill the gaps. Making them take turns is slower than leaving that to chance.
    INLINE void attend(Shared& shared, const Operand& q, u32 item) {
        const KeyBlock& block = shared.blocks[item % STAGES];
        const Operand k(&block.keys), v(&block.values);
        shared.ring.acquire(item);

        int scores[KEYS / 2];
#pragma unroll
        for (int& score : scores) asm volatile("mov.b32 %0, %1;" : "=r"(score) : "n"(BIAS));
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < SIZE; byte += MMA_BYTES) mma_int8(scores, q.at(byte), k.at(byte));
        commit_mmas();
        // Only the lane that will release the block reads it.
        const float2 read = threadIdx.x % 32 == 0 ? block.scales : float2{};
        const float2 scales{__shfl_sync(ALL_LANES, read.x, 0), __shfl_sync(ALL_LANES, read.y, 0)};
        finish_mmas(scores);

        u32 codes[KEYS / 8];
        const float2 share = weigh(scores, codes, scales.x);

        float sums[SIZE / 2 + 4];
        begin_mmas();
#pragma unroll
        for (int byte = 0; byte < KEYS; byte += MMA_BYTES) mma_fp8(sums, codes + byte / 8, v.at(byte), byte > 0);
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
        Softmax softmax;
        if (tile.has_work(group)) {
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                const int own = min(tile.first + 16 * warp + row_of(2 * row), tile.end - 1);
                softmax.query_scale[row] = op.query_reach[tile.head * op.work.out.rows + own] * SCALE;
            }
            shared.q_rings[group].acquire(query_item++);
#pragma unroll 1
            for (; item != end; ++item) softmax.attend(shared, shared.q[group], item);
            shared.q_rings[group].release(0);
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
