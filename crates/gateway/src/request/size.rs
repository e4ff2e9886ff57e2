//! The `size` field: its spellings, its limits, and the size that is drawn for it.

use omni_core::Size;

use super::within;
use crate::{Error, Format, ImageRequest, Offer};

const MIN_SIDE: u32 = 16;

/// The size that a request asks for.
pub fn of(request: &ImageRequest, default: Size) -> Result<Size, Error> {
    let size = parse(request.size.as_deref().unwrap_or("auto"))?.unwrap_or(default);
    let side = |field, given: Option<i128>, otherwise| match given {
        Some(side) => within(field, side, MIN_SIDE.into()..=u32::MAX.into()).map(|side| side as u32),
        None => Ok(otherwise),
    };
    Ok(Size { width: side("width", request.width, size.width)?, height: side("height", request.height, size.height)? })
}

/// Reads `WIDTHxHEIGHT`, or `auto` as `None`.
fn parse(text: &str) -> Result<Option<Size>, Error> {
    if text.trim().eq_ignore_ascii_case("auto") {
        return Ok(None);
    }
    let side = |side: &str| side.trim().parse().ok();
    text.split_once(['x', 'X', '×'])
        .and_then(|(width, height)| Some(Size { width: side(width)?, height: side(height)? }))
        .map(Some)
        .ok_or_else(|| Error::invalid("size", "must be `auto`, or a width and height in pixels such as `1024x768`"))
}

/// Refuses a size that the model, the server or the file format cannot deliver.
pub fn check(size: Size, offer: &Offer, format: Format) -> Result<(), Error> {
    let max = offer.model.max_size;
    let problem = if size.width.min(size.height) < MIN_SIDE {
        format!("must be at least {MIN_SIDE} pixels a side")
    } else if size.pixels() > offer.max_pixels {
        format!("must have at most {} pixels (the server's --max-generated-image-size)", offer.max_pixels)
    } else if size.width > max.width || size.height > max.height {
        format!("must fit within {max} for this model")
    } else if size.width.max(size.height) > format.max_side() {
        format!("must be at most {} pixels a side for {}", format.max_side(), format.name())
    } else {
        return Ok(());
    };
    Err(Error::invalid("size", format!("{problem}, and is {size}")))
}

pub fn round_up(size: Size, multiple: u32) -> Size {
    Size { width: size.width.next_multiple_of(multiple), height: size.height.next_multiple_of(multiple) }
}
