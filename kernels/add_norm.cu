// Fuses everything between one sublayer's last GEMM and the next sublayer's first:
//
//     sum    = x + gate * norm(branch)            if there is a `branch`
//     normed = norm(sum) * (1 + scale) + shift    unless `norm.kind` is NONE
//
// `x` is the residual stream, and `branch` the output of the sublayer (attention or feed-forward) that is added to it.
// `branch` may be an FP8 GEMM's output with its scales, `factors`, still to be applied. The normalised result goes to
// `normed` in bf16, or to `quantized`: in FP8 from `add_norm`, and in INT8 from `add_norm_int8`. `gate`, `scale` and
// `shift` have a row for each sequence.
//
// The kernels differ in the TERMS of the sublayer's output. `norm_alone` has none, and so needs fewer registers. In
// `add_two_norm`, the output is `branch + second`, each with its own scales.
//
// `add_norm_plain` takes no `factors`, and loads `x` only when it needs it. It then has so few registers that a multiprocessor
// holds eight rows of Z-Image, and so one wave holds all of a 512x512 image.
//
// The norm reads the sum in f32. In the kernels whose names end in `_rounded` it reads the sum as it is stored, in bf16, and
// so gives the bits that it would in a launch of its own.
//
// One block a row, as `row.cuh` lays it out.
#include "fp8.cuh"
#include "int8.cuh"
#include "norm.cuh"

// This thread's part of the row, in f32.
struct Values {
    Row row;
    Eight pieces[PIECES] = {};

    // Sets each value to `combine(value, operand)`, with operands from row `index` of `with`. Does nothing if `with` is
    // absent.
    template <typename Combine>
    INLINE void combine(const Matrix& with, int index, Combine combine) {
        if (!with.data) return;
        // Pieces past the row's end are combined with zeros, so that no branch keeps the loads from being in flight together.
        uint4 operands[PIECES] = {};
        row.load(operands, with, index);
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            const Eight operand = unpack(operands[piece]);
            EACH(i) pieces[piece][i] = combine(pieces[piece][i], operand[i]);
        }
    }

    // `per_value` is 1 / the row's width.
    INLINE void normalize(const Norm& norm, float per_value, BlockReducer& block) {
        if (norm.kind == Norm::NONE) return;
        if (norm.kind == Norm::LAYER) {
            float total = 0;
            for (const Eight& x : pieces) EACH(i) total += x[i];
            const float mean = block.sum(total) * per_value;
            UNROLLED(piece, PIECES) EACH(i) pieces[piece][i] -= row.has(piece) ? mean : 0;
        }
        float squares[2] = {};
        for (const Eight& x : pieces) EACH(i) squares[i % 2] += x[i] * x[i];
        const float factor = rsqrtf(fmaf(block.sum(squares[0] + squares[1]), per_value, norm.eps));
        for (Eight& x : pieces) EACH(i) x[i] *= factor;
        combine(norm.weight, 0, [](float x, float weight) { return x * weight; });
    }
};

template <int TERMS, bool INT8, bool ROUNDED, bool SCALED = true>
INLINE void add_and_norm(Matrix sum, Matrix normed, Codes quantized, Matrix x, Matrix branch, Factors factors, Norm branch_norm,
                         Matrix gate, int tanh_gate, Norm norm, Matrix scale, Matrix shift, const Packing& packing,
                         Matrix second, Factors second_factors) {
    __shared__ BlockReducer::Scratch scratch;
    BlockReducer block{scratch};
    const Row row(x.cols);
    if (!SCALED) factors = {};
    // Rows are taken last to first, since those that the GEMM wrote last are the likeliest to be in L2.
    const int index = x.rows - 1 - blockIdx.x, sequence = packing.sequence_of(index);
    const float per_value = __fdividef(1, x.cols);
    Values y{row};
    follow_previous_kernel();

    // The loads are issued before any is used, so that their latencies overlap.
    uint4 stream[PIECES] = {}, sums[PIECES], second_sums[PIECES];
    const auto load = [&](uint4 (&pieces)[PIECES], const Matrix& m) {
        // FP8's scales and biases need the room in L1. Without them, loads through L1 are a little quicker.
        factors.rows ? row.load_own(pieces, m, index) : row.load(pieces, m, index);
    };
    if (TERMS > 0) load(sums, branch);
    if (TERMS > 1) load(second_sums, second);
    if (SCALED) load(stream, x);

    if (TERMS > 0) {
        const float row_scale = factors.of_row(index);
        if (factors.rows) row.each([&](int piece, int at) { y.pieces[piece] = factors.of_columns(row.col + 8 * at).apply(sums[piece], row_scale); });
        else row.each([&](int piece, int) { y.pieces[piece] = unpack(sums[piece]); });
        if (TERMS > 1) {
            const float second_scale = second_factors.of_row(index);
            row.each([&](int piece, int at) {
                const Eight term = second_factors.rows ? second_factors.of_columns(row.col + 8 * at).apply(second_sums[piece], second_scale)
                                                       : unpack(second_sums[piece]);
                EACH(i) y.pieces[piece][i] += term[i];
            });
        }
        y.normalize(branch_norm, per_value, block);
        if (tanh_gate) y.combine(gate, sequence, [](float x, float gate) { return x * tanh_fast(gate); });
        else y.combine(gate, sequence, [](float x, float gate) { return x * gate; });
    }
    if (!SCALED) load(stream, x);
    UNROLLED(piece, PIECES) {
        const Eight before = unpack(stream[piece]);
        EACH(i) y.pieces[piece][i] = TERMS > 0 ? y.pieces[piece][i] + before[i] : before[i];
    }
    if (TERMS > 0) row.store(sum, index, [&](int piece) { return pack(y.pieces[piece]); });
    if (norm.kind == Norm::NONE) return;

    if (ROUNDED) row.each([&](int piece, int) { y.pieces[piece] = unpack(pack(y.pieces[piece])); });
    y.normalize(norm, per_value, block);
    y.combine(scale, sequence, [](float x, float scale) { return fmaf(x, scale, x); });
    y.combine(shift, sequence, [](float x, float shift) { return x + shift; });
    if (INT8) return store_int8(quantized, index, x.cols, y.pieces, block);
    if (normed.data) return row.store(normed, index, [&](int piece) { return pack(y.pieces[piece]); });

    float largest = 0;
    for (const Eight& x : y.pieces) largest = magnitude(x, largest);
    const float stretch = begin_fp8_row(quantized, index, largest, block);
    uint2* codes = quantized.eights(index, row.col);
    row.each([&](int piece, int at) { codes[at] = encode(y.pieces[piece], stretch); });
}

#define ADD_NORM(NAME, REGISTERS, ...)                                                                                \
    KERNEL void __maxnreg__(REGISTERS)                                                                                \
        NAME(Matrix sum, Matrix normed, Codes quantized, Matrix x, Matrix branch, Factors factors, Norm branch_norm,  \
             Matrix gate, int tanh_gate, Norm norm, Matrix scale, Matrix shift, BY_VALUE Packing packing,             \
             Matrix second, Factors second_factors) {                                                                 \
        add_and_norm<__VA_ARGS__>(sum, normed, quantized, x, branch, factors, branch_norm, gate, tanh_gate, norm,     \
                                  scale, shift, packing, second, second_factors);                                     \
    }

ADD_NORM(norm_alone, 56, 0, false, false)
ADD_NORM(norm_alone_int8, 56, 0, true, false)
ADD_NORM(add_norm, 80, 1, false, false)
ADD_NORM(add_norm_plain, 64, 1, false, false, false)
ADD_NORM(add_norm_int8, 80, 1, true, false)
ADD_NORM(add_norm_rounded, 80, 1, false, true)
ADD_NORM(add_norm_int8_rounded, 80, 1, true, true)
ADD_NORM(add_two_norm, 96, 2, false, false)
ADD_NORM(add_two_norm_int8, 96, 2, true, false)
ADD_NORM(add_two_norm_rounded, 96, 2, false, true)
ADD_NORM(add_two_norm_int8_rounded, 96, 2, true, true)
