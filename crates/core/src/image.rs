//! Sizes and pixels.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// An image's extent in pixels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    /// Columns.
    pub width: u32,
    /// Rows.
    pub height: u32,
}

impl Size {
    /// The area.
    pub fn pixels(self) -> u64 {
        u64::from(self.width) * u64::from(self.height)
    }

    /// How many times shorter the sides of a preview are: up to 3, as long as that leaves the area of 256x256.
    pub fn preview_divisor(self) -> u64 {
        (self.pixels() / (256 * 256)).isqrt().clamp(1, 3)
    }

    /// The size with `change` applied to each side.
    pub fn map(self, change: impl Fn(u32) -> u32) -> Self {
        Self { width: change(self.width), height: change(self.height) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.width, self.height)
    }
}

/// A decoded picture.
#[derive(Clone, PartialEq, Eq)]
pub struct Image {
    /// The extent of `rgb`.
    pub size: Size,
    /// Three bytes a pixel, row by row from the top.
    pub rgb: Bytes,
}

impl fmt::Debug for Image {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Image({})", self.size)
    }
}
