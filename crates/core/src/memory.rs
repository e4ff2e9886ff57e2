//! How much of its device's memory a rank may use, and how a model fits into it.

use serde::{Deserialize, Serialize};

use crate::{ModelInfo, Size, Workload};

/// The user's settings for each rank's memory.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemorySettings {
    /// The most bytes that a rank may hold.
    pub cap_bytes: Option<u64>,
    /// The same, as a share of a GPU's memory.
    pub utilization: Option<f64>,
    /// Whether weights that do not fit are streamed from host memory. Otherwise the model is refused.
    pub offload: bool,
    /// The largest image to keep room for, if the default size is not enough.
    pub reserve: Option<Size>,
    /// The size of a request that gives none, if it is larger than the model's. A rank that cannot keep room for it starts
    /// all the same, since other requests can be served.
    pub larger_default: Option<Size>,
    /// The references to keep room for beside it, if the model takes any.
    pub references: usize,
    /// The [matrices of a step cache](crate::Workload::cache_matrices) to keep room for.
    pub cache_matrices: u64,
}

impl Default for MemorySettings {
    fn default() -> Self {
        Self {
            cap_bytes: None,
            utilization: None,
            offload: true,
            reserve: None,
            larger_default: None,
            references: 1,
            cache_matrices: 0,
        }
    }
}

impl MemorySettings {
    /// The most bytes that the settings allow a rank, on a device that has `total_bytes` if it is a GPU.
    pub fn cap(&self, total_bytes: Option<u64>) -> u64 {
        let share = self.utilization.zip(total_bytes).map(|(share, total)| (share * total as f64) as u64);
        self.cap_bytes.into_iter().chain(share).min().unwrap_or(u64::MAX)
    }

    /// The same settings, for requests that have this `size` unless they give another.
    pub fn with_default_size(self, size: Size, model: &ModelInfo) -> Self {
        Self { larger_default: (size.pixels() > model.defaults.size.pixels()).then_some(size), ..self }
    }

    /// The largest job that a rank keeps room for, apart from its adapters.
    pub fn reserved_job(&self, model: &ModelInfo) -> Workload {
        let size = self.reserve.or(self.larger_default).unwrap_or(model.defaults.size);
        let uncached = Workload::required(model, size, self.references);
        Workload { cache_matrices: self.cache_matrices, ..uncached }
    }
}

/// How one rank's share of a model fits into the memory that it may use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Fit {
    /// Whether it fits.
    pub fits: bool,
    /// Whether the layout is adaptive, and the rank can draw an image of the default size by itself.
    pub fits_solo: bool,
    /// The rank's peak memory. If the model does not fit, this is the least that would do.
    pub bytes: u64,
    /// The weights that are not resident.
    pub streamed: Streamed,
}

/// The bytes of the weights that are copied from the host each time they are needed.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Streamed {
    /// Modulation, for a schedule that is not in the cache.
    pub per_schedule: u64,
    /// The text encoder, and the denoiser's layers that read a prompt once.
    pub per_prompt: u64,
    /// The denoiser's other layers. Their copies overlap the arithmetic.
    pub per_pass: u64,
}

impl Streamed {
    /// The host memory that they take.
    pub fn total(&self) -> u64 {
        self.per_schedule + self.per_prompt + self.per_pass
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lower_of_the_two_caps_holds() {
        let both = MemorySettings { cap_bytes: Some(60), utilization: Some(0.5), ..MemorySettings::default() };
        assert_eq!([Some(100), Some(200), None].map(|total| both.cap(total)), [50, 60, 60]);
        assert_eq!(MemorySettings::default().cap(Some(100)), u64::MAX);
    }
}
