// Keys and values in 8 bits: what `quantize_heads.cu` writes, and `quantized_attention.cu` copies to shared memory whole.
#pragma once
#include "tiles.cuh"

constexpr int KEYS = 128;

// One head of up to KEYS tokens. A short block is filled with copies of its last key, which then count for nothing.
struct KeyBlock {
    // INT8, a row for each token.
    Panel<KEYS> keys;
    // FP8, a row for each feature, since 8-bit MMAs cannot transpose. Eight more rows have 1 for each token that counts, so
    // that the product with the weights also adds those up.
    Panel<SIZE + 8> values;
    // The largest magnitude among the keys, and the values' scale.
    alignas(16) float2 scales;

    static constexpr int USED_BYTES = sizeof(keys) + sizeof(values) + 16;

    // The token at a place in a row of `values`. They are shuffled, so that the scores that a lane holds are already the
    // weights that it must supply.
    static INLINE int token_at(int place) { return place / 16 * 16 + place / 4 % 4 * 2 + place % 2 + place / 2 % 2 * 8; }
};
// As in the cuda crate.
static_assert(sizeof(KeyBlock) == 34 << 10);

// The blocks of all heads. Each sequence starts a new block, and may leave one slot unused.
struct KeyBlocks {
    KeyBlock* data;
    int slots;

    static INLINE int first_slot(const Packing& packing, int sequence) { return packing.starts[sequence] / KEYS + sequence; }

    INLINE KeyBlock* at(int head, int slot) const { return data + head * slots + slot; }
};
