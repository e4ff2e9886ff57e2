// The kernels of `linear.cuh` for layers whose result is added to the residual stream.
#include "linear.cuh"

PLAIN(add, Add, false)
PLAIN(add_fp8, Add, true)
