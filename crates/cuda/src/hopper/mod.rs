//! The host's side of the kernels in `kernels/hopper`. Each keeps one block on every multiprocessor.

mod attention;
mod swiglu;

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

/// Mirrors `TensorMap` in `kernels/hopper/pipeline.cuh`: `x`, which is not empty, in panels of `rows` rows.
fn tensor_map(x: &GpuTensor, rows: usize) -> Result<sys::CUtensorMap> {
    let (mut map, size) = (sys::CUtensorMap { opaque: [0; 16] }, value_bytes(x.precision));
    // SAFETY: each array has an entry for each of the two dimensions, or for the outer one's stride.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2,
            x.address as _,
            [(x.cols() * size) as u64, x.rows() as u64].as_ptr(),
            [(x.stride * size) as u64].as_ptr(),
            [PANEL_BYTES as u32, rows as u32].as_ptr(),
            [1, 1].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .or_fail("describing a matrix")?;
    Ok(map)
}
