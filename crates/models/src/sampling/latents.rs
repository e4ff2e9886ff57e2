//! How latents are laid out.
//!
//! torch keeps them as `[channels, height, width]`, and noise must be drawn in that order. On a device they stay cut
//! into patches, one token a row, from the first step to the last.

use omni_backend::Patches;
use omni_core::Size;
use rayon::prelude::*;

/// The latents of one picture on a device.
#[derive(Clone)]
pub(crate) struct Latents<T> {
    /// `[patches, patch values]` in f32.
    pub values: T,
    pub patches: Patches,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LatentSpace {
    pub channels: usize,
    /// The side of a token's patch, in latent pixels.
    pub patch: usize,
    /// Image pixels along the side of a latent pixel.
    pub upscale: usize,
    /// Whether the pipeline draws its noise already cut into patches, as `[channels, patch row, patch column, rows, columns]`.
    pub noise_is_packed: bool,
}

impl LatentSpace {
    /// Image pixels along the side of a token.
    pub fn token_side(self) -> usize {
        self.patch * self.upscale
    }

    /// The values in a token.
    pub fn token_width(self) -> usize {
        self.patch * self.patch * self.channels
    }

    pub fn patches(self, size: Size) -> Patches {
        let tokens = |pixels: u32| pixels as usize / self.token_side();
        Patches { rows: tokens(size.height), cols: tokens(size.width), side: self.patch }
    }

    /// The size of the image that latents of this size decode to.
    pub fn size(self, height: usize, width: usize) -> Size {
        Size { width: (width * self.upscale) as u32, height: (height * self.upscale) as u32 }
    }

    /// The tokens of `noise`, which is in the order in which the pipeline draws it.
    pub fn noise_tokens(self, noise: &[f32], patches: Patches) -> Vec<f32> {
        if !self.noise_is_packed {
            return self.patchify(noise, patches);
        }
        let (pixels, mut tokens) = (patches.side.pow(2), vec![0.0; noise.len()]);
        for (index, plane) in noise.chunks(patches.count()).enumerate() {
            let places =
                tokens[index % pixels * self.channels + index / pixels..].iter_mut().step_by(self.token_width());
            places.zip(plane).for_each(|(place, value)| *place = *value);
        }
        tokens
    }

    pub fn patchify(self, planes: &[f32], patches: Patches) -> Vec<f32> {
        let mut tokens = vec![0.0; planes.len()];
        tokens.par_chunks_mut(self.token_width()).enumerate().with_min_len(256).for_each(|(index, token)| {
            token.iter_mut().zip(self.places(patches, index)).for_each(|(value, place)| *value = planes[place]);
        });
        tokens
    }

    pub fn unpatchify(self, tokens: &[f32], patches: Patches) -> Vec<f32> {
        let mut planes = vec![0.0; tokens.len()];
        let places = (0..patches.count()).flat_map(|token| self.places(patches, token));
        places.zip(tokens).for_each(|(place, value)| planes[place] = *value);
        planes
    }

    /// The index in torch's layout of each of a `token`'s values.
    fn places(self, Patches { rows, cols, side }: Patches, token: usize) -> impl Iterator<Item = usize> {
        let (height, width, top, left) = (rows * side, cols * side, token / cols * side, token % cols * side);
        let pixels = (top..top + side).flat_map(move |y| (left..left + side).map(move |x| y * width + x));
        pixels.flat_map(move |pixel| (0..self.channels).map(move |channel| channel * height * width + pixel))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_runs_row_column_channel() {
        let space = LatentSpace { channels: 2, patch: 2, upscale: 8, noise_is_packed: false };
        let patches = space.patches(Size { width: 32, height: 16 });
        let planes: Vec<f32> = (0..16u8).map(f32::from).collect();
        let tokens = space.patchify(&planes, patches);
        assert_eq!(tokens[8..], [2.0, 10.0, 3.0, 11.0, 6.0, 14.0, 7.0, 15.0]);
        assert_eq!(space.unpatchify(&tokens, patches), planes);
        assert_eq!(space.noise_tokens(&planes, patches), tokens);
        let packed = LatentSpace { noise_is_packed: true, ..space }.noise_tokens(&planes, patches);
        assert_eq!(packed[8..], [1.0, 9.0, 3.0, 11.0, 5.0, 13.0, 7.0, 15.0]);
    }
}
