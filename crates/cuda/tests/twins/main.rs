//! Every GPU operation against its twin on the CPU, at sizes that fit no tile.
//!
//! Inputs are random and exact in bf16. Each tensor has an allocation of its own, filled with NaN, so these tests are
//! also the ones to run under compute-sanitizer. They need a GPU: `tests/gpu.sh` runs them.

#[macro_use]
mod harness;

mod adapters;
mod attention;
mod epilogue;
mod fp8;
mod image;
mod int8;
mod invariance;
mod memory;
mod norming;
mod quantized_attention;
mod rows;
mod transposed;
mod unpack;

/// `tests/gpu.sh` runs this before the others, which then find the kernels in the cache.
#[test]
#[ignore = "needs a GPU"]
fn kernels_load_on_every_route() {
    use omni_backend::Backend;

    for gpu in harness::gpus().iter().chain([&harness::portable_gpu()]) {
        twins!(gpu, harness::ROUNDED_ONCE, "silu", |b, random| b.silu(&random.model(3, 8)).unwrap());
    }
}
