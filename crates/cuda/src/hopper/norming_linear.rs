//! Launching `kernels/hopper/norming_linear.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{NormingLinear, Result, Tensor};

use super::transposed_linear::GROUP_FEATURES;
use super::{Hopper, PANEL_BYTES, grid, tensor_map};
use crate::kernels::Argument;
use crate::ops::NormArgs;
use crate::tensor::View;
use crate::{Cuda, GpuTensor};

/// The most pieces that the input may be in.
pub(crate) const MOST_NORMING_PIECES: usize = 8;
/// The most tiles across the stream.
const MOST_SPANS: usize = 24;
/// The words of a board in `kernels/hopper/moments.cuh`, which needs one for each token of each tile.
const BOARD_WORDS: usize = 132 * 208;
/// A launch has a board for each of its two norms.
const LAUNCH_BYTES: usize = 2 * BOARD_WORDS * size_of::<u64>();
/// Launches take turns with two pairs of boards.
pub(super) const BOARD_BYTES: usize = 2 * LAUNCH_BYTES;

/// One of the kernel's variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct NormingKernel {
    /// The warpgroups that multiply.
    groups: usize,
    pub tokens: usize,
}

impl NormingKernel {
    /// From the smallest tile to the largest.
    pub const ALL: [Self; 3] =
        [Self { groups: 3, tokens: 128 }, Self { groups: 2, tokens: 208 }, Self { groups: 3, tokens: 176 }];

    fn features(self) -> usize {
        self.groups * GROUP_FEATURES
    }

    /// A cluster's tiles across and down. They have the larger operand in common.
    fn cluster(self) -> [usize; 2] {
        if self.tokens > self.features() { [2, 1] } else { [1, 2] }
    }

    /// The results in a tile.
    pub fn area(self) -> usize {
        self.tokens * self.features()
    }

    /// The thread blocks that cover so many `rows` and `outputs`, if whole clusters can.
    pub fn blocks(self, rows: usize, outputs: usize) -> Option<usize> {
        let (spans, bands, [across, down]) = (outputs / self.features(), rows.div_ceil(self.tokens), self.cluster());
        let fills_clusters = outputs.is_multiple_of(across * self.features()) && bands.is_multiple_of(down);
        let fits_board = spans <= MOST_SPANS && spans * bands * self.tokens <= BOARD_WORDS;
        (fills_clusters && fits_board).then_some(spans * bands)
    }
}

/// Mirrors `Operands` in the kernel.
#[repr(C, align(128))]
struct NormingOperands {
    x: [CUtensorMap; MOST_NORMING_PIECES],
    w: CUtensorMap,
    stream_map: CUtensorMap,
    piece_bytes: [i32; MOST_NORMING_PIECES],
    steps: i32,
    tanh_gate: i32,
    stream: View,
    normed: View,
    output_norm: NormArgs,
    norm: NormArgs,
    /// The bias, the gate, the scale and the shift.
    vectors: [u64; 4],
    boards: [u64; 2],
}

impl Argument for NormingOperands {}

impl Hopper {
    /// Runs `op` with the `kernel` that the [routes](crate::routes) gave for it, and writes its result to `normed`. Launches share the
    /// boards, so they must all go to one stream.
    pub fn norming_linear(
        &self,
        cuda: &Cuda,
        normed: &GpuTensor,
        op: &NormingLinear<'_, GpuTensor>,
        kernel: NormingKernel,
    ) -> Result<()> {
        let &NormingLinear { stream, pieces, layer, output_norm, gate, norm, modulation } = op;
        let (rows, inputs, outputs) = (stream.rows(), pieces.iter().map(Tensor::cols).sum(), stream.cols());
        let (NormingKernel { groups, tokens }, [across, down]) = (kernel, kernel.cluster());
        let blocks = kernel.blocks(rows, outputs).expect("the kernel does not fit the layer");
        layer.weight.bf16(outputs, inputs)?;

        let w = tensor_map(&layer.weight, kernel.features() / down)?;
        let (mut x, mut piece_bytes) = ([w; MOST_NORMING_PIECES], [0; MOST_NORMING_PIECES]);
        for (index, piece) in pieces.iter().enumerate() {
            piece.bf16(rows, piece.cols())?;
            (x[index], piece_bytes[index]) = (tensor_map(piece, tokens / across)?, piece.cols() * size_of::<u16>());
        }
        let address =
            |vector: Option<&GpuTensor>| vector.map_or(Ok(0), |own| own.bf16(1, outputs).map(|_| own.address));
        let turn = self.board_turn.get();
        let operands = NormingOperands {
            x,
            w,
            stream_map: tensor_map(stream, tokens)?,
            piece_bytes: piece_bytes.map(|bytes| bytes as i32),
            steps: piece_bytes.iter().map(|bytes| bytes.div_ceil(PANEL_BYTES) as i32).sum(),
            tanh_gate: gate.is_some_and(|gate| gate.tanh).into(),
            stream: stream.bf16(rows, outputs)?,
            normed: normed.bf16(rows, outputs)?,
            output_norm: NormArgs::new(output_norm, outputs)?,
            norm: NormArgs::new(Some(norm), outputs)?,
            vectors: [
                address(layer.bias.as_ref().map(|bias| bias.reshape(outputs)).as_ref())?,
                address(gate.map(|gate| &gate.values))?,
                address(modulation.map(|by| &by.scale))?,
                address(modulation.and_then(|by| by.shift.as_ref()))?,
            ],
            boards: [turn, 1 - turn].map(|pair| self.boards.address + (pair * LAUNCH_BYTES) as u64),
        };
        let name = format!("hopper_norming_{tokens}");
        cuda.timed(format_args!("norming gemm {rows} x {inputs} -> {outputs}"), 2 * rows * inputs * outputs, || {
            // SAFETY: every shape was checked above.
            unsafe { cuda.launch_untimed(&name, grid(blocks, groups), &[&operands]) }?;
            self.board_turn.set(1 - turn);
            Ok(())
        })
    }
}
