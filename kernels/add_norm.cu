// Everything between one sublayer's last GEMM and the next one's first, in one pass over memory:
//
//     sum    = x + gate * norm(branch)            if there is a branch
//     normed = norm(sum) * (1 + scale) + shift    if `normed` is wanted
//
// The branch may be an FP8 product with its `factors` still to come. `normed` is bf16, or FP8 in `quantized`.
//
// One block a row, with a thread for every 16 values, rounded up to whole warps. The row stays in registers.
#include "fp8.cuh"

constexpr int PIECES = 2;

// Mirrors `NormArgs` in the cuda crate.
struct Norm {
    enum Kind { NONE, RMS, LAYER };

    Matrix weight;
    int kind;
    float eps;
};

struct Row {
    Eight pieces[PIECES];
    int width;

    // Calls `visit(values, column)` for each of this thread's pieces.
    template <typename Visit>
    INLINE void each(Visit visit) {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            const int col = (piece * blockDim.x + threadIdx.x) * 8;
            if (col < width) visit(pieces[piece], col, piece);
        }
    }

    template <typename Factor>
    INLINE void multiply(const Matrix& by, int row, Factor factor) {
        each([&](Eight& x, int col, int) {
            const Eight values = unpack(by.packed(row, col));
            EACH(i) x[i] *= factor(values[i]);
        });
    }

    INLINE void normalize(const Norm& norm, float (&scratch)[2][32]) {
        if (norm.kind == Norm::NONE) return;
        if (norm.kind == Norm::LAYER) {
            float total = 0;
            each([&](Eight& x, int, int) { EACH(i) total += x[i]; });
            const float mean = reduce_block(total, Sum{}, scratch[0]) / width;
            each([&](Eight& x, int, int) { EACH(i) x[i] -= mean; });
        }
        float squares = 0;
        each([&](Eight& x, int, int) { EACH(i) squares += x[i] * x[i]; });
        const float factor = rsqrtf(reduce_block(squares, Sum{}, scratch[1]) / width + norm.eps);
        each([&](Eight& x, int, int) { EACH(i) x[i] *= factor; });
        if (norm.weight.data) multiply(norm.weight, 0, [](float weight) { return weight; });
    }
};

KERNEL void __launch_bounds__(1024)
    add_norm(Matrix sum, Matrix normed, Fp8Matrix quantized, Matrix x, Matrix branch, Factors factors, Norm branch_norm,
             Matrix gate, int tanh_gate, Norm norm, Matrix scale, Matrix shift, BY_VALUE Packing packing) {
    __shared__ float scratch[2][2][32], largest_scratch[32];
    follow_previous_kernel();
    const int row = blockIdx.x;
    Row values{{}, x.cols};

    // Both rows are asked for before either is needed.
    uint4 stream[PIECES], sums[PIECES];
    values.each([&](Eight&, int col, int piece) { stream[piece] = x.packed(row, col); });
    if (branch.data) values.each([&](Eight&, int col, int piece) { sums[piece] = branch.packed(row, col); });
    const int sequence = packing.sequence_of(row);

    if (branch.data) {
        values.each([&](Eight& y, int col, int piece) { y = factors.apply(sums[piece], row, col); });
        values.normalize(branch_norm, scratch[0]);
        if (gate.data) values.multiply(gate, sequence, [&](float g) { return tanh_gate ? tanh_fast(g) : g; });
    }
    values.each([&](Eight& y, int col, int piece) {
        const Eight before = unpack(stream[piece]);
        EACH(i) y[i] += before[i];
        if (sum.data) sum.packed(row, col) = pack(y);
    });
    if (!normed.data && !quantized.data) return;

    values.normalize(norm, scratch[1]);
    if (scale.data) values.multiply(scale, sequence, [](float s) { return 1.0f + s; });
    float largest = 0;
    values.each([&](Eight& y, int col, int) {
        if (shift.data) {
            const Eight offset = unpack(shift.packed(sequence, col));
            EACH(i) y[i] += offset[i];
        }
        if (normed.data) normed.packed(row, col) = pack(y);
        else largest = magnitude(y, largest);
    });
    if (normed.data) return;

    const float stretch = quantized.begin_row(row, largest, largest_scratch);
    values.each([&](Eight& y, int col, int) { quantized.store(row, col, y, stretch); });
}
