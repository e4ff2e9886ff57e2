// Moving pixels about in channels-last images. Each is launched with one thread for every eight values of `x`.
#include "matrix.cuh"

// Spreads a grid of patches, `grid_cols` wide, into pixels, as x * scale + shift.
KERNEL void unpatchify(Matrix out, Matrix x, int grid_cols, int side, float scale, float shift) {
    const auto [token, col, inside] = place_in(x);
    if (!inside) return;
    Eight values = load(x, token, col);
    EACH(i) values[i] = values[i] * scale + shift;
    const int within = col / out.cols;
    const i64 y = token / grid_cols * side + within / side, left = token % grid_cols * side + within % side;
    out.packed(y * grid_cols * side + left, col % out.cols) = pack(values);
}

// Nearest-neighbour doubling of an image that is `width` wide.
KERNEL void upsample(Matrix out, Matrix x, int width) {
    const auto [pixel, col, inside] = place_in(x);
    if (!inside) return;
    const uint4 values = x.packed(pixel, col);
    const i64 corner = 4 * pixel - 2 * (u32(pixel) % width);
#pragma unroll
    for (int i = 0; i < 4; ++i) out.packed(corner + i / 2 * 2 * width + i % 2, col) = values;
}
