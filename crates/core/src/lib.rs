//! Plain types that every layer shares. Nothing here does I/O.

mod cache;
mod device;
mod image;
mod job;
mod model;
mod parallel;
mod rank;
mod round;
mod shape;

pub use cache::cache_folder;
pub use device::Device;
pub use image::{Image, Size};
pub use job::{Generator, Guidance, Job, JobId};
pub use model::{Defaults, GuidanceKind, LoadFormat, ModelInfo, Quantization};
pub use parallel::DiffusionParallelConfig;
pub use rank::RankId;
pub use round::{Report, Round};
pub use shape::ModelShape;
