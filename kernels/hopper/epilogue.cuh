// The epilogue of `linear.cuh`, which finishes one tile while the tensor cores work on the next.
//
// When a tile's sums are complete, a warp adds the bias and rounds them to bf16, which frees the accumulators. It then finishes one
// *slice* of 16 columns during each step of the next tile. Done at once, that work would leave the tensor cores idle. A
// step takes about as long as one load from L2, so nothing here may wait for one. A step has time for about 100 of
// a warp's own instructions.
//
// In FP8 the bias comes with the scales, either before that rounding or during the next tile.
#pragma once
#include "rope.cuh"
#include "segments.cuh"

// The columns of a *run*. A tile has two runs, which for SwiGLU are of the gate projection and of the up projection.
constexpr int RUN = 128;
// A lane's pairs of values in a slice.
constexpr int PAIRS = 4;

// Whether an epilogue's turns can be unrolled, which leaves time in a step for the scales. NVRTC 12.4 would take minutes over that.
constexpr bool CAN_UNROLL = __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1209;

// What follows the scales and the bias. `Rope` is the work of `qk_norm_rope.cu`, for heads of RUN and adjacent pairs. `Add`
// multiplies by a gate, and adds the result to what the output holds.
enum class Finish { None, Gelu, Swiglu, Rope, Add };

// The operands of `Finish::Add`: a row of `values` for each sequence. Mirrors `Gate` in the cuda crate.
struct Gate {
    Matrix values;
    Packing packing;
};

// Mirrors `Output` in the cuda crate.
struct Output {
    ResultMap map;
    // Its columns are a whole number of tiles.
    Matrix matrix;
    // The same matrix if it is in FP8, as it may be for a layer in FP8 with an activation.
    Segments segments;
    // For FP8, the scales of the rows of x and of W. The bias is added in either precision, unless in SwiGLU.
    Factors factors;
    Rope rope;
    Gate gate;
    // Always 0, which the compiler cannot know.
    u32 zero;

    // Makes later loads through `pointer` wait until `loaded` has arrived.
    //
    // A warp counts its loads from global memory together, so waiting for one waits for all that it has issued. The compiler
    // would issue a step's loads just before the first use of the previous step's, and that use would then wait for both.
    template <typename T>
    INLINE void hold_back(T*& pointer, float loaded) const {
        asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(__float_as_uint(loaded)), "r"(zero));
    }
};

// The factors of a tile's columns. In each *octet* of columns, a lane has two. The loads are volatile, or the compiler would
// gather them all at the start of a tile, where the tensor cores wait.
struct ColumnFactors {
    const float2* first_scales[2];
    const u32* first_biases;
    bool has_bias;

    INLINE ColumnFactors(const Output& out, int left) : has_bias(out.factors.bias) {
        const int first = left + column_of(0);
        UNROLLED(up, 2) first_scales[up] = reinterpret_cast<const float2*>(out.factors.cols + first + up * out.matrix.cols);
        first_biases = reinterpret_cast<const u32*>(out.factors.bias + first);
    }

    // `up` chooses SwiGLU's up projection.
    INLINE float2 scales(bool up, int octet) const {
        float2 pair;
        asm volatile("ld.global.nc.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "l"(first_scales[up] + 4 * octet));
        return pair;
    }

    // Two values in bf16, which are zeros if the layer has no bias.
    INLINE u32 biases(int octet) const {
        u32 pair = 0;
        asm volatile("{ .reg .pred wanted; setp.ne.s32 wanted, %2, 0; @wanted ld.global.nc.u32 %0, [%1]; }"
                     : "+r"(pair) : "l"(first_biases + 4 * octet), "r"(int(has_bias)));
        return pair;
    }
};

// The gates of a lane's two rows, which may be of different sequences.
struct Gates {
    // The lane's pair in the tile's first octet, for each row.
    const u32* first[2];
    // Those of the present slice, in an accumulator's order.
    u32 pairs[PAIRS];

    INLINE Gates(const Gate& gate, int top, int left) {
        UNROLLED(half, 2) {
            const int sequence = gate.packing.sequence_of(top + row_of(2 * half));
            first[half] = reinterpret_cast<const u32*>(gate.values.bf16(sequence, left + column_of(0)));
        }
    }

    // Starts to load the slice that begins with `octet`.
    INLINE void load(int octet) {
        UNROLLED(i, PAIRS) asm volatile("ld.global.u32 %0, [%1];" : "=r"(pairs[i]) : "l"(first[i % 2] + 4 * (octet + i / 2)));
    }

    INLINE float2 apply(float2 x, int i) const { return {x.x * widen_pair(pairs[i]).x, x.y * widen_pair(pairs[i]).y}; }
};

// Value `i` of group `index`, among the COUNT from `first` on. Registers cannot be indexed, so each bit halves the choice.
// A plain `?:` would be turned into an indexed load, which moves the whole array out of registers.
template <int COUNT, int GROUPS, int VALUES>
INLINE u32 pick(const u32 (&groups)[GROUPS][VALUES], int index, int i, int first = 0) {
    if constexpr (COUNT == 1) return groups[first][i];
    else {
        u32 value = pick<COUNT / 2>(groups, index, i, first);
        asm("{ .reg .pred upper; setp.ne.s32 upper, %2, 0; selp.b32 %0, %1, %0, upper; }"
            : "+r"(value) : "r"(pick<COUNT / 2>(groups, index, i, first + COUNT / 2)), "r"(index & COUNT / 2));
        return value;
    }
}

// SiLU with one special function instead of two. Its error, up to |x| / 4096, is lost beside FP8's.
INLINE float coarse_silu(float x) { return fmaf(0.5f * x, tanh_fast(0.5f * x), 0.5f * x); }

// The norm and RoPE of a warp's 16 rows of two heads.
//
// L1 answers loads in order, so one that hits still waits for those before it that missed. The rotations always miss, so
// they are the only loads that a slice makes, and the norm's weights are passed between lanes instead.
struct Heads {
    const Rope& rope;
    // For each head and each of the lane's two rows, the inverse of the root mean square.
    float norms[2][2];
    // The lane's pair of weights in the first half of a head and in the second. Q, K and V fill whole tiles together,
    // so the queries' heads are even in number, and no tile has both a query and a key.
    u32 weights[2];
    // The lane's first rotation in each of its two rows.
    const float* rows[2] = {rope.rotations.f32(0), rope.rotations.f32(0)};
    // The cosine and sine of each of the lane's pairs, in the present 16 features and in the next.
    float2 angles[PAIRS], next_angles[PAIRS];

    // Turns to the rows from `top` on. A tile that is not `rotated` loads the first row's rotations, which costs less than a branch.
    INLINE void turn_to(int top, bool rotated) {
        UNROLLED(half, 2) rows[half] = rope.rotations.f32(rotated ? min(top + row_of(2 * half), rope.rotations.rows - 1) : 0, column_of(0));
    }

    // Starts to load the rotations of group `index` of 16 features.
    INLINE void load_angles(int index) {
        UNROLLED(i, PAIRS) {
            asm volatile("ld.global.L1::no_allocate.v2.f32 {%0, %1}, [%2];"
                         : "=f"(next_angles[i].x), "=f"(next_angles[i].y) : "l"(rows[i % 2] + 16 * index + i / 2 * 8));
        }
    }

    INLINE void load_weights(int left) {
        UNROLLED(half, 2) {
            const u16* own = rope.weights.bf16(left >= rope.first_key, half * RUN / 2 + threadIdx.x % 32 * 2);
            weights[half] = rope.weights.data ? __ldg(reinterpret_cast<const u32*>(own)) : 0;
        }
    }

    INLINE void measure(const float (&sums)[RUN], bool wanted) {
        UNROLLED(head, 2) norms[head][0] = norms[head][1] = 0;
        if (wanted && rope.weights.data) UNROLLED(head, 2) {
            float squares[4] = {};
            UNROLLED(i, RUN / 2) squares[i % 4] = fmaf(sums[head * RUN / 2 + i], sums[head * RUN / 2 + i], squares[i % 4]);
            UNROLLED(half, 2) norms[head][half] = norm_of(squares[2 * half] + squares[2 * half + 1]);
        }
    }

    // One of `norms`, from the sum of the lane's `squares` in that row of that head.
    INLINE float norm_of(float squares) const { return rsqrtf(fmaf(reduce_lanes(squares, Sum{}, 4), 1.0f / RUN, rope.eps)); }

    // Normalises and rotates group `index` of a head's features, whose rotations are in `angles`.
    INLINE void apply(float2 (&x)[PAIRS], int head, u32 index) const {
        if (rope.weights.data) UNROLLED(part, 2) {
            const u32 own = index < 4 ? u32(weights[0]) : u32(weights[1]);
            const float2 weight = widen_pair(__shfl_sync(ALL_LANES, own, index % 4 * 8 + part * 4 + threadIdx.x % 4));
            UNROLLED(half, 2) {
                float2& pair = x[2 * part + half];
                pair = {pair.x * norms[head][half] * weight.x, pair.y * norms[head][half] * weight.y};
            }
        }
        UNROLLED(i, PAIRS) x[i] = {x[i].x * angles[i].x - x[i].y * angles[i].y, x[i].y * angles[i].x + x[i].x * angles[i].y};
    }
};

// One warp's 16 rows of a tile that multiplies so many ROWS of W. With SCALED, FP8's scales and the bias are still to be
// applied.
template <Finish FINISH, bool FP8, bool SCALED, int ROWS>
struct Epilogue {
    static constexpr bool GATED = FINISH == Finish::Swiglu, ROPE = FINISH == Finish::Rope, ADD = FINISH == Finish::Add;
    static constexpr bool MAY_WRITE_FP8 = FP8 && (GATED || FINISH == Finish::Gelu);
    // Slices are taken in turn from the output's two *sides*, which are so many columns apart. With RoPE each side is a
    // head, so two slices share their rotations. In a tile that is narrower than two runs, the sides overlap.
    static constexpr int SIDE = GATED ? RUN / 2 : ROWS - RUN, SIDE_SLICES = (GATED ? RUN / 2 : RUN) / 16;
    // The slices of a side that fill a panel of the outlet.
    static constexpr int PANEL_SLICES = 4;
    // A side has *turns* of one step each. A head's norm needs all its values, so turns that each scale two slices come first.
    static constexpr int SCALING_TURNS = ROPE && SCALED ? SIDE_SLICES / 2 : 0;
    // Then each slice has a turn, and each panel a *pause*: two turns that round it to FP8, or one in which TMA adds it.
    static constexpr int PAUSE = MAY_WRITE_FP8 ? 2 : ADD, PANEL_TURNS = PANEL_SLICES + PAUSE;
    static constexpr int TURNS = SCALING_TURNS + SIDE_SLICES / PANEL_SLICES * PANEL_TURNS;
    static constexpr bool IS_UNROLLED = SCALED && CAN_UNROLL;

    const Output& out;
    Outlet& outlet;
    const u32 spot = pinned(outlet.spot());
    Heads heads{out.rope};
    Gates gates{out.gate, 0, 0};
    // The sums of each slice, in an accumulator's order. For SwiGLU, the gate's are followed by the up projection's.
    u32 pairs[2][SIDE_SLICES][GATED ? 2 * PAIRS : PAIRS] = {};
    // The tile's corner. Before the first tile there is one of zeros, which lies below the output and so is never stored.
    int top = out.matrix.rows, left = 0;
    // With SCALED, the scale of each of the lane's two rows.
    float row_scales[2] = {};
    ColumnFactors columns{out, 0};
    // With SCALED, the scales and biases of the lane's columns in the present turn, in the order of `pairs`.
    float2 col_scales[GATED || ROPE ? 4 : 2];
    u32 biases[ROPE ? 4 : 2] = {};
    // For a result in FP8: the tile's places, and during a pause each side's panel.
    Places places;
    Rounding roundings[2] = {};

    INLINE bool writes_fp8() const { return MAY_WRITE_FP8 && out.segments.peaks; }

    INLINE bool is_rotated(int side) const { return ROPE && left + side * RUN < out.rope.first_value; }

    // Turns to the tile whose sums are still being made, once the slices of the tile before are done.
    INLINE void prepare(int first_row, int first_col) {
        top = first_row, left = first_col;
        if (SCALED) columns = {out, left};
        if (ADD) gates = {out.gate, top, left};
        if (ROPE && !SCALED) prepare_heads();
    }

    INLINE void prepare_heads() { heads.load_weights(left), heads.turn_to(top, is_rotated(0)), heads.load_angles(0); }

    // Takes over that tile's `sums`.
    INLINE void begin(float (&sums)[ROWS / 2], const float (&scales)[2]) {
        if (!GATED && !FP8 && out.factors.bias) UNROLLED(i, ROWS / 8) {
            const float2 bias = widen_pair(__ldg(ColumnFactors(out, left).first_biases + 4 * i));
            UNROLLED(half, 2) sums[4 * i + 2 * half] += bias.x, sums[4 * i + 2 * half + 1] += bias.y;
        }
        if constexpr (ROPE && !SCALED) heads.measure(sums, is_rotated(0));
        UNROLLED(side, 2) UNROLLED(slice, SIDE_SLICES) UNROLLED(i, GATED ? 2 * PAIRS : PAIRS) {
            const int first = (side * SIDE + 16 * slice + i / PAIRS * RUN) / 2 + i % PAIRS * 2;
            pairs[side][slice][i] = pack(sums[first], sums[first + 1]);
        }
        if (SCALED) UNROLLED(half, 2) row_scales[half] = scales[half];
    }

    // The slice that a turn finishes, or -1 if it does something else.
    static INLINE int slice_of(int turn) {
        const u32 own = turn - SCALING_TURNS;
        return turn >= SCALING_TURNS && own % PANEL_TURNS < PANEL_SLICES ? int(own - own / PANEL_TURNS * PAUSE) : -1;
    }

    static INLINE bool starts_pause(int turn) { return u32(turn) % PANEL_TURNS == PANEL_SLICES; }

    // Starts to load what `advance` will need, so that it arrives while the step's MMAs are issued.
    INLINE void load_factors(int side, int turn) {
        const int slice = !ROPE ? slice_of(turn) : turn < SCALING_TURNS ? 2 * turn : -1, octet = (side * SIDE + 16 * slice) / 8;
        const bool previous_step_loaded = side == 1 || slice % (ROPE ? SIDE_SLICES : PANEL_SLICES) > 0;
        if (IS_UNROLLED && slice >= 0 && previous_step_loaded) hold_back_factors();
        if (ADD && slice >= 0) gates.load(octet);
        if (IS_UNROLLED && MAY_WRITE_FP8) prepare_pause(side, turn);
        if (SCALED && slice >= 0) {
            UNROLLED(i, GATED || ROPE ? 4 : 2) col_scales[i] = GATED ? columns.scales(i / 2, octet + i % 2) : columns.scales(false, octet + i);
            if (!GATED) UNROLLED(i, ROPE ? 4 : 2) biases[i] = columns.biases(octet + i);
        }
    }

    INLINE void hold_back_factors() {
        UNROLLED(up, 1 + GATED) out.hold_back(columns.first_scales[up], col_scales[0].x);
        if (!GATED) out.hold_back(columns.first_biases, col_scales[0].x);
        if (ADD) UNROLLED(half, 2) out.hold_back(gates.first[half], col_scales[0].x);
    }

    // A pause's steps are the fullest, so its addresses and its reads of the outlet come a step early.
    INLINE void prepare_pause(int side, int turn) {
        if (turn == PANEL_SLICES - 1 && side == 1) places = {out.segments, top, left};
        if (starts_pause(turn)) roundings[side].load(outlet.panels[side]);
    }

    // Pair `i` of those whose factors were loaded last, with its scales and bias.
    INLINE float2 scaled(float2 x, int i) const {
        const float2 scales = col_scales[i / 2], bias = widen_pair(GATED ? 0 : biases[i / 2]);
        return {fmaf(x.x * row_scales[i % 2], scales.x, bias.x), fmaf(x.y * row_scales[i % 2], scales.y, bias.y)};
    }

    // Pair `i` of a slice.
    INLINE float2 value(int side, int slice, int i) const {
        const float2 x = widen_pair(IS_UNROLLED ? pairs[side][slice][i] : pick<SIDE_SLICES>(pairs[side], slice, i));
        return SCALED && !ROPE ? scaled(x, i) : x;
    }

    // Does one step's work on a side.
    INLINE void advance(int side, int turn) {
        if constexpr (SCALING_TURNS > 0) {
            if (turn < SCALING_TURNS) return scale_head(side, turn);
        }
        if (PAUSE == 0 || slice_of(turn) >= 0) return finish(side, slice_of(turn));
        if (!writes_fp8()) return;
        // Turns that are not unrolled have no registers to spare for `prepare_pause`.
        if (!IS_UNROLLED) places = {out.segments, top, left}, roundings[side].load(outlet.panels[side]);
        const int further = side * SIDE + u32(turn) / PANEL_TURNS * SEGMENT;
        if (starts_pause(turn)) roundings[side].measure(places, further);
        else roundings[side].write(places, further);
    }

    // Scales two slices of a head where they lie. Until the last such turn, the head's norms hold sums of squares.
    INLINE void scale_head(int head, int turn) {
        float(&norms)[2] = heads.norms[head];
        if (turn == 0) norms[0] = norms[1] = 0;
        UNROLLED(i, 2 * PAIRS) {
            u32& pair = pairs[head][2 * turn + i / PAIRS][i % PAIRS];
            const float2 x = scaled(widen_pair(pair), i);
            pair = pack(x.x, x.y), norms[i % 2] = fmaf(x.x, x.x, fmaf(x.y, x.y, norms[i % 2]));
        }
        if (turn < SCALING_TURNS - 1) return;
        UNROLLED(half, 2) norms[half] = heads.norm_of(norms[half]);
        if (head == 1) prepare_heads();
    }

    // Puts one slice of one side in the outlet.
    INLINE void finish(int side, int slice) {
        if (ROPE && side == 0) {
            UNROLLED(i, PAIRS) heads.angles[i] = heads.next_angles[i];
            if (IS_UNROLLED) UNROLLED(half, 2) out.hold_back(heads.rows[half], heads.angles[0].x);
            if (!IS_UNROLLED || slice + 1 < SIDE_SLICES) heads.load_angles((slice + 1) % SIDE_SLICES);
        }
        float2 x[PAIRS];
        UNROLLED(i, PAIRS) {
            x[i] = value(side, slice, i);
            if constexpr (GATED) {
                const auto gate = [](float x) { return SCALED ? coarse_silu(x) : silu(x); };
                const float2 up = value(side, slice, PAIRS + i);
                x[i] = {gate(x[i].x) * up.x, gate(x[i].y) * up.y};
            }
            if (FINISH == Finish::Gelu) x[i] = {gelu(x[i].x), gelu(x[i].y)};
            if (ADD) x[i] = gates.apply(x[i], i);
        }
        if (is_rotated(side)) heads.apply(x, side, slice);

        const u32 place = u32(slice) % PANEL_SLICES;
        if (side == 0 && place == 0) Outlet::await_sent(), __syncwarp();
        Outlet::put(spot, 16 * (side * PANEL_SLICES + place), [&](int i) { return pack(x[i].x, x[i].y); });
        if (side == 1 && place == PANEL_SLICES - 1 && !writes_fp8()) outlet.send<ADD>(out.map, top, left + 16 * (slice - place), SIDE);
    }
};
