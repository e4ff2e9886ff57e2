// Moving the pixels of channels-last images. Unless a kernel says otherwise, it is launched with one thread for every
// eight values of `x`.
#include "matrix.cuh"

// Turns tokens into pixels, as x * scale + shift. Each token is a patch of `side` x `side`, in a grid `grid_cols` wide.
KERNEL void unpatchify(Matrix out, Matrix x, int grid_cols, int side, float scale, float shift) {
    const auto [token, col, inside] = place_in(x);
    if (!inside) return;
    Eight values = load(x, token, col);
    EACH(i) values[i] = values[i] * scale + shift;
    const int within = col / out.cols;
    const i64 y = token / grid_cols * side + within / side, left = token % grid_cols * side + within % side;
    out.packed(y * grid_cols * side + left, col % out.cols) = pack(values);
}

// Turns a VAE encoder's pixels, each with its means and then its log-variances, into tokens as `unpatchify` takes them.
// The rows of `affine` are the scales and the shifts to undo. One thread for every eight values of `mean`.
KERNEL void posterior(Matrix mean, Matrix deviation, Matrix x, Matrix affine, int grid_cols, int side) {
    const auto [token, col, inside] = place_in(mean);
    if (!inside) return;
    const int within = col / affine.cols, channel = col % affine.cols;
    const int y = token / grid_cols * side + within / side, left = token % grid_cols * side + within % side;
    const int pixel = y * grid_cols * side + left;
    const Eight scale = load(affine, 0, channel), shift = load(affine, 1, channel);
    const Eight log_variances = unpack(x.packed(pixel, affine.cols + channel));
    Eight means = unpack(x.packed(pixel, channel)), deviations;
    EACH(i) {
        means[i] = (means[i] - shift[i]) / scale[i];
        deviations[i] = expf(0.5f * fminf(fmaxf(log_variances[i], -30), 20)) / scale[i];
    }
    store(mean, token, col, means);
    store(deviation, token, col, deviations);
}

// 2x nearest-neighbour upsampling of an image that is `width` pixels wide.
KERNEL void upsample(Matrix out, Matrix x, int width) {
    const auto [pixel, col, inside] = place_in(x);
    if (!inside) return;
    const uint4 values = x.packed(pixel, col);
    const i64 corner = 4 * pixel - 2 * (u32(pixel) % width);
#pragma unroll
    for (int i = 0; i < 4; ++i) out.packed(corner + i / 2 * 2 * width + i % 2, col) = values;
}

// Turns the 3x3 filters `w` that follow `upsample` into 2x2 filters of the image before it. A pixel becomes a square of four,
// and a place in that square is a *phase*. In each phase some taps fall on copies of one pixel, so their weights add up. `out`
// has all of one phase's filters, and then the next's. One thread for every eight of its values.
KERNEL void fold_filters(Matrix out, Matrix w) {
    const auto [row, col, inside] = place_in(out);
    if (!inside) return;
    const int inputs = out.cols / 4, phase = row / w.rows, tap = col / inputs;
    // Along one axis, the folded tap that takes each of the three.
    const auto folded = [](int phase, int own) { return (phase + own + 1) / 2 - phase; };
    Eight total{};
    UNROLLED(down, 3) UNROLLED(across, 3) {
        if (2 * folded(phase / 2, down) + folded(phase % 2, across) != tap) continue;
        const Eight term = unpack(w.packed(row % w.rows, (3 * down + across) * inputs + col % inputs));
        EACH(i) total[i] += term[i];
    }
    out.packed(row, col) = pack(total);
}
