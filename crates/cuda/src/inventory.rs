//! The GPUs that a launch may use, as its layout is chosen by them.

use cudarc::driver;
use omni_backend::Result;

use crate::diagnose::driver_version;
use crate::gpu::{ADA, HOPPER};
use crate::status::Status;

/// A GPU, as far as choosing a layout goes.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct GpuInfo {
    /// For messages.
    pub name: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// A cautious rate to the next GPU, each way.
    pub link_bytes_per_second: f64,
    /// Whether it can multiply in FP8.
    pub has_fp8: bool,
    /// Whether it can attend in 8 bits.
    pub is_hopper: bool,
}

/// The visible GPUs. Loads the driver, but opens none of them.
pub fn inventory() -> Result<Vec<GpuInfo>> {
    use driver::result::device;
    const NVLINK: f64 = 300e9;
    const PCIE: f64 = 20e9;
    let doing = "listing the GPUs";
    driver_version()?;
    let count = driver::CudaContext::device_count().or_fail(doing)?;
    let describe = |ordinal| {
        let (own, next) = (device::get(ordinal).or_fail(doing)?, device::get((ordinal + 1) % count).or_fail(doing)?);
        // Between GPUs, only NVLink carries atomic operations.
        let (atomics, mut has_them) =
            (driver::sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, 0);
        if own != next {
            // SAFETY: both devices exist, and the pointer is to a live integer.
            unsafe { driver::sys::cuDeviceGetP2PAttribute(&mut has_them, atomics, own, next) }.or_fail(doing)?;
        }
        // SAFETY: the device exists.
        let attribute = |which| unsafe { device::get_attribute(own, which) }.or_fail(doing);
        let major = attribute(driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
        let minor = attribute(driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        Ok(GpuInfo {
            name: device::get_name(own).or_fail(doing)?,
            // SAFETY: the device exists.
            memory_bytes: unsafe { device::total_mem(own) }.or_fail(doing)? as u64,
            link_bytes_per_second: if has_them == 0 { PCIE } else { NVLINK },
            has_fp8: (major, minor) >= ADA,
            is_hopper: (major, minor) == HOPPER,
        })
    };
    (0..count).map(describe).collect()
}
