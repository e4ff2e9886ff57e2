// Converts between 8-bit RGB and the first three channels of an image, which run from -1 to 1. One thread a pixel.
#include "matrix.cuh"

// `out` has eight channels, and the last five become zero. The memory of `rgb` holds the bytes.
KERNEL void from_pixels(Matrix out, Matrix rgb) {
    const i64 pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= out.rows) return;
    const u8* bytes = static_cast<const u8*>(rgb.data) + 3 * pixel;
    Eight values{};
#pragma unroll
    for (int i = 0; i < 3; ++i) values[i] = bytes[i] / 255.0f * 2 - 1;
    out.packed(pixel, 0) = pack(values);
}

// `out` starts with the RGB bytes. Its last word is a flag, zero on entry, that is set if any value is NaN or infinite.
KERNEL void pixels(Matrix out, Matrix x) {
    const i64 pixel = blockIdx.x * blockDim.x + threadIdx.x;
    if (pixel >= x.rows) return;
    const Eight values = unpack(x.packed(pixel, 0));
    u32* flag = static_cast<u32*>(out.data) + out.cols - 1;
    u8* rgb = static_cast<u8*>(out.data) + 3 * pixel;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
        if (!isfinite(values[i])) *flag = 1;
        rgb[i] = __float2int_rn(__saturatef(values[i] / 2 + 0.5f) * 255);
    }
}
