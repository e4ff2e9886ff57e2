// Per-head RMS norm and rotary embedding of the queries and keys in `qkv`. `out` may be `qkv` itself; if it is not, or if
// there are `factors` to apply, the values are written too.
//
// One block of 256 threads a row. A head is spread over size / 8 neighbouring lanes, a power of two from 2 to 32. A
// thread keeps its place within the head as it moves along the row, so it reads its angles once.
#include "fp8.cuh"

// Heads whose loads a thread has in flight together.
constexpr int BATCH = 4;

KERNEL void __launch_bounds__(256)
    qk_norm_rope(Matrix out, Matrix qkv, Factors factors, Matrix weights, Matrix rotations, int heads, int kv_heads,
                 float eps, int pair_halves) {
    follow_previous_kernel();
    const int row = blockIdx.x, size = rotations.cols, lanes = size / 8, lane = threadIdx.x % lanes;
    const int heads_at_once = blockDim.x / lanes, rotated_heads = heads + kv_heads;
    const int all_heads = out.data == qkv.data && !factors.rows ? rotated_heads : rotated_heads + kv_heads;

    // The result is x * cos + partner * sin, with the sine negated for the first of each pair.
    Eight cos, sin;
    if (pair_halves) {
        const float* angles = rotations.f32(row, lane % (lanes / 2) * 16);
        EACH(i) cos[i] = angles[2 * i], sin[i] = lane < lanes / 2 ? -angles[2 * i + 1] : angles[2 * i + 1];
    } else {
        const Eight angles = load_f32(rotations.f32(row, lane * 8));
        EACH(i) cos[i] = angles[i & ~1], sin[i] = i % 2 ? angles[i | 1] : -angles[i | 1];
    }

    for (int first = 0; first < all_heads; first += BATCH * heads_at_once) {
        const auto head_of = [&](int turn) { return first + turn * heads_at_once + int(threadIdx.x) / lanes; };
        uint4 loaded[BATCH] = {};
#pragma unroll
        for (int turn = 0; turn < BATCH; ++turn) {
            if (head_of(turn) < all_heads) loaded[turn] = qkv.packed(row, head_of(turn) * size + lane * 8);
        }
#pragma unroll
        for (int turn = 0; turn < BATCH; ++turn) {
            if (first + turn * heads_at_once >= all_heads) break;
            const int head = head_of(turn);
            const Eight given = factors.apply(loaded[turn], row, min(head, all_heads - 1) * size + lane * 8);
            Eight x = given, rotated;
            if (weights.data) {
                float squares = 0;
                EACH(i) squares += x[i] * x[i];
                const float factor = rsqrtf(reduce_lanes(squares, Sum{}, lanes) / size + eps);
                const Eight weight = unpack(weights.packed(head >= heads, lane * 8));
                EACH(i) x[i] *= factor * weight[i];
            }
            EACH(i) {
                const float partner = pair_halves ? __shfl_xor_sync(ALL_LANES, x[i], lanes / 2) : x[i ^ 1];
                rotated[i] = x[i] * cos[i] + partner * sin[i];
            }
            if (head < all_heads) out.packed(row, head * size + lane * 8) = head < rotated_heads ? pack(rotated) : pack(given);
        }
    }
}
