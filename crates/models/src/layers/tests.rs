//! What chunks do to the time and the memory of real layers, on a dry run whose link has a simulated clock.
//!
//! The layers have a quarter of Z-Image's width, and the GPU a quarter of an H200's rate, so traffic and arithmetic keep their proportion.

use std::cell::Cell;
use std::rc::Rc;

use omni_backend::{DryRun, DryTensor, InFlight, Message, Precision, RopePairs, Tensor, Transport};
use omni_core::{DiffusionParallelConfig as Config, Quantization, QuantizationMethod};
use omni_parallel::{Rank, Tokens, Topology};

use super::*;
use crate::Result;
use crate::adapters::Adapters;
use crate::checkpoint::Dummy;
use crate::weights::{Policy, Weights};

const HEADS: usize = 30;
const HEAD_SIZE: usize = 32;
const WIDTH: usize = HEADS * HEAD_SIZE;
const HIDDEN: usize = 2560;
const TOKENS: usize = 4096;
const BLOCKS: usize = 16;
const FLOPS_PER_SECOND: f64 = 690e12 / 4.0;
const BYTES_PER_SECOND: f64 = 25e9;

/// A link that carries one exchange at a time, beside a GPU whose time is that of its arithmetic.
#[derive(Default)]
struct Clock {
    /// When the link is next free.
    link: Cell<f64>,
    /// How long the GPU has waited for it.
    idle: Cell<f64>,
    bytes: Cell<usize>,
    /// The end of each exchange, and the tensors that it holds.
    in_flight: InFlight<(f64, [Vec<Message<DryTensor>>; 2])>,
}

struct Link(DryRun, Rc<Clock>);

impl Link {
    fn now(&self) -> f64 {
        // A quarter of the width leaves a sixteenth of the products, but a quarter of attention.
        let [products, attention] = self.0.flops();
        (products + attention / 4.0) / FLOPS_PER_SECOND + self.1.idle.get()
    }
}

impl Transport<DryTensor> for Link {
    fn exchange(&self, sends: Vec<Message<DryTensor>>, receives: Vec<Message<DryTensor>>) -> omni_backend::Result<()> {
        let (Self(dry, clock), now) = (self, self.now());
        let bytes: usize = sends.iter().map(|(_, x)| dry.bytes(x.rows(), x.cols(), x.precision())).sum();
        clock.bytes.update(|before| before + bytes);
        clock.link.update(|free| free.max(now) + bytes as f64 / BYTES_PER_SECOND);
        clock.in_flight.push((clock.link.get(), [sends, receives]));
        Ok(())
    }

    fn wait_for_all_but(&self, latest: usize) -> omni_backend::Result<()> {
        for (end, _) in self.1.in_flight.take_all_but(latest) {
            self.1.idle.set(self.1.idle.get() + (end - self.now()).max(0.0));
        }
        Ok(())
    }
}

/// What a pass takes on the busiest rank.
#[derive(Debug)]
struct Taken {
    /// The time that the GPU waits, over the time of its linear layers.
    idle: f64,
    flops: f64,
    sent_bytes: f64,
    peak_bytes: usize,
}

fn pass(config: Config, length: usize, method: Option<QuantizationMethod>) -> Taken {
    let (dry, clock, source) = (DryRun::new(true), Rc::new(Clock::default()), Dummy::new());
    let rank = Rank::new(dry.clone(), Box::new(Link(dry.clone(), clock.clone())), config, 0);
    let policy = Policy::new(Topology { config, index: 0 }, &Quantization { method, ..Quantization::default() });
    let weights = Weights::loose(&source, policy.unwrap(), &dry).block(0);
    let spec = AttentionSpec {
        width: WIDTH,
        heads: HEADS,
        kv_heads: HEADS,
        head_size: HEAD_SIZE,
        qkv: ["q", "k", "v"],
        qkv_bias: false,
        norms: None,
        eps: 0.0,
        pairs: RopePairs::Adjacent,
        out: Some("out"),
        out_bias: false,
    };
    let attention = SelfAttention::new(&weights, &spec).unwrap();
    let feed_forward = FeedForward::swiglu(&weights, ["gate", "up", "down"], WIDTH, HIDDEN).unwrap();

    let run = || -> Result<_> {
        let tokens = Tokens::spread(rank.topology, [[length]]);
        let (cx, rows) = (Context::new(&rank, tokens.packing.clone(), [&Adapters::NONE]), tokens.packing.rows());
        let [x, modulation] = [rows, 1].map(|rows| dry.tensor(rows, WIDTH, Precision::Model));
        let mut stream =
            ResidualStream::packed(cx, x, tokens, dry.tensor(rows, HEAD_SIZE, Precision::Full), modulation);
        for _ in 0..BLOCKS {
            let output = attention.forward(stream.normed(&layer_norm(0.0), None))?;
            stream.add(output);
            let output = feed_forward.forward(stream.normed(&layer_norm(0.0), None));
            stream.add(output);
        }
        stream.values()
    };
    let (_, cost) = dry.measure(run).unwrap();
    assert!(clock.in_flight.is_empty(), "an exchange outlasts the pass");
    let (flops, sent_bytes) = (cost.gemm_flops, clock.bytes.get() as f64);
    Taken { idle: clock.idle.get() / (flops / FLOPS_PER_SECOND), flops, sent_bytes, peak_bytes: cost.peak_bytes }
}

/// A pass without chunks, and one with as many as there can be.
fn whole_and_chunked(config: Config, method: Option<QuantizationMethod>) -> [Taken; 2] {
    [None, Some(256)].map(|chunk_tokens| pass(Config { chunk_tokens, ..config }, TOKENS, method))
}

fn ulysses(ulysses_degree: usize) -> Config {
    Config { ulysses_degree, ..Config::SINGLE }
}

#[test]
fn chunks_hide_nearly_all_the_traffic_of_two_ranks_on_pcie() {
    let [whole, chunked] = whole_and_chunked(ulysses(2), None);
    // What shows is the first chunk's return from attention, at 0.094, and the first block's input, at 0.025.
    assert!(whole.idle > 1.0 && chunked.idle < 0.125, "{whole:?} {chunked:?}");
    assert_eq!(chunked.flops, whole.flops);
}

#[test]
fn a_long_sequence_hides_half_of_its_return_behind_attention() {
    let [together, split] =
        [1024, 256].map(|each| pass(Config { chunk_tokens: Some(each), ..ulysses(2) }, 4 * TOKENS, None));
    assert!(together.idle - split.idle > 0.04, "{together:?} {split:?}");
    assert_eq!((split.flops, split.sent_bytes), (together.flops, together.sent_bytes));
}

#[test]
fn gathered_tokens_travel_in_the_precision_of_their_projection() {
    for (method, share) in [(None, 0.75), (Some(QuantizationMethod::Fp8), 0.5), (Some(QuantizationMethod::Int8), 0.5)] {
        let [whole, chunked] = whole_and_chunked(ulysses(2), method);
        assert!((chunked.sent_bytes / whole.sent_bytes - share).abs() < 0.01, "{whole:?} {chunked:?}");
    }
}

#[test]
fn chunks_hide_part_of_a_sum_behind_its_product() {
    let [whole, chunked] = whole_and_chunked(Config { tensor_parallel_size: 2, ..Config::SINGLE }, None);
    // The two products that are summed are 30% of the work, and two thirds of each run beside an exchange.
    assert!((whole.idle - chunked.idle - 0.2).abs() < 0.02, "{whole:?} {chunked:?}");
}

#[test]
fn chunks_take_no_more_memory_than_the_other_members_rotary_tables() {
    let tensor = |tensor_parallel_size| Config { tensor_parallel_size, ..ulysses(2) };
    for config in [ulysses(2), ulysses(3), ulysses(4), Config { ring_degree: 2, ..ulysses(2) }, tensor(2), tensor(4)] {
        for method in [None, Some(QuantizationMethod::Fp8)] {
            let [whole, chunked] = whole_and_chunked(config, method);
            let members = config.ulysses_degree;
            let tables = (members - 1) * TOKENS / members / config.ring_degree * HEAD_SIZE * size_of::<f32>();
            assert!(chunked.peak_bytes <= whole.peak_bytes + tables, "{config}: {whole:?} {chunked:?}");
        }
    }
}
