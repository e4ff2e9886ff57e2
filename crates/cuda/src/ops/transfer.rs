//! Copies between the host and the GPU.

use cudarc::driver::result;
use half::bf16;
use omni_backend::{Backend, Element, Error, PIXEL_CHANNELS, Precision, Result, Tensor};

use crate::kernels::Grid;
use crate::status::Status;
use crate::{Cuda, GpuTensor};

pub(super) fn upload(cuda: &Cuda, values: &[f32], cols: usize, precision: Precision) -> Result<GpuTensor> {
    fn send<E: Element + bytemuck::Pod>(cuda: &Cuda, values: &[f32], mut address: u64) -> Result<()> {
        let mut staging = cuda.staging()?;
        for piece in values.chunks(staging.capacity() / size_of::<E>()) {
            let convert = |out: &mut [E]| out.iter_mut().zip(piece).for_each(|(out, &value)| *out = E::from_f32(value));
            // SAFETY: the tensor below has room for all the values.
            unsafe { staging.send(address, piece.len(), convert) }?;
            address += (piece.len() * size_of::<E>()) as u64;
        }
        Ok(())
    }
    assert!(values.len().is_multiple_of(cols), "the last row is short");
    let out = cuda.empty(values.len() / cols, cols, precision)?;
    match precision {
        Precision::Model => send::<bf16>(cuda, values, out.address)?,
        Precision::Full => send::<f32>(cuda, values, out.address)?,
        Precision::Fp8 | Precision::Int8 => unreachable!("only weights arrive in 8 bits"),
    }
    Ok(out)
}

pub(super) fn download(cuda: &Cuda, x: &GpuTensor) -> Result<Vec<f32>> {
    let span = match x.precision {
        Precision::Model => fetch::<bf16>(cuda, x)?.into_iter().map(f32::from_bf16).collect(),
        Precision::Full => fetch::<f32>(cuda, x)?,
        Precision::Fp8 | Precision::Int8 => {
            let (codes, scales) = (fetch::<u8>(cuda, x)?, download(cuda, x.row_scales().expect("codes have scales"))?);
            let mut values = vec![0.0; codes.len()];
            for ((row, codes), scale) in values.chunks_mut(x.stride).zip(codes.chunks(x.stride)).zip(scales) {
                x.precision.dequantize(&codes[..x.cols()], scale, &mut row[..x.cols()]);
            }
            values
        }
    };
    Ok(span.chunks(x.stride).flat_map(|row| &row[..x.cols()]).copied().collect())
}

pub(super) fn upload_pixels(cuda: &Cuda, rgb: &[u8]) -> Result<GpuTensor> {
    let out = cuda.empty(rgb.len() / 3, PIXEL_CHANNELS, Precision::Model)?;
    let bytes = cuda.empty(1, rgb.len().div_ceil(4), Precision::Full)?;
    let mut staging = cuda.staging()?;
    let capacity = staging.capacity();
    for (piece, address) in rgb.chunks(capacity).zip((bytes.address..).step_by(capacity)) {
        // SAFETY: `bytes` has room for all the pieces.
        unsafe { staging.send(address, piece.len(), |out: &mut [u8]| out.copy_from_slice(piece)) }?;
    }
    // SAFETY: `bytes` has three bytes for each row of `out`, and there is a thread for each row.
    unsafe { cuda.launch("from_pixels", Grid::covering(out.rows()), &[&out.view()?, &bytes.unaligned_view()]) }?;
    Ok(out)
}

pub(super) fn pixels(cuda: &Cuda, x: &GpuTensor, rgb: &mut [u8]) -> Result<()> {
    const FLAG: usize = 4;
    assert_eq!(rgb.len(), 3 * x.rows(), "the pixels do not fit");
    let flag_at = rgb.len().next_multiple_of(FLAG);
    let out = cuda.empty(1, flag_at / FLAG + 1, Precision::Full)?;
    // SAFETY: `out` has room for the flag and the pixels, and there is a thread for each pixel.
    unsafe {
        result::memset_d8_async(out.address + flag_at as u64, 0, FLAG, cuda.gpu.raw_stream()?)
            .or_fail("clearing a flag")?;
        cuda.launch("pixels", Grid::covering(x.rows()), &[&out.unaligned_view(), &x.bf16(x.rows(), x.cols())?])?;
    }
    let mut flag = [0u8; FLAG];
    // SAFETY: both lie within `out`.
    unsafe {
        fetch_into(cuda, out.address + flag_at as u64, &mut flag).and_then(|()| fetch_into(cuda, out.address, rgb))
    }?;
    if flag == [0; FLAG] { Ok(()) } else { Err(Error::NotFinite) }
}

/// Copies to the host all the memory from the first value of `x` to its last. Waits for the GPU.
fn fetch<E: bytemuck::Pod>(cuda: &Cuda, x: &GpuTensor) -> Result<Vec<E>> {
    let mut values = bytemuck::zeroed_vec(x.span() / size_of::<E>());
    // SAFETY: the span lies within the tensor's memory.
    unsafe { fetch_into(cuda, x.address, &mut values) }.map(|()| values)
}

/// Fills `values` from the GPU's memory. Waits for the GPU.
///
/// # Safety
/// `address` must have as many.
unsafe fn fetch_into<E: bytemuck::Pod>(cuda: &Cuda, address: u64, values: &mut [E]) -> Result<()> {
    // A copy to pageable memory would wait too, but inside the driver, where it holds up other threads' fences.
    cuda.gpu.streams.synchronize()?;
    // SAFETY: the caller vouches for the address, and the copy ends before `values` can be used or dropped.
    unsafe { result::memcpy_dtoh_async(values, address, cuda.gpu.raw_stream()?) }.or_fail("running the model")?;
    cuda.gpu.streams.synchronize()
}
