// Gives each row of a matrix that `segments.cuh` has rounded one scale, and multiplies the codes of each segment that had
// another by a power of two.
//
// If a quarter of a row's segments are in its highest bin, the row takes that bin's scale and they stay as they are. Otherwise
// the row has outliers. It then takes the scale of its tightest bound, which leaves the most range to its other segments.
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

    Bound most{0};
    for (int segment = lane; segment < x.count; segment += 32) most.field = max(most.field, x.bound(row, segment));
    most.field = __reduce_max_sync(ALL_LANES, most.field);
    const auto bin_of = [&](int segment) { return Bound{x.bound(row, segment)}.end_of_bin(); };
    int highest = 0;
    for (int segment = lane; segment < x.count; segment += 32) highest += bin_of(segment).field >= most.field;
    highest = __reduce_add_sync(ALL_LANES, highest);

    const Bound common = 4 * highest >= x.count ? most.end_of_bin() : most;
    if (lane == 0) x.codes.scales[row] = common.scale();
    if (highest == x.count) return;
    for (int col = lane * sizeof(uint4); col < x.count * SEGMENT; col += 32 * sizeof(uint4)) {
        const Bound own = bin_of(col / SEGMENT);
        if (own.field == common.field) continue;
        uint4& place = *reinterpret_cast<uint4*>(x.codes.at(row, col));
        const uint4 codes = place;
        const float factor = own.over(common);
        place = {rescale(codes.x, factor), rescale(codes.y, factor), rescale(codes.z, factor), rescale(codes.w, factor)};
    }
}
