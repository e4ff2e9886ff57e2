//! Operations on feature maps, apart from convolutions: `kernels/group_norm.cu` and `kernels/resample.cu`.

use omni_backend::{Backend, FeatureMap, GroupNorm, Patches, Posterior, Precision, Result, Tensor};

use super::elementwise::eight_each;
use crate::kernels::{Argument, Grid};
use crate::routes::check_group_norm;
use crate::{Cuda, GpuTensor};

type Map = FeatureMap<GpuTensor>;

pub(super) fn unpatchify(cuda: &Cuda, x: &GpuTensor, patches: Patches, scale: f32, shift: f32) -> Result<Map> {
    let Patches { rows, cols, side } = patches;
    assert!(x.rows() == patches.count() && x.cols().is_multiple_of(side * side), "the patches do not fit");
    let (height, width) = (rows * side, cols * side);
    let values = cuda.empty(height * width, x.cols() / (side * side), Precision::Model)?;
    let arguments: [&dyn Argument; 6] = [&values.view()?, &x.view()?, &(cols as i32), &(side as i32), &scale, &shift];
    // SAFETY: the two hold the same values.
    unsafe { cuda.launch("unpatchify", eight_each(x), &arguments) }?;
    Ok(FeatureMap { values, height, width })
}

pub(super) fn posterior(
    cuda: &Cuda,
    x: &GpuTensor,
    patches: Patches,
    affine: &GpuTensor,
) -> Result<Posterior<GpuTensor>> {
    let (Patches { cols, side, .. }, channels) = (patches, affine.cols());
    assert_eq!(affine.rows(), 2, "an affine map has scales and shifts");
    let tokens = || cuda.empty(patches.count(), side * side * channels, Precision::Full);
    let (mean, deviation) = (tokens()?, tokens()?);
    let x = x.bf16(patches.count() * side * side, 2 * channels)?;
    let arguments: [&dyn Argument; 6] =
        [&mean.view()?, &deviation.view()?, &x, &affine.view()?, &(cols as i32), &(side as i32)];
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch("posterior", eight_each(&mean), &arguments) }?;
    Ok(Posterior { mean, deviation })
}

pub(super) fn upsample(cuda: &Cuda, x: &Map) -> Result<Map> {
    let (height, width, channels) = (2 * x.height, 2 * x.width, x.values.cols());
    let values = cuda.empty(height * width, channels, Precision::Model)?;
    let arguments: [&dyn Argument; 3] =
        [&values.view()?, &x.values.bf16(x.height * x.width, channels)?, &(x.width as i32)];
    // SAFETY: the output has four pixels for each of the input's.
    unsafe { cuda.launch("upsample", eight_each(&x.values), &arguments) }?;
    Ok(FeatureMap { values, height, width })
}

/// Blocks of about 256 threads, each on eight channels, and just enough of them to fill the GPU.
fn over_pixels(cuda: &Cuda, x: &GpuTensor) -> Result<Grid> {
    let channels = x.cols();
    check_group_norm(channels)?;
    x.bf16(x.rows(), channels)?;
    let threads = [channels / 8, 2048 / channels];
    Ok(Grid { threads, ..Grid::new(x.rows().div_ceil(threads[1]).clamp(1, 4 * cuda.gpu.multiprocessors), 0).early() })
}

pub(super) fn moments(cuda: &Cuda, x: &GpuTensor, pixels: usize) -> Result<GpuTensor> {
    let grid = Grid { shared_bytes: 64 * 256, ..over_pixels(cuda, x)? };
    let partials = cuda.empty(grid.blocks[0], 2 * x.cols(), Precision::Full)?;
    let moments = cuda.empty(2, x.cols(), Precision::Full)?;
    // SAFETY: `partials` has a row for each block of the first launch, and eight columns for each block of the second.
    unsafe {
        cuda.launch("channel_sums", grid, &[&partials.view()?, &x.view()?])?;
        let grid = Grid::new(partials.cols() / 8, 256).early();
        cuda.launch("moments", grid, &[&moments.view()?, &partials.view()?, &(pixels as f32)])?;
    }
    Ok(moments)
}

pub(super) fn group_norm(
    cuda: &Cuda,
    x: &GpuTensor,
    moments: &GpuTensor,
    norm: &GroupNorm<GpuTensor>,
) -> Result<GpuTensor> {
    let channels = x.cols();
    assert_eq!(
        (moments.precision, moments.rows(), moments.cols()),
        (Precision::Full, 2, channels),
        "misshapen moments"
    );
    assert!(channels.is_multiple_of(norm.groups), "the groups do not divide the channels");
    let out = cuda.empty(x.rows(), channels, Precision::Model)?;
    let arguments: [&dyn Argument; 8] = [
        &out.view()?,
        &x.view()?,
        &moments.view()?,
        &norm.weight.bf16(1, channels)?,
        &norm.bias.bf16(1, channels)?,
        &(norm.groups as i32),
        &norm.eps,
        &i32::from(norm.silu),
    ];
    let grid = Grid { shared_bytes: 8 * norm.groups, ..over_pixels(cuda, x)? };
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch("group_norm", grid, &arguments) }?;
    Ok(out)
}

pub(super) fn pixel_norm(cuda: &Cuda, x: &GpuTensor, weight: &GpuTensor, silu: bool) -> Result<GpuTensor> {
    let (pixels, channels) = (x.rows(), x.cols());
    let out = cuda.empty(pixels, channels, Precision::Model)?;
    let lanes = (channels / 24).next_power_of_two().min(32);
    let arguments: [&dyn Argument; 5] =
        [&out.view()?, &x.bf16(pixels, channels)?, &weight.bf16(1, channels)?, &(lanes as i32), &i32::from(silu)];
    // SAFETY: every shape was checked above.
    unsafe { cuda.launch("pixel_norm", Grid::covering(pixels * lanes), &arguments) }?;
    Ok(out)
}
