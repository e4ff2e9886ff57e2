// The kernels of `linear.cuh` for layers with adapters.
#include "linear.cuh"

UPDATED(none, None, false, 256)
UPDATED(none_fp8, None, true, 256)
UPDATED(narrow, None, false, 240)
UPDATED(narrow_fp8, None, true, 240)
UPDATED(gelu, Gelu, false, 256)
UPDATED(gelu_fp8, Gelu, true, 256)
UPDATED(swiglu, Swiglu, false, 256)
UPDATED(swiglu_fp8, Swiglu, true, 256)
UPDATED(rope, Rope, false, 256)
UPDATED(rope_fp8, Rope, true, 256)
