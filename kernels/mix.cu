// The first factor of a Kronecker product, applied to a layer's input: run i of each row of `out` is `scale` times the
// sum over j of weights[i, j] times run j of that row of x. `Down::Mix` in the backend crate has the details.
//
// One thread for every eight values of `out`. `weights` need not be aligned.
#include "matrix.cuh"

KERNEL void mix(Matrix out, Matrix x, Matrix weights, int run, int first_input, float scale) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    const int padded_run = out.cols / weights.rows, within = col % padded_run;
    const bool aligned = (run | first_input) % 8 == 0;
    Eight sum = {};
    for (int other = 0; other < weights.cols; ++other) {
        const int from = other * run + within - first_input;
        if (from <= -8 || from >= x.cols) continue;
        Eight values;
        if (aligned) {
            values = unpack(x.packed(row, from));
        } else {
            EACH(i) values[i] = within + i < run && u32(from + i) < u32(x.cols) ? widen(*x.bf16(row, from + i)) : 0;
        }
        const float weight = scale * widen(*weights.bf16(col / padded_run, other));
        EACH(i) sum[i] = fmaf(weight, values[i], sum[i]);
    }
    out.packed(row, col) = pack(sum);
}
