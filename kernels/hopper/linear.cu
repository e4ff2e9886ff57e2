// The kernels of `linear.cuh` for layers without adapters.
#include "linear.cuh"

PLAIN(gelu, Gelu, false)
PLAIN(gelu_fp8, Gelu, true)
PLAIN(swiglu, Swiglu, false)
PLAIN(swiglu_fp8, Swiglu, true)
PLAIN(rope, Rope, false)
PLAIN(rope_fp8, Rope, true)
