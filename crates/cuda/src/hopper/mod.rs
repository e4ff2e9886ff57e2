//! The host's side of the kernels in `kernels/hopper`. The GEMM and attention kernels are persistent: they keep one
//! thread block on every multiprocessor.

mod attention;
mod conv;
mod linear;
mod lots;
mod norming_linear;
mod quantized_attention;
mod segments;
mod short_linear;
mod shrink;
mod tiles;
mod transposed_linear;

use std::cell::Cell;

use cudarc::driver::{result, sys};
use omni_backend::{Result, Tensor};

pub(crate) use self::linear::{Finish, MOST_UPDATES, linear_tiling};
pub(crate) use self::norming_linear::{MOST_NORMING_PIECES, NormingKernel};
pub(crate) use self::segments::Segments;
pub(crate) use self::short_linear::MOST_SHORT_ROWS;
pub(crate) use self::tiles::{QUERIES as GROUP_QUERIES, Results, TILE_QUERIES};
pub(crate) use self::transposed_linear::{TransposedJob, TransposedKind, TransposedTiling};
use crate::GpuTensor;
use crate::gpu::Gpu;
use crate::kernels::Grid;
use crate::memory::Allocation;
use crate::status::Status;
use crate::tensor::value_bytes;

/// All the shared memory of a multiprocessor, as in `kernels/hopper/pipeline.cuh`.
pub(crate) const SHARED_BYTES: usize = 227 << 10;
/// The width of a panel, which is the box that one TMA copy brings into shared memory.
const PANEL_BYTES: usize = 128;
const WARP: usize = 32;
const WARPGROUP: usize = 128;
/// A cluster lies within one of so many groups of multiprocessors.
const GROUPS_OF_MULTIPROCESSORS: usize = 8;
/// The most dimensions of a tensor map here, which an image has: channels, columns and rows.
const DIMENSIONS: usize = 3;

/// TMA's name for a kind of value, and the value's bytes.
type Unit = (sys::CUtensorMapDataType, usize);
const BYTE: Unit = (sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8, 1);
const BF16: Unit = (sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 2);

pub(crate) struct Hopper {
    multiprocessors: usize,
    /// The counter from which attention's thread blocks take their next tile.
    counter: Allocation,
    /// Where those thread blocks hand each other the sums of tiles that are in [`lots`].
    handovers: Allocation,
    /// Where the norming GEMM's thread blocks post their rows' moments, and which half of that its next launch is to use.
    boards: Allocation,
    board_turn: Cell<usize>,
}

impl Hopper {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let filled = |bytes: usize, byte: u8| -> Result<_> {
            let room = Allocation::separate(gpu, bytes)?;
            // SAFETY: the allocation has that many bytes.
            unsafe { result::memset_d8_async(room.address, byte, room.bytes, gpu.raw_stream()?) }
                .or_fail("starting")?;
            Ok(room)
        };
        let (counter, handovers) = (filled(size_of::<u32>(), 0)?, filled(lots::HANDOVER_BYTES, !0)?);
        let boards = filled(norming_linear::BOARD_BYTES, !0)?;
        Ok(Self { multiprocessors: gpu.multiprocessors, counter, handovers, boards, board_turn: Cell::new(0) })
    }
}

/// The multiprocessors that a GEMM can count on. Each of its thread blocks has a fixed share of the tiles, so one that waited for
/// NCCL would delay them all.
#[derive(Clone, Copy)]
pub(crate) struct Multiprocessors {
    pub free: usize,
    /// Those of them that can run clusters of two thread blocks.
    pub paired: usize,
    /// NCCL's multiprocessors, if the GEMM is [staggered](omni_backend::Backend::staggers_projections). It gets those when the
    /// exchange ends, while the GEMM before it still has the others.
    pub with_head_start: usize,
}

impl Multiprocessors {
    /// Those for the work that is enqueued next.
    pub fn of(gpu: &Gpu) -> Self {
        Self::new(gpu.multiprocessors, gpu.free_multiprocessors(), gpu.streams.is_minor())
    }

    /// The same for a GEMM whose clusters may take all the free ones. The first of two staggered projections starts before NCCL and
    /// leaves it the multiprocessors that fit no cluster, and the second takes over from both.
    pub fn all_paired(self) -> Self {
        Self { paired: self.free.max(2) / 2 * 2, ..self }
    }

    /// So many `free` ones, of `all`.
    pub fn new(all: usize, free: usize, is_staggered: bool) -> Self {
        // NCCL may leave an odd multiprocessor in each group.
        let odd = (all - free).min(GROUPS_OF_MULTIPROCESSORS);
        let paired = (free.saturating_sub(odd) / 2).max(1) * 2;
        Self { free, paired, with_head_start: if is_staggered { all - free } else { 0 } }
    }
}

/// Thread blocks with one warpgroup that copies, and `groups` warpgroups that compute.
fn grid(blocks: usize, groups: usize) -> Grid {
    Grid { shared_bytes: SHARED_BYTES, ..Grid::new(blocks, (1 + groups) * WARPGROUP).early() }
}

/// How TMA is to read `x`, which is not empty, in panels of `rows` rows.
fn tensor_map(x: &GpuTensor, rows: usize) -> Result<sys::CUtensorMap> {
    map_of(x, BYTE, &[(x.rows(), rows)])
}

/// How TMA is to write `out`, or add to it, in panels of `rows` rows.
fn result_map(out: &GpuTensor, rows: usize) -> Result<sys::CUtensorMap> {
    map_of(out, BF16, &[(out.rows(), rows)])
}

/// The map that counts the columns of `x` in a `unit`, and takes its rows as a grid. Each of the `axes`, fastest first, is the
/// grid's length and a panel's.
fn map_of(x: &GpuTensor, (kind, bytes): Unit, axes: &[(usize, usize)]) -> Result<sys::CUtensorMap> {
    let (mut map, size) = (sys::CUtensorMap { opaque: [0; 16] }, value_bytes(x.precision));
    let mut lengths = [(x.cols() * size / bytes) as u64; DIMENSIONS];
    let mut panel = [(PANEL_BYTES / bytes) as u32; DIMENSIONS];
    let mut strides = [(x.stride * size) as u64; DIMENSIONS];
    for (axis, &(length, taken)) in (1..).zip(axes) {
        (lengths[axis], panel[axis], strides[axis]) = (length as u64, taken as u32, strides[axis - 1] * length as u64);
    }
    // SAFETY: each list has an entry for every dimension.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            kind,
            1 + axes.len() as u32,
            x.address as _,
            lengths.as_ptr(),
            strides.as_ptr(),
            panel.as_ptr(),
            [1; DIMENSIONS].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            // A load also brings the next panel along the row into L2, which is the one that is read next.
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .or_fail("describing a matrix")?;
    Ok(map)
}
