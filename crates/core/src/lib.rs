//! Plain types that every layer shares. Nothing here does I/O.

mod adapter;
mod cache;
mod device;
mod footprint;
mod image;
mod image_use;
mod input;
mod job;
mod memory;
mod model;
mod parallel;
mod quantization;
mod rank;
pub mod request;
mod round;
mod step_cache;
mod units;
mod work;

pub use adapter::{Adapter, AdapterId, AdapterLoad, AdapterRoom, AdapterSource, AdapterUse, ScaledAdapter};
pub use cache::cache_folder;
pub use device::Device;
pub use footprint::{Footprint, ModulationBytes, SequenceBytes};
pub use image::{Image, Size};
pub use image_use::{AreaRule, Fitting, ImageUse, ReferenceRule, VisionRule};
pub use input::{ImageId, InputImage, Mask, MaskGrid, Reference, StartImage};
pub use job::{Generator, Guidance, Job, JobId};
pub use memory::{Fit, MemorySettings, Streamed};
pub use model::{Defaults, GuidanceKind, LoadFormat, ModelInfo, Parts, part_flag};
pub use parallel::{DiffusionParallelConfig, nccl_blocks};
pub use quantization::{Quantization, QuantizationMethod};
pub use rank::RankId;
pub use round::{Report, Round};
pub use step_cache::{CacheDit, CacheRule, TeaCache};
pub use units::{GB, GIB, MICROSECOND, TFLOP};
pub use work::{ModelShape, Workload};
