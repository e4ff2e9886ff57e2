// Per-head RMS norm and RoPE of the queries and keys in `qkv`, after any FP8 scales (`factors`) that are still to be
// applied. `out` may be `qkv` itself. If `qkv` has V's columns, they are written too, with only the scales applied.
//
// A head is spread over head size / 8 consecutive lanes, a power of two from 2 to 32. A thread takes eight features of
// HEADS heads in each of ROWS rows, so it uses every rotation and every column's scale more than once. The blocks
// of a group of rows are neighbours in the grid. A launch takes several jobs, whose blocks lie end to end.
#include "fp8.cuh"

// `ops/rope.rs` in the cuda crate mirrors these.
constexpr int THREADS = 128, ROWS = 2, HEADS = 2, JOBS = 8;

// Mirrors `Job` in the cuda crate.
struct Job {
    Matrix out, qkv;
    Factors factors;
    Matrix weights, rotations;
    int heads, kv_heads;
    float eps;
    // Where its blocks end in the grid.
    u32 end;
};

struct Jobs {
    Job each[JOBS];

    INLINE const Job& own() const {
        int index = 0;
        while (blockIdx.x >= each[index].end) ++index;
        return each[index];
    }
};

// This lane's part of one token's rotations. With HALVES, RoPE pairs feature i with i + size / 2 (transformers'
// `rotate_half`), and otherwise it pairs adjacent features.
template <bool HALVES>
struct Rotation {
    Eight angles[HALVES ? 2 : 1];

    INLINE void load(const float* token, int lane, int lanes) {
        if (HALVES) for (int part = 0; part < 2; ++part) angles[part] = load_f32(token + lane % (lanes / 2) * 16 + part * 8);
        else angles[0] = load_f32(token + lane * 8);
    }

    // The whole warp must call this.
    INLINE Eight apply(const Eight& x, int lane, int lanes) const {
        if (!HALVES) return rotate_pairs(x, angles[0]);
        const float sign = lane < lanes / 2 ? -1 : 1;
        Eight y;
        EACH(i) y[i] = x[i] * angles[i / 4][i % 4 * 2] + __shfl_xor_sync(ALL_LANES, x[i], lanes / 2) * sign * angles[i / 4][i % 4 * 2 + 1];
        return y;
    }
};

template <bool HALVES>
INLINE void norm_and_rotate(const Job& job) {
    const auto& [out, qkv, factors, weights, rotations, heads, kv_heads, eps, end] = job;
    const int size = rotations.cols, lanes = size / 8, lane = threadIdx.x & (lanes - 1);
    const u32 across = (qkv.cols + 8 * THREADS * HEADS - 1) / (8 * THREADS * HEADS);
    // Rows are taken last to first, since those that the GEMM wrote last are the likeliest to be in L2.
    const u32 block = end - 1 - blockIdx.x;
    const int top = block / across * ROWS;
    const int first = (block % across * THREADS * HEADS + threadIdx.x) * 8;
    const float per_value = __fdividef(1, size);
    follow_previous_kernel();

    // All loads are issued before any is used. A row past the end repeats the last, and is not written.
    uint4 loaded[ROWS][HEADS] = {};
    Rotation<HALVES> rotation[ROWS];
    float scales[ROWS];
    UNROLLED(r, ROWS) {
        const int row = min(top + r, qkv.rows - 1);
        UNROLLED(head, HEADS) {
            if (const int col = first + head * 8 * THREADS; col < qkv.cols) loaded[r][head] = load_once(&qkv.packed(row, col));
        }
        rotation[r].load(rotations.f32(row), lane, lanes), scales[r] = factors.of_row(row);
    }
    UNROLLED(head, HEADS) {
        // Threads past the last column write nothing, but must take part in their warp's shuffles.
        const int own = first + head * 8 * THREADS, col = min(own, qkv.cols - 8);
        const bool rotates = own < (heads + kv_heads) * size, warp_rotates = __any_sync(ALL_LANES, rotates);
        Eight x[ROWS];
        if (factors.rows) {
            const Factors::Columns columns = factors.of_columns(col);
            UNROLLED(r, ROWS) x[r] = columns.apply(loaded[r][head], scales[r]);
        } else {
            UNROLLED(r, ROWS) x[r] = unpack(loaded[r][head]);
        }
        if (warp_rotates && weights.data) {
            const Eight weight = unpack(weights.packed(col >= heads * size, lane * 8));
            UNROLLED(r, ROWS) {
                float squares = 0;
                EACH(i) squares += x[r][i] * x[r][i];
                const float factor = rsqrtf(fmaf(reduce_lanes(squares, Sum{}, lanes), per_value, eps));
                if (rotates) EACH(i) x[r][i] *= factor * weight[i];
            }
        }
        UNROLLED(r, ROWS) {
            const uint4 rotated = pack(rotation[r].apply(x[r], lane, lanes));
            if (own < qkv.cols && top + r < qkv.rows) out.packed(top + r, col) = rotates ? uint4(rotated) : pack(x[r]);
        }
    }
}

KERNEL void __launch_bounds__(THREADS, 7) qk_norm_rope(BY_VALUE Jobs jobs) { norm_and_rotate<false>(jobs.own()); }
KERNEL void __launch_bounds__(THREADS, 5) qk_norm_rope_halves(BY_VALUE Jobs jobs) { norm_and_rotate<true>(jobs.own()); }
