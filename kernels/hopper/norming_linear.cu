// A sublayer's last linear layer in bf16 on Hopper, with the add and the norm that follow it:
//
//     stream += gate * output_norm(x Wᵀ + bias)
//     normed  = norm(stream) * (1 + scale) + shift
//
// It is for one sequence of about a thousand tokens, whose product is a single wave of tiles. The blocks that have a token's features
// then run at the same time, so they can keep their results on chip and trade only each row's moments, as `moments.cuh` describes.
// If other work holds some multiprocessors, a block waits for the others to start. They are among its BLOCKS * MOST_SPANS
// neighbours in the grid. GPUs start blocks in the grid's order, so that wait ends as soon as so many multiprocessors have come free.
//
// A block has one tile of so many TOKENS, with 64 features for each of its multiplying GROUPS. Of its first warpgroup, one warp issues
// copies and the others prepare the tile's `Vectors`. Then all the warps finish the tile, with eight lanes to a token.
#include "moments.cuh"
#include "transposed.cuh"

// `hopper/norming_linear.rs` in the cuda crate mirrors these.
constexpr int PIECES = 8, BOARD_WORDS = 132 * 208;

constexpr int BLOCKS = 2;
// A block has L2 fetch its part of the stream when so many steps are left.
constexpr int STREAM_LEAD = 16;

// Mirrors `NormingOperands` in the cuda crate.
struct Operands {
    // The pieces of x, from left to right. A panel of theirs, or of W's, has the rows that one block fetches.
    TensorMap<0> x[PIECES], w;
    // Its panel has a tile's tokens.
    TensorMap<0> stream_map;
    // The bytes in a row of each piece. Any after the last piece are 0.
    int piece_bytes[PIECES];
    // The panels of all the pieces.
    int steps;
    int tanh_gate;
    Matrix stream, normed;
    Norm output_norm, norm;
    // These are optional.
    const u16 *bias, *gate, *scale, *shift;
    // The words of two boards, one for each norm, and of the two that this launch empties for the next.
    uint2 *boards, *next_boards;
};

// A cluster's two tiles lie either ACROSS, with the same tokens, or DOWN, with the same features. Each block fetches half of the operand
// that they have in common, which is the larger.
template <int GROUPS, int TOKENS>
struct Layer {
    static constexpr int FEATURES = GROUPS * GROUP_FEATURES, THREADS = 128 * (1 + GROUPS);
    static constexpr int ACROSS = TOKENS > FEATURES ? BLOCKS : 1, DOWN = BLOCKS / ACROSS;
    // The tokens that a lane helps to finish.
    static constexpr int TURNS = (TOKENS * SPAN_LANES + THREADS - 1) / THREADS;

    // A value for each of the tile's features. A lane reads eight of them in two halves, which lie apart so that no banks conflict.
    struct Vector {
        float4 halves[2][FEATURES / 8];

        INLINE float& operator[](int feature) { return (&halves[feature / 4 % 2][feature / 8].x)[feature % 4]; }

        INLINE Eight eight(int index) const {
            const float4 a = halves[0][index], b = halves[1][index];
            return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
        }
    };

    // What each of the tile's features is multiplied by or added to: stream += gain * output, and normed = stream * scale + shift.
    struct Vectors {
        Vector gain, scale, shift;
    };

    static constexpr int STAGES = (SHARED_BYTES - sizeof(Vectors) - 1024) / sizeof(Panel<FEATURES + TOKENS>);
    using Ring = SkippingRing<STAGES, BLOCKS>;

    struct Shared {
        union {
            Panel<FEATURES> w[STAGES];
            Panel<TOKENS> tray[GROUPS];
        };
        // The items after the last step bring the tile's part of the stream, a panel for each warpgroup's features.
        Panel<TOKENS> x[STAGES];
        Vectors vectors;
        Ring ring;
    };
    static_assert(GROUPS < STAGES && sizeof(Shared) <= SHARED_BYTES);

    const Operands& op;
    Shared& shared;
    // How many tiles lie across the stream, and this block's places in its cluster.
    const int spans = op.stream.cols / FEATURES, across = blockIdx.x % ACROSS, down = blockIdx.x / ACROSS % DOWN;
    const int span = blockIdx.x / BLOCKS % (spans / ACROSS) * ACROSS + across;
    // The tile's corner.
    const int top = (blockIdx.x / (spans * DOWN) * DOWN + down) * TOKENS, col = span * FEATURES;

    INLINE int stream_byte(int group) const { return 2 * (col + group * GROUP_FEATURES); }

    INLINE void fetch() {
        const int first_token = across * (TOKENS / ACROSS), first_feature = down * (FEATURES / DOWN);
        u32 item = 0;
#pragma unroll 1
        for (int piece = 0, first_byte = 0, left = op.steps; left > 0; first_byte += op.piece_bytes[piece++]) {
            // A piece's last panel may reach into the next piece's weights. x reads as zero there, so they add nothing.
#pragma unroll 1
            for (int byte = 0; byte < op.piece_bytes[piece]; byte += PANEL_BYTES, --left, item = Ring::next(item)) {
                const u32 stage = Ring::stage(item);
                Barrier& landed = shared.ring.produce(item, sizeof(Panel<FEATURES + TOKENS>));
                op.w.load<DOWN>(shared.w[stage].bytes[first_feature], col + first_feature, first_byte + byte, landed);
                op.x[piece].load<ACROSS>(shared.x[stage].bytes[first_token], top + first_token, byte, landed);
                if (left == STREAM_LEAD) UNROLLED(group, GROUPS) op.stream_map.prefetch(top, stream_byte(group));
            }
        }
        for (int group = 0; group < GROUPS; ++group, item = Ring::next(item)) {
            op.stream_map.load(&shared.x[Ring::stage(item)], top, stream_byte(group), shared.ring.produce(item, sizeof(Panel<TOKENS>)));
        }
        // Any sooner, the next kernel's blocks would take the multiprocessors that are left to the side stream.
        admit_next_kernel();
    }

    // Works out the `Vectors`, and empties the next launch's boards. So many `threads` share the work.
    INLINE void prepare(int thread, int threads) {
        for (int feature = thread; feature < FEATURES; feature += threads) {
            const auto value = [&](const void* vector, float absent) { return vector ? widen(static_cast<const u16*>(vector)[col + feature]) : absent; };
            const float gate = value(op.gate, 1);
            shared.vectors.gain[feature] = value(op.output_norm.weight.data, 1) * (op.tanh_gate ? tanh_fast(gate) : gate);
            shared.vectors.scale[feature] = value(op.norm.weight.data, 1) * (1 + value(op.scale, 0));
            shared.vectors.shift[feature] = value(op.shift, 0);
        }
        for (int word = blockIdx.x * threads + thread; word < 2 * BOARD_WORDS; word += gridDim.x * threads) op.next_boards[word] = {EMPTY, EMPTY};
    }

    // Leaves the tile's product in the tray.
    INLINE void multiply(int warp) {
        const Operand first_w(shared.w[0].bytes[warp / 4 * GROUP_FEATURES]), first_x(&shared.x[0]);
        // The first MMA overwrites the sums. But NVRTC 12.4 makes every MMA wait if they start undefined.
        float sums[TOKENS / 2] = {};
        Cursor at;
        const auto step = [&](bool is_first) {
            const u32 stage = Ring::stage(at.item);
            at.step(shared.ring, sums, first_w.in_stage<Panel<FEATURES>>(stage), first_x.in_stage<Panel<TOKENS>>(stage), is_first);
        };
        u16 biases[2] = {};
        if (op.bias) UNROLLED(half, 2) biases[half] = op.bias[col + 16 * warp + row_of(2 * half)];
        step(true);
#pragma unroll 1
        for (int later = 1; later < op.steps; ++later) step(false);
        finish_mmas(sums);
        // The tray takes the place of weights that another warpgroup may still be reading.
        asm volatile("bar.sync 1, %0;" ::"n"(128 * GROUPS) : "memory");
        fill_tray<true>(shared.tray, warp, sums, biases);
    }

    // The tokens that a lane helps to finish. Of each warpgroup's features, it has eight.
    struct Lane {
        // Which eight.
        int octet = threadIdx.x % SPAN_LANES;
        // The first token, counted from the tile's top. A warp has four adjacent tokens in each turn.
        int first = threadIdx.x / 32 * TURNS * TURN_ROWS + threadIdx.x % 32 / SPAN_LANES;
        // Where the tile's tokens end. The lane writes none from there on.
        int end;

        INLINE int row(int turn) const { return first + turn * TURN_ROWS; }
        INLINE Eight read(Panel<TOKENS>& panel, int turn) const { return unpack(panel.piece(min(row(turn), TOKENS - 1), octet)); }
        INLINE Eight read(const Vector& vector, int group) const { return vector.eight(group * SPAN_LANES + octet); }
    };

    INLINE void write(const Matrix& out, const Lane& lane, int turn, int group, const Eight& values) const {
        u16* to = out.bf16(top + lane.row(turn), col + 8 * lane.octet) + group * GROUP_FEATURES;
        const auto [a, b, c, d] = pack(values);
        // The compiler would make this a branch, and work the address out again within each.
        asm volatile("{ .reg .pred inside; setp.lt.s32 inside, %5, %6; @inside st.global.v4.u32 [%0], {%1, %2, %3, %4}; }"
                     ::"l"(to), "r"(a), "r"(b), "r"(c), "r"(d), "r"(lane.row(turn)), "r"(lane.end));
    }

    // The part of board `number` that has this tile's tokens.
    INLINE Board<TOKENS> board(int number, const Lane& lane) const {
        return {op.boards + number * BOARD_WORDS + top * spans, spans, lane.end};
    }

    // Takes the product from the tray through both norms and the add.
    INLINE void finish(const Lane& lane) {
        Standardizer norms[TURNS];
        if (op.output_norm.kind != Norm::NONE) {
            UNROLLED(turn, TURNS) {
                Eight output[GROUPS];
                UNROLLED(group, GROUPS) output[group] = lane.read(shared.tray[group], turn);
                board(0, lane).post(lane.row(turn), span, moments_of(output, op.output_norm));
            }
            board(0, lane).collect(norms, lane.first, op.stream.cols, op.output_norm.eps);
        }

        const auto stream_item = [&](int group) { return Ring::after(op.steps + group); };
        Eight gains[GROUPS], values[TURNS][GROUPS];
        UNROLLED(group, GROUPS) gains[group] = lane.read(shared.vectors.gain, group), shared.ring.acquire(stream_item(group));
        UNROLLED(turn, TURNS) {
            UNROLLED(group, GROUPS) {
                const Eight output = lane.read(shared.tray[group], turn);
                const Eight before = lane.read(shared.x[Ring::stage(stream_item(group))], turn);
                EACH(i) values[turn][group][i] = fmaf(norms[turn](output[i]), gains[group][i], before[i]);
            }
            board(1, lane).post(lane.row(turn), span, moments_of(values[turn], op.norm));
            // The stream is written while the moments travel.
            UNROLLED(group, GROUPS) write(op.stream, lane, turn, group, values[turn][group]);
        }
        board(1, lane).collect(norms, lane.first, op.stream.cols, op.norm.eps);

        UNROLLED(group, GROUPS) {
            const Eight scale = lane.read(shared.vectors.scale, group), shift = lane.read(shared.vectors.shift, group);
            UNROLLED(turn, TURNS) {
                Eight& x = values[turn][group];
                EACH(i) x[i] = fmaf(norms[turn](x[i]), scale[i], shift[i]);
                write(op.normed, lane, turn, group, x);
            }
        }
    }

    INLINE void run() {
        if (threadIdx.x == 0) shared.ring.init(4 * GROUPS);
        const int warp = uniform(threadIdx.x / 32);
        meet_cluster();
        await_previous_kernel();
        if (warp >= 4) multiply(warp - 4);
        else if (warp > 0) prepare(threadIdx.x - 32, 3 * 32);
        else if (is_lead_lane()) fetch();
        __syncwarp();
        __syncthreads();
        finish({.end = min(TOKENS, op.stream.rows - top)});
        // A block must not exit while the cluster's other block may still arrive at its barriers.
        meet_cluster();
    }
};

#define NORMING(GROUPS, TOKENS)                                                                                                     \
    KERNEL void __cluster_dims__(BLOCKS) __launch_bounds__(128 * (1 + GROUPS), 1) hopper_norming_##TOKENS(BY_VALUE Operands op) { \
        Layer<GROUPS, TOKENS>{op, shared_memory<Layer<GROUPS, TOKENS>::Shared>()}.run();                                            \
    }

// The cuda crate has the same list.
NORMING(3, 128)
NORMING(2, 208)
NORMING(3, 176)
