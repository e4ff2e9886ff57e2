// How a convolution's filter moves over a channels-last image, for `conv.cu` and `hopper/conv.cu`.
#pragma once

// Mirrors `Sweep` in the cuda crate.
struct Sweep {
    int height, width;
    // How far the filter's first tap lies above a pixel, and to its left.
    int above, before;
    // The rows of the output's matrix from one line of pixels to the next.
    int pitch;
};
