//! What every family's sampler shares: the latents' layout, seeded noise and the flow-matching schedule.

mod latents;
mod noise;
mod schedule;

pub(crate) use latents::LatentSpace;
pub(crate) use noise::noise;
pub(crate) use schedule::{Schedule, level, time};
