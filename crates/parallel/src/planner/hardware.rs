//! The figures that predictions rest on.

use std::fmt;

use omni_core::GB;

/// The GPUs to plan for. The default is one host of H100s with NVLink, at the rates measured on an H200.
#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// The memory of each GPU.
    pub memory_bytes: u64,
    /// The sustained rate of the DiT's linear layers in bf16.
    pub gemm_flops_per_second: f64,
    /// The rate at which a GPU reads streamed weights.
    pub host_link_bytes_per_second: f64,
    /// From one GPU to the others of its host.
    pub link: Link,
    /// From one host to the others. The host's GPUs share it.
    pub network: Link,
    /// The hosts, each of which has an equal, consecutive share of the GPUs.
    pub hosts: usize,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            memory_bytes: 80 << 30,
            gemm_flops_per_second: 690e12,
            host_link_bytes_per_second: 25e9,
            link: Link::NVLINK,
            network: Link::TCP,
            hosts: 1,
        }
    }
}

impl Hardware {
    /// The FLOP/s of attention and the VAE, which are taken to be in bf16. The ratio to a GEMM's was measured on an H200.
    pub(super) fn attention_rate(&self) -> f64 {
        650.0 / 690.0 * self.gemm_flops_per_second
    }
}

/// What exchanges cost on one kind of link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// The rate each way, while both directions are in use.
    pub bytes_per_second: f64,
    /// What an exchange costs however small it is.
    pub seconds_per_exchange: f64,
}

impl Link {
    /// What is assumed of NVLink until it is measured.
    pub const NVLINK: Self = Self { bytes_per_second: 300e9, seconds_per_exchange: 15e-6 };
    /// Likewise of PCIe 4, with peer access.
    pub const PCIE: Self = Self { bytes_per_second: 20e9, ..Self::NVLINK };
    /// Likewise of a fast network without RDMA.
    pub const TCP: Self = Self { bytes_per_second: 2e9, seconds_per_exchange: 100e-6 };

    /// The time of an exchange that moves so many `bytes` each way. None takes no time.
    pub fn seconds(self, bytes: f64) -> f64 {
        if bytes > 0.0 { self.seconds_per_exchange + bytes / self.bytes_per_second } else { 0.0 }
    }

    /// Whether it is no quicker than PCIe 5. A quicker link is taken for NVLink.
    pub fn is_pcie(self) -> bool {
        self.bytes_per_second <= 64e9
    }

    /// A link with the worse rate and the worse latency of the two.
    pub fn worse(self, other: Self) -> Self {
        Self {
            bytes_per_second: self.bytes_per_second.min(other.bytes_per_second),
            seconds_per_exchange: self.seconds_per_exchange.max(other.seconds_per_exchange),
        }
    }
}

/// The rate, in the unit of the flags.
impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} GB/s", three_digits(self.bytes_per_second / GB))
    }
}

/// A figure rounded for printing. Rates span many powers of ten, so no fixed number of decimals suits them.
pub fn three_digits(figure: f64) -> f64 {
    format!("{figure:.2e}").parse().expect("a formatted number parses")
}
