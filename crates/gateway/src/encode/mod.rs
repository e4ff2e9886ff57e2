//! Pixels to image files. All of this blocks, so it stays off the async threads.

mod exif;
mod png;

use omni_core::{Image, Size};

use crate::Error;
use crate::parameters::Text;

/// An image file format, with its setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Lossless.
    Png,
    /// At a quality from 0 to 100.
    Jpeg(u8),
    /// At a quality from 0 to 100, where 100 is lossless. So is any image with an odd side.
    Webp(u8),
}

impl Format {
    /// The name in the API, which is also the file extension and the media subtype.
    pub fn name(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg(_) => "jpeg",
            Self::Webp(_) => "webp",
        }
    }

    /// The longest side that the format can describe.
    pub(crate) fn max_side(self) -> u32 {
        match self {
            Self::Png => i32::MAX as u32,
            Self::Jpeg(_) => u16::MAX.into(),
            Self::Webp(_) => (1 << 14) - 1,
        }
    }

    /// Compresses an image whose sides are within [`Self::max_side`], and puts any `settings` in the file.
    pub(crate) fn encode(self, image: &Image, settings: Option<&Text>) -> Result<Vec<u8>, Error> {
        let Size { width, height } = image.size;
        let mut file = Vec::new();
        match self {
            Self::Png => {
                png::write(&mut file, image, settings.map(|text| &*text.whole)).map_err(|error| error.to_string())
            }
            Self::Jpeg(quality) => {
                let mut encoder = jpeg_encoder::Encoder::new(&mut file, quality.max(1));
                settings
                    .map_or(Ok(()), |text| exif::add_to_jpeg(&mut encoder, text))
                    .and_then(|()| {
                        encoder.encode(&image.rgb, width as u16, height as u16, jpeg_encoder::ColorType::Rgb)
                    })
                    .map_err(|error| error.to_string())
            }
            Self::Webp(quality) => {
                let mut params = image_webp::EncoderParams::default();
                // The lossy encoder spoils the last row or column of an odd side.
                params.use_lossy = quality < 100 && width % 2 == 0 && height % 2 == 0;
                params.lossy_quality = quality;
                let mut encoder = image_webp::WebPEncoder::new(&mut file);
                encoder.set_params(params);
                if let Some(text) = settings {
                    encoder.set_exif_metadata(exif::with_comment(&text.whole));
                }
                let encoded = encoder.encode(&image.rgb, width, height, image_webp::ColorType::Rgb8);
                encoded.map_err(|error| error.to_string())
            }
        }
        .map_err(Error::Encoding)?;
        Ok(file)
    }
}

/// Cuts `size` from the centre of an image at least that large. An odd margin is narrower at the top and left.
pub fn crop(image: Image, size: Size) -> Image {
    if image.size == size {
        return image;
    }
    let left = (image.size.width - size.width) as usize / 2;
    let top = (image.size.height - size.height) as usize / 2;
    let rows = image.rgb.chunks(3 * image.size.width as usize).skip(top).take(size.height as usize);
    let rows: Vec<_> = rows.map(|row| &row[3 * left..][..3 * size.width as usize]).collect();
    Image { size, rgb: rows.concat().into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cropping_rounds_the_offset_down() {
        let image = Image { size: Size { width: 5, height: 4 }, rgb: (0..20).flat_map(|pixel| [pixel; 3]).collect() };
        assert_eq!(crop(image, Size { width: 2, height: 1 }).rgb[..], [6, 6, 6, 7, 7, 7]);
    }
}
