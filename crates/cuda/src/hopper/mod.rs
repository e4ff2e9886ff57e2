//! The host's side of the kernels in `kernels/hopper`. Those that multiply keep one block on every multiprocessor.

mod attention;
mod conv;
mod quantized_attention;
mod swiglu;
mod tiles;

use cudarc::driver::{result, sys};
use omni_backend::{Result, Tensor};

use crate::GpuTensor;
use crate::gpu::Gpu;
use crate::kernels::Grid;
use crate::memory::Block;
use crate::status::Status;
use crate::tensor::value_bytes;

/// All that a multiprocessor has, as in `kernels/hopper/pipeline.cuh`.
pub(crate) const SHARED_BYTES: usize = 227 << 10;
/// The width of a panel in shared memory.
const PANEL_BYTES: usize = 128;
const WARPGROUP: usize = 128;
/// The most that a tensor map has here, which are those of an image.
const DIMENSIONS: usize = 3;

pub(crate) struct Hopper {
    multiprocessors: usize,
    /// From which attention's blocks draw their tiles.
    counter: Block,
}

impl Hopper {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let counter = Block::separate(gpu, size_of::<u32>())?;
        // SAFETY: the block has that many bytes.
        unsafe { result::memset_d8_async(counter.address, 0, counter.bytes, gpu.raw_stream()) }.or_fail("starting")?;
        Ok(Self { multiprocessors: gpu.multiprocessors, counter })
    }
}

/// A warpgroup that copies, and `groups` that compute.
fn grid(blocks: usize, groups: usize) -> Grid {
    Grid { shared_bytes: SHARED_BYTES, ..Grid::new(blocks, (1 + groups) * WARPGROUP).early() }
}

/// How TMA is to read `x`, which is not empty, in panels of `rows` rows.
fn tensor_map(x: &GpuTensor, rows: usize) -> Result<sys::CUtensorMap> {
    map_of(x, &[(x.rows(), rows)])
}

/// The same with its rows taken as a grid. Each of the `axes`, fastest first, is a length and how much of it a panel has.
fn map_of(x: &GpuTensor, axes: &[(usize, usize)]) -> Result<sys::CUtensorMap> {
    let (mut map, size) = (sys::CUtensorMap { opaque: [0; 16] }, value_bytes(x.precision));
    let (mut lengths, mut panel) = ([(x.cols() * size) as u64; DIMENSIONS], [PANEL_BYTES as u32; DIMENSIONS]);
    let mut strides = [(x.stride * size) as u64; DIMENSIONS];
    for (axis, &(length, taken)) in (1..).zip(axes) {
        (lengths[axis], panel[axis], strides[axis]) = (length as u64, taken as u32, strides[axis - 1] * length as u64);
    }
    // SAFETY: each list has an entry for every dimension.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            1 + axes.len() as u32,
            x.address as _,
            lengths.as_ptr(),
            strides.as_ptr(),
            panel.as_ptr(),
            [1; DIMENSIONS].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .or_fail("describing a matrix")?;
    Ok(map)
}
