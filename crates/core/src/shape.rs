//! The size of a model's work.

/// What a layout's memory and time are predicted from. Memory is counted in values, not bytes; an FP8 weight
/// counts as half of one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ModelShape {
    /// The DiT's attention heads.
    pub heads: usize,
    /// The DiT's features.
    pub width: usize,
    /// The blocks that an image token passes through.
    pub layers: usize,
    /// The GEMM arithmetic of one token in one block.
    pub layer_flops_per_token: f64,
    /// The most activations that a DiT pass holds at once.
    pub step_values_per_pixel: f64,
    /// The VAE's arithmetic.
    pub decode_flops_per_pixel: f64,
    /// The most activations that the VAE holds at once.
    pub decode_values_per_pixel: f64,
    /// The pixels of one tile, when the VAE decodes in tiles.
    pub tile_pixels: usize,
    /// The weights that tensor parallelism divides.
    pub split_weights: usize,
    /// The weights that every rank holds.
    pub whole_weights: usize,
}
