//! The units in which users give and are told figures.

/// The bytes of a gibibyte, for amounts of memory.
pub const GIB: f64 = (1u64 << 30) as f64;
/// The bytes of a gigabyte, for the speeds of links.
pub const GB: f64 = 1e9;
/// The seconds of a microsecond, for the latencies of links.
pub const MICROSECOND: f64 = 1e-6;
/// The floating-point operations of a teraflop, for the rates of GPUs.
pub const TFLOP: f64 = 1e12;
