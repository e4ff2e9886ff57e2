// Gives each row of a matrix that `segments.cuh` has rounded one scale, and multiplies the codes of each segment that had
// another by a power of two.
//
// If a quarter of a row's segments are in its highest bin, the row takes that bin's scale and they stay as they are. Otherwise
// the row has outliers. It then takes the scale of its tightest bound, which leaves the most range to its other segments.
//
// An ordinary scale makes a row's largest value exact, which matters where that value dominates the row. Here it has been
// rounded like any other. So the scale is then corrected by that rounding's error, times the value's share of the row's sum of
// squares, which is the least-squares correction. The share is estimated from the peaks, which miss a second outlier in a segment.
//
// One warp a row.
#include "segments.cuh"

// About how many times a segment's sum of squares exceeds the square of its peak, unless that is an outlier.
constexpr float SQUARES_PER_PEAK = 6;
// The loads that a lane has in flight together.
constexpr int BATCH = 4;

// The FP8 number nearest to `x`.
INLINE float nearest_fp8(float x) {
    asm("{ .reg .b16 codes, low, high; .reg .b32 both; cvt.rn.satfinite.e4m3x2.f32 codes, %0, %0;"
        "cvt.rn.f16x2.e4m3x2 both, codes; mov.b32 {low, high}, both; cvt.f32.f16 %0, low; }" : "+f"(x));
    return x;
}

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

KERNEL void __maxnreg__(40) unify_scales(Segments x) {
    // Rows are taken last to first, since those that were written last are the likeliest to be in L2.
    const int row = x.rows - 1 - (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    follow_previous_kernel();
    if (row < 0) return;

    const auto peak_of = [&](int segment) { return widen(x.peak(row, segment)); };
    const auto bin_of = [&](int segment) { return Bound::of(peak_of(segment)).end_of_bin(); };
    float largest = 0;
    for (int segment = lane; segment < x.count; segment += 32) largest = fmaxf(largest, peak_of(segment));
    largest = reduce_lanes(largest, Max{});
    const Bound most = Bound::of(largest);

    int highest = 0;
    float squares = 0;
    for (int segment = lane; segment < x.count; segment += 32) {
        const float relative = __fdividef(peak_of(segment), largest);
        highest += bin_of(segment).field >= most.field, squares = fmaf(relative, relative, squares);
    }
    highest = __reduce_add_sync(ALL_LANES, highest), squares = reduce_lanes(squares, Sum{});

    const Bound common = 4 * highest >= x.count ? most.end_of_bin() : most;
    const float exact = largest * most.end_of_bin().stretch(), error = __fdividef(exact, nearest_fp8(exact)) - 1;
    if (lane == 0) x.codes.scales[row] = common.scale() * (1 + __fdividef(error, 1 + SQUARES_PER_PEAK * (squares - 1)));
    if (highest == x.count) return;

    constexpr int PER_SEGMENT = SEGMENT / sizeof(uint4);
    uint4* pieces = reinterpret_cast<uint4*>(x.codes.at(row, 0));
    for (int first = lane; first < x.count * PER_SEGMENT; first += 32 * BATCH) {
        float factors[BATCH];
        uint4 codes[BATCH];
        UNROLLED(i, BATCH) {
            const int piece = first + 32 * i;
            factors[i] = piece < x.count * PER_SEGMENT ? bin_of(piece / PER_SEGMENT).over(common) : 1;
        }
        UNROLLED(i, BATCH) if (factors[i] != 1) codes[i] = pieces[first + 32 * i];
        UNROLLED(i, BATCH) if (factors[i] != 1) {
            const auto [a, b, c, d] = codes[i];
            pieces[first + 32 * i] = {rescale(a, factors[i]), rescale(b, factors[i]), rescale(c, factors[i]), rescale(d, factors[i])};
        }
    }
}
