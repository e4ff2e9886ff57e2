//! What the gauges found: as a report, and as the figures to plan with.

use std::fmt;

use omni_core::{GB, MICROSECOND, TFLOP};
use omni_parallel::{Cluster, Hardware, Link, Route, three_digits};

pub struct Measurements {
    pub(super) cluster: Cluster,
    /// Each rank's device, and its matrix rate in FLOP/s.
    pub(super) devices: Vec<(String, f64)>,
    pub(super) links: Vec<(Route, Link)>,
}

impl Measurements {
    /// `hardware`, with the worst of each kind of figure that was measured. A replica waits for its slowest rank.
    pub fn over(&self, hardware: Hardware) -> Hardware {
        Hardware {
            link: self.inside().unwrap_or(hardware.link),
            network: self.between().unwrap_or(hardware.network),
            gemm_flops_per_second: self.matrix_rate(),
            ..hardware
        }
    }

    /// The same figures, as the flags that state them.
    pub fn flags(&self) -> String {
        let mut flags = Vec::new();
        for (name, link) in [("link", self.inside()), ("network", self.between())] {
            flags.extend(link.map(|link| {
                let speed = three_digits(link.bytes_per_second / GB);
                format!("--{name}-speed {speed} --{name}-latency {}", microseconds(link))
            }));
        }
        flags.push(format!("--matrix-rate {}", teraflops(self.matrix_rate())));
        flags.join(" ")
    }

    fn inside(&self) -> Option<Link> {
        self.worst(|route| matches!(route, Route::Inside(_)))
    }

    fn between(&self) -> Option<Link> {
        self.worst(|route| matches!(route, Route::Between(..)))
    }

    fn worst(&self, is_of_kind: fn(Route) -> bool) -> Option<Link> {
        self.links.iter().filter(|(route, _)| is_of_kind(*route)).map(|(_, link)| *link).reduce(Link::worse)
    }

    fn matrix_rate(&self) -> f64 {
        self.devices.iter().map(|(_, rate)| *rate).fold(f64::INFINITY, f64::min)
    }
}

/// The report of `doctor --links`.
impl fmt::Display for Measurements {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Rank  Host  Matrix TFLOP/s  Device")?;
        for (rank, (name, rate)) in self.devices.iter().enumerate() {
            writeln!(f, "{rank:4}  {:4}  {:14}  {name}", self.cluster.host_of(rank), teraflops(*rate))?;
        }
        if let Some(width) = self.links.iter().map(|(route, _)| route.to_string().len()).max() {
            writeln!(f, "\n{:width$}  GB/s each way  Latency, µs", "Link")?;
            for (route, link) in &self.links {
                let speed = three_digits(link.bytes_per_second / GB);
                writeln!(f, "{:width$}  {speed:13}  {:11}", route.to_string(), microseconds(*link))?;
            }
            writeln!(f, "\nEvery message arrived unchanged.")?;
        } else {
            writeln!(f, "\nOne rank has no links.")?;
        }
        let Cluster { ranks, hosts } = self.cluster;
        let nodes = if hosts > 1 { format!(" --nnodes {hosts}") } else { String::new() };
        write!(f, "To compare layouts: omni-launch plan MODEL --num-gpus {ranks}{nodes} {}", self.flags())
    }
}

fn microseconds(link: Link) -> f64 {
    three_digits(link.seconds_per_exchange / MICROSECOND)
}

fn teraflops(flops_per_second: f64) -> f64 {
    three_digits(flops_per_second / TFLOP)
}
