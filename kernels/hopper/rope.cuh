// What Hopper's GEMMs need to normalise and rotate the heads of a QKV projection.
#pragma once
#include "matrix.cuh"

// The `weights` of the norm are optional. Mirrors `Rope` in the cuda crate.
struct Rope {
    Matrix weights, rotations;
    // The columns at which the keys and the values start.
    int first_key, first_value;
    float eps;
};
