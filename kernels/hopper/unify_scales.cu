// Gives each row of a matrix that `segments.cuh` has rounded one scale. If all of a row's segments are in one bin, their codes
// stay as they are. Otherwise the row gets the tightest scale, and its codes are multiplied by powers of two.
//
// One warp a row.
#include "segments.cuh"

// Four FP8 `codes` times a power of two.
INLINE u32 rescale(u32 codes, float factor) {
    asm("{ .reg .b16 low, high; .reg .b32 factors, first, second;"
        "cvt.rn.f16x2.f32 factors, %1, %1;"
        "mov.b32 {low, high}, %0;"
        "cvt.rn.f16x2.e4m3x2 first, low; mul.f16x2 first, first, factors; cvt.rn.satfinite.e4m3x2.f16x2 low, first;"
        "cvt.rn.f16x2.e4m3x2 second, high; mul.f16x2 second, second, factors; cvt.rn.satfinite.e4m3x2.f16x2 high, second;"
        "mov.b32 %0, {low, high}; }" : "+r"(codes) : "f"(factor));
    return codes;
}

KERNEL void unify_scales(Segments x) {
    // Rows are taken last to first, since those that the GEMM wrote last are the likeliest to be in L2.
    const int row = x.rows - 1 - (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    follow_previous_kernel();
    if (row < 0) return;

    Bound least{~0u}, most{0};
    for (int segment = lane; segment < x.count; segment += 32) {
        const u32 own = x.bound(row, segment);
        least.field = min(least.field, own), most.field = max(most.field, own);
    }
    least.field = __reduce_min_sync(ALL_LANES, least.field), most.field = __reduce_max_sync(ALL_LANES, most.field);
    const bool in_one_bin = least.end_of_bin().field == most.end_of_bin().field;
    if (lane == 0) x.codes.scales[row] = (in_one_bin ? most.end_of_bin() : most).scale();
    if (in_one_bin) return;

    for (int col = lane * sizeof(uint4); col < x.count * SEGMENT; col += 32 * sizeof(uint4)) {
        uint4& place = *reinterpret_cast<uint4*>(x.codes.at(row, col));
        const uint4 codes = place;
        const float factor = Bound{x.bound(row, col / SEGMENT)}.end_of_bin().over(most);
        place = {rescale(codes.x, factor), rescale(codes.y, factor), rescale(codes.z, factor), rescale(codes.w, factor)};
    }
}
