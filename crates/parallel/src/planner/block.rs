//! The predicted time of one block of the DiT, and the chunks that make it least.

use omni_core::{DiffusionParallelConfig as Config, ModelShape, nccl_blocks};

use super::Hardware;
use super::traffic::Traffic;
use crate::tokens::gathered_members;
use crate::{Tokens, Topology, chunks};

// The next three are fitted to the projections in docs/performance.md.
/// The tokens at which a GEMM reaches half its rate.
const HALF_RATE_TOKENS: f64 = 110.0;
/// The extra time of each step of the ring, as a share of that step's attention.
const HOP_OVERHEAD: f64 = 0.1;
/// What the small kernels around the exchanges of Ulysses or the ring add to a block.
const PACKING_SECONDS: f64 = 25e-6;

/// The tokens of a usual prompt, for a model that does not pad it.
const PROMPT_TOKENS: u64 = 32;
/// A GEMM's rate in 8 bits over its rate in bf16, as measured for FP8.
const QUANTIZED_GAIN: f64 = 1350.0 / 690.0;
pub(super) const VALUE_BYTES: f64 = 2.0;
/// An H100's multiprocessors, of which NCCL holds some during an exchange.
const MULTIPROCESSORS: f64 = 132.0;
/// The values of [`Config::chunk_tokens`] to choose from. The first, which is no chunks, wins a tie.
const CHUNK_TOKENS: [usize; 6] = [0, 256, 512, 1024, 2048, 4096];
/// The tokens of the passes that the choice should suit: those of images from 512x512 to 2048x2048, or of batches.
const PASS_TOKENS: [f64; 5] = [1024.0, 2048.0, 4096.0, 8192.0, 16384.0];

/// The [`Config::chunk_tokens`] that makes passes of the usual sizes quickest, by their geometric mean.
pub(super) fn best_chunk_tokens(shape: &ModelShape, config: &Config, hardware: &Hardware) -> usize {
    let (traffic, text_tokens) = (&Traffic::new(config, hardware), prompt_tokens(shape));
    let cost = |chunk_tokens: usize| -> f64 {
        let config = &Config { chunk_tokens: Some(chunk_tokens), ..*config };
        PASS_TOKENS
            .map(|tokens| Block { shape, config, hardware, traffic, sequences: 1.0, tokens, text_tokens }.seconds())
            .iter()
            .product()
    };
    let costs = CHUNK_TOKENS.into_iter().map(|tokens| (tokens, cost(tokens)));
    costs.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there are values to choose from").0
}

/// The tokens that the DiT sees of a usual prompt.
pub(super) fn prompt_tokens(shape: &ModelShape) -> u64 {
    if shape.pads_text { shape.max_text_tokens } else { PROMPT_TOKENS }
}

/// One block on the busiest rank, for a pass of so many `sequences`, each of so many `tokens`.
pub(super) struct Block<'a> {
    pub shape: &'a ModelShape,
    pub config: &'a Config,
    pub hardware: &'a Hardware,
    pub traffic: &'a Traffic<'a>,
    pub sequences: f64,
    pub tokens: f64,
    /// The length of each sequence's text.
    pub text_tokens: u64,
}

impl Block<'_> {
    pub fn seconds(&self) -> f64 {
        let chunks = chunks::ulysses_count(self.config, self.own_tokens() as usize);
        let products = if chunks > 1 { self.gathered_products(chunks) } else { self.products(1) + self.all_to_all() };
        let packing =
            if chunks == 1 && self.own_tokens() < self.sequences * self.tokens { PACKING_SECONDS } else { 0.0 };
        products
            + packing
            + self.text_stream()
            + self.attention()
            + chunks as f64 * self.sums(self.own_tokens() / chunks as f64)
    }

    fn own_tokens(&self) -> f64 {
        self.sequences * self.tokens / (self.config.ulysses_degree * self.config.ring_degree) as f64
    }

    /// The bytes of so many `tokens` of the residual stream.
    fn bytes(&self, tokens: f64) -> f64 {
        tokens * self.shape.width as f64 * VALUE_BYTES
    }

    /// The busiest rank's share of the heads, when they are split so many `ways`.
    fn heads(&self, ways: usize) -> f64 {
        self.shape.heads.div_ceil(ways) as f64 / self.shape.heads as f64
    }

    /// The bytes of one Ulysses member's heads of the rank's queries, or of its outputs.
    fn member_bytes(&self) -> f64 {
        self.bytes(self.own_tokens()) * self.heads(self.config.tensor_parallel_size) / self.config.ulysses_degree as f64
    }

    /// The time that the block's linear layers take for each token.
    fn token_seconds(&self) -> f64 {
        let (shape, tp) = (self.shape, self.config.tensor_parallel_size as f64);
        let slowness = 1.0 - shape.quantized_share + shape.quantized_share / QUANTIZED_GAIN;
        shape.block_flops_per_token * slowness / tp / self.hardware.gemm_flops_per_second
    }

    /// The QKV projection's share of that time.
    fn qkv_share(&self) -> f64 {
        6.0 * (self.shape.width as f64).powi(2) / self.shape.block_flops_per_token
    }

    /// The linear layers, each run in so many `chunks`.
    fn products(&self, chunks: usize) -> f64 {
        (self.own_tokens() + chunks as f64 * HALF_RATE_TOKENS) * self.token_seconds()
    }

    /// What a text stream adds beside its tokens' arithmetic. Its weights must be read however few tokens a rank has. Those
    /// of a [common](Tokens::common) text are divided, apart from the output layer's.
    fn text_stream(&self) -> f64 {
        let (topology, all) = (Topology { config: *self.config, index: 0 }, self.shape.text_weights);
        let weights = match Tokens::common(topology, [self.sequences as usize * self.text_tokens as usize]) {
            Some(_) => {
                let undivided = all.min((self.shape.width as f64).powi(2));
                undivided + (all - undivided) / self.config.ulysses_degree as f64
            }
            None => all / self.config.tensor_parallel_size as f64,
        };
        HALF_RATE_TOKENS * 2.0 * weights / self.hardware.gemm_flops_per_second
    }

    /// How many times as long a product takes beside an exchange.
    fn slowdown(&self) -> f64 {
        let held = nccl_blocks(self.config.replica_ranks() - 1, self.hardware.link.is_pcie());
        MULTIPROCESSORS / (MULTIPROCESSORS - held as f64)
    }

    /// What Ulysses' exchanges add, without chunks.
    fn all_to_all(&self) -> f64 {
        let (members, ring) = (self.config.ulysses_degree as f64, self.config.ring_degree);
        // Without a ring, the output travels while one sequence's own tokens attend. That makes attention slower, so half counts.
        let late = if ring == 1 { self.attention() / self.sequences / members } else { 0.0 };
        let back = self.traffic.ulysses.seconds(self.member_bytes());
        self.scattering() + back - late.min(back) / 2.0
    }

    /// What the exchanges before attention add to the QKV projection.
    fn scattering(&self) -> f64 {
        let Config { ulysses_degree: members, tensor_parallel_size: tp, .. } = *self.config;
        let projection = self.own_tokens() * self.token_seconds() * self.qkv_share();
        let of_member = projection * tp as f64 * self.heads(tp * members);
        let sending =
            |peers: usize, bytes: f64| self.traffic.ulysses.seconds(bytes * peers as f64 / (members - 1) as f64);
        match gathered_members(self.config) {
            // The first half of the members' heads travel while the rest are projected.
            0 => (self.traffic.ulysses.seconds(3.0 * self.member_bytes()) - of_member * members.div_ceil(2) as f64)
                .max(0.0),
            gathered => {
                let others = members - 1 - gathered;
                let first = sending(gathered, self.input_bytes()) - of_member * others as f64;
                let second = sending(others, 3.0 * self.member_bytes()) - of_member * (1 + gathered) as f64;
                first.max(0.0) + second.max(0.0)
            }
        }
    }

    /// The bytes of the rank's tokens, as the QKV projection reads them.
    fn input_bytes(&self) -> f64 {
        self.bytes(self.own_tokens()) * (1.0 - self.shape.quantized_share / 2.0)
    }

    /// The linear layers with Ulysses' exchanges, in so many [gathered](crate::gathered) `chunks`.
    fn gathered_products(&self, chunks: usize) -> f64 {
        let (count, members) = (chunks as f64, self.config.ulysses_degree as f64);
        let products = self.products(chunks) * self.slowdown();
        let qkv = products * self.qkv_share();
        // Half of the output may leave in the middle of attention. `overrun` is how long its transfer outlasts attention.
        let splits_heads = chunks::splits_heads(self.config, (self.own_tokens() / self.sequences) as usize);
        let early_bytes = if splits_heads { self.member_bytes() / 2.0 } else { 0.0 };
        let overrun = (self.traffic.ulysses.seconds(early_bytes) - self.attention() / 2.0).max(0.0);
        let late_bytes = self.member_bytes() - early_bytes;
        let [there, back] = [self.input_bytes(), late_bytes].map(|bytes| self.traffic.ulysses.seconds(bytes / count));

        if self.config.tensor_parallel_size > 1 {
            // Each sum waits for the exchanges before it, so only the last chunk's input is hidden.
            return products + overrun + count * (there + back) - there.min(qkv / members);
        }

        // When the GPU and the link are next free, counted from the end of one attention.
        let (mut gpu, mut link) = (0.0, overrun + count * back);
        let send = |chunk: usize| {
            gpu = f64::max(gpu, overrun + (chunk + 1) as f64 * back) + (products - qkv) / count;
            link = f64::max(link, gpu) + there;
            link
        };
        let arrivals: Vec<_> = (0..chunks).map(send).collect();
        let others = qkv * (members - 1.0) / members / count;
        arrivals.into_iter().fold(gpu + qkv / members, |gpu, arrival| gpu.max(arrival) + others)
    }

    /// Attention, round the ring if there is one.
    fn attention(&self) -> f64 {
        let Config { ulysses_degree: ulysses, ring_degree: ring, tensor_parallel_size: tp, .. } = *self.config;
        let flops = self.sequences * self.shape.attention_flops(self.tokens / ring as f64) * self.heads(tp * ulysses);
        let (each, keys) = (flops / self.hardware.attention_rate(), self.bytes(self.own_tokens()) * self.heads(tp));
        // A hop lasts as long as its attention or its exchange, and then the result is merged.
        let hop = each.max(self.traffic.ring.seconds(2.0 * keys))
            + self.hardware.link.seconds_per_exchange
            + HOP_OVERHEAD * each;
        each + (ring - 1) as f64 * hop
    }

    /// What tensor parallelism's two all-reduces add, for so many `tokens`.
    fn sums(&self, tokens: f64) -> f64 {
        let tp = self.config.tensor_parallel_size;
        if tp == 1 {
            return 0.0;
        }
        let count = chunks::count(self.config, tokens as usize) as f64;
        let exchange = 2.0 * self.traffic.tensor.seconds(self.bytes(tokens) / tp as f64 / count);
        // The products whose results are summed: attention's output layer, and about a third of the feed-forward's work.
        let out = self.qkv_share() / 3.0;
        let added = |share: f64| {
            let whole = share * (tokens + HALF_RATE_TOKENS) * self.token_seconds();
            let each = share * (tokens / count + HALF_RATE_TOKENS) * self.token_seconds();
            each + (count - 1.0) * exchange.max(each * self.slowdown()) + exchange - whole
        };
        added(out) + added((1.0 - 4.0 * out).max(0.0) / 3.0)
    }
}
