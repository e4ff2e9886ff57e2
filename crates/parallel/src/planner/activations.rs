//! The memory that the busiest rank needs for a guided image, beside its weights.

use omni_core::{DiffusionParallelConfig as Config, ModelShape};

/// Room for the gaps between tensors.
const GAPS: f64 = 1.3;

/// The values held at once, which are the larger of a step's and a decode's.
#[derive(Clone, Copy, Debug)]
pub struct Activations {
    /// For each pixel of the image.
    step: f64,
    /// Likewise.
    decode: f64,
    /// For each pixel of a tile, which one rank decodes alone.
    tile: f64,
    tile_pixels: f64,
}

impl Activations {
    /// Those of a model on one layout.
    pub fn new(shape: &ModelShape, config: &Config) -> Self {
        let branches = 2.0 / config.cfg_parallel_size as f64;
        let step = branches * shape.step_values_per_pixel / (config.ulysses_degree * config.ring_degree) as f64;
        let strip = shape.decode_values_per_pixel / config.vae_patch_parallel_size as f64;
        // The constants are the gathered picture, and with tiling its tiles too.
        let (decode, tile) =
            if config.vae_use_tiling { (24.0, shape.decode_values_per_pixel) } else { (strip + 8.0, 0.0) };
        Self { step, decode, tile, tile_pixels: shape.tile_pixels as f64 }
    }

    /// The values for an image of so many pixels.
    pub fn values(&self, pixels: u64) -> f64 {
        let pixels = pixels as f64;
        GAPS * f64::max(self.step * pixels, self.decode * pixels + self.tile * pixels.min(self.tile_pixels))
    }

    /// The most pixels for which so many values are enough.
    pub fn pixels(&self, values: f64) -> u64 {
        let room = values / GAPS;
        let decoded = f64::max(room / (self.decode + self.tile), (room - self.tile * self.tile_pixels) / self.decode);
        decoded.min(room / self.step) as u64
    }
}
