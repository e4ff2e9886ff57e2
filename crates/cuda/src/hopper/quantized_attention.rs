//! Launching `kernels/hopper/quantize_heads.cu`, and then `quantized_attention.cu`.

use cudarc::driver::sys::CUtensorMap;
use omni_backend::{Attention, Backend, Packing, Precision, QkNormRope, Result, RopePairs, Tensor};

use super::tiles::{QUERIES, Results, SIZE, Tiling, Work};
use super::{Hopper, tensor_map};
use crate::kernels::{Argument, Grid};
use crate::tensor::{ScalesView, Starts, View};
use crate::{Cuda, GpuTensor};

/// The tokens, size and alignment of `KeyBlock` in `kernels/hopper/key_block.cuh`.
const KEYS: usize = 128;
const BLOCK_BYTES: usize = 34 << 10;
const BLOCK_ALIGNMENT: usize = 1024;
/// The most keys that `centre_keys` samples from a sequence.
const SAMPLES: usize = 64;

/// Mirrors `KeyBlocks` in `key_block.cuh`.
#[derive(Clone, Copy)]
#[repr(C)]
struct KeyBlocks {
    data: u64,
    slots: i32,
}

/// Mirrors `Input` in `quantize_heads.cu`.
#[repr(C)]
struct Input(View, ScalesView);

/// Mirrors `Operands` in `quantize_heads.cu`.
#[repr(C)]
struct QuantizeOperands {
    inputs: [Input; 3],
    norm_weights: View,
    rotations: View,
    queries: Starts,
    keys: Starts,
    query_int8: u64,
    query_absmax: u64,
    query_shift: u64,
    centres: u64,
    blocks: KeyBlocks,
    eps: f32,
}

/// Mirrors `Operands` in `quantized_attention.cu`.
#[repr(C)]
struct QuantizedOperands {
    q: CUtensorMap,
    query_absmax: u64,
    query_shift: u64,
    blocks: KeyBlocks,
    work: Work,
}

impl Argument for QuantizeOperands {}
impl Argument for QuantizedOperands {}

/// Attention's operands in 8 bits. The tensors are only memory: their precisions mean nothing.
pub(crate) struct QuantizedHeads {
    query_int8: GpuTensor,
    query_absmax: GpuTensor,
    /// What centring the keys takes from each query's scores. Only the log-sum-exp needs it.
    query_shift: Option<GpuTensor>,
    blocks: KeyBlocks,
    _blocks: GpuTensor,
}

fn address_or_null(x: Option<&GpuTensor>) -> u64 {
    x.map_or(0, |x| x.address)
}

/// How many key blocks a head needs room for. Each sequence starts at the slot that `KeyBlocks::first_slot` gives.
fn slots(packing: &Packing) -> usize {
    let ends =
        packing.sequences().enumerate().map(|(index, rows)| rows.start / KEYS + index + rows.len().div_ceil(KEYS));
    ends.max().unwrap_or(0)
}

impl Hopper {
    /// For heads of 128, with a key head for each query head.
    pub fn quantize_heads(
        &self,
        cuda: &Cuda,
        op: &Attention<'_, GpuTensor>,
        rope: Option<&QkNormRope<'_, GpuTensor>>,
        for_log_sum_exp: bool,
    ) -> Result<QuantizedHeads> {
        let (rows, width, key_slots) = (op.queries.rows(), op.q.cols(), slots(op.keys));
        let (heads, key_rows) = (width / SIZE, op.keys.rows());
        if let Some(QkNormRope { rotations, pairs, .. }) = rope {
            let found = (rotations.rows(), rotations.cols(), rotations.precision, key_rows, *pairs);
            assert_eq!(found, (rows, SIZE, Precision::Full, rows, RopePairs::Adjacent), "the rotations do not fit");
        }
        let memory = |rows, row_bytes: usize| cuda.empty(rows, row_bytes / size_of::<f32>(), Precision::Full);
        let (query_int8, query_absmax) = (memory(rows, width)?, cuda.empty(heads, rows, Precision::Full)?);
        let query_shift = for_log_sum_exp.then(|| cuda.empty(heads, rows, Precision::Full)).transpose()?;
        let sequences = op.keys.sequences().len();
        let centres = cuda.empty(heads * sequences, SIZE, Precision::Full)?;
        let room = memory(1, heads * key_slots * BLOCK_BYTES + BLOCK_ALIGNMENT)?;
        let blocks = KeyBlocks { data: room.address.next_multiple_of(BLOCK_ALIGNMENT as u64), slots: key_slots as i32 };
        let input = |x: &GpuTensor, rows| x.unscaled(rows, width).map(|(values, scales)| Input(values, scales));
        let operands = QuantizeOperands {
            inputs: [input(&op.q, rows)?, input(&op.k, key_rows)?, input(&op.v, key_rows)?],
            norm_weights: View::optional(rope.and_then(|rope| rope.weights), 2, SIZE)?,
            rotations: rope.map(|rope| rope.rotations.view()).transpose()?.unwrap_or_default(),
            queries: Starts::new(op.queries, rows),
            keys: Starts::new(op.keys, key_rows),
            query_int8: query_int8.address,
            query_absmax: query_absmax.address,
            query_shift: address_or_null(query_shift.as_ref()),
            centres: centres.address,
            blocks,
            eps: rope.map_or(0.0, |rope| rope.eps),
        };
        let grid = Grid { blocks: [heads, key_slots.max(slots(op.queries)), 1], ..Grid::new(0, 4 * KEYS).early() };
        let centring = Grid { blocks: [heads, sequences, 1], ..Grid::new(0, 4 * SAMPLES).early() };
        // SAFETY: every shape was checked above.
        unsafe {
            cuda.launch("centre_keys", centring, &[&operands])?;
            cuda.launch("quantize_heads", grid, &[&operands])?;
        }
        Ok(QuantizedHeads { query_int8, query_absmax, query_shift, blocks, _blocks: room })
    }

    /// For `heads` that were made from `op`, which has some queries.
    pub fn attend_quantized(
        &self,
        cuda: &Cuda,
        op: &Attention<'_, GpuTensor>,
        heads: &QuantizedHeads,
        results: Results<'_>,
    ) -> Result<()> {
        assert_eq!(results.log_sum_exp.is_some(), heads.query_shift.is_some(), "the heads were made for other results");
        let tiling = Tiling::best(op.queries, op.q.cols() / SIZE, cuda.gpu.free_multiprocessors());
        let (work, grid) = self.schedule(&cuda.gpu, op, results, &tiling, tiling.tiles())?;
        let (q, query_absmax) = (tensor_map(&heads.query_int8, QUERIES)?, heads.query_absmax.address);
        let query_shift = address_or_null(heads.query_shift.as_ref());
        let operands = QuantizedOperands { q, query_absmax, query_shift, blocks: heads.blocks, work };
        // SAFETY: `quantize_heads` checked every shape.
        unsafe { cuda.launch_untimed("hopper_quantized_attention", grid, &[&operands]) }
    }
}
