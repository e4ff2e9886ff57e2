// A norm over a token's features, as the kernels are given it.
#pragma once
#include "matrix.cuh"

// Mirrors `NormArgs` in the cuda crate.
struct Norm {
    enum Kind { NONE, RMS, LAYER };

    // Optional.
    Matrix weight;
    int kind;
    float eps;
};
