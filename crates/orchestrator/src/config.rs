//! What an operator and a client may choose.

use std::time::Duration;

use omni_core::{Footprint, Job, ModelShape, ScaledAdapter, SequenceBytes};

use crate::Roster;

/// The image tokens that one rank takes in a pass: four 512x512 images, or one of 1024x1024.
///
/// That saturates a GPU. A larger pass saves little more, and each job in it waits for all the others.
const TOKENS_PER_RANK: u64 = 4 * 1024;

/// How an orchestrator runs.
#[derive(Clone, Debug)]
pub struct Config {
    /// The copies of the model, each of which works on its own jobs.
    pub replicas: usize,
    /// The ranks in each replica.
    pub ranks: usize,
    /// The secret that a rank must present.
    pub token: String,
    /// The other hosts that are expected to join.
    pub roster: Roster,
    /// How much a replica takes on at once.
    pub budget: Budget,
    /// The order of jobs.
    pub policy: Policy,
    /// Submissions are refused while this many jobs wait for their first step.
    pub max_queue: usize,
    /// A job of one step that must succeed on a replica before it takes any other.
    pub warm_up: Option<Job>,
    /// The adapters that every request uses. A replica loads them before it is ready, and warms up with them.
    pub fixed_adapters: Vec<ScaledAdapter>,
    /// A replica fails when a round takes this long. Rounds that are expected to be long get more.
    pub step_timeout: Duration,
    /// A replica fails when it is not ready this long after its start. Jobs wait as long for a restart or for
    /// an adapter to be read, and the orchestrator as long for a lost node.
    pub init_timeout: Duration,
}

impl Default for Config {
    /// For tests: one rank, with no token and no warm-up. Its model has Z-Image's arithmetic, and takes a byte a pixel.
    fn default() -> Self {
        let (width, block_flops_per_token) = (3840, 354e6);
        let model = ModelShape {
            pixels_per_token: 256,
            max_text_tokens: 512,
            width,
            blocks: 32,
            main_blocks: 30,
            block_flops_per_token,
            ..ModelShape::default()
        };
        let pass = SequenceBytes { per_image_token: 256.0, ..SequenceBytes::default() };
        Self {
            replicas: 1,
            ranks: 1,
            token: String::new(),
            roster: Roster::default(),
            budget: Budget::new(model, Footprint { pass, branches: 1, ..Footprint::default() }, 1),
            policy: Policy::default(),
            max_queue: 256,
            warm_up: None,
            fixed_adapters: Vec::new(),
            step_timeout: Duration::from_secs(60),
            init_timeout: Duration::from_secs(600),
        }
    }
}

/// How much a replica takes on at once.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The model's dimensions, which give each job's size.
    pub model: ModelShape,
    /// The memory of a replica's busiest rank.
    pub footprint: Footprint,
    /// Image tokens in a pass, counting references and both branches of a guided job. A larger job runs alone.
    pub tokens: u64,
    /// Jobs in a pass.
    pub jobs: usize,
    /// Jobs under way, in the pass or paused. Each keeps its latents and embeddings on the device.
    pub started: usize,
    /// The size of each rank's cache of adapters. `footprint` includes it.
    pub adapter_bytes: u64,
    /// Makes the layout adaptive. `footprint` and `tokens` are then those of jobs that are spread over the replica.
    pub solo: Option<SoloBudget>,
}

/// How much a rank of the adaptive layout takes on by itself.
#[derive(Clone, Copy, Debug)]
pub struct SoloBudget {
    /// Its memory. A job that does not fit is always spread.
    pub footprint: Footprint,
    /// See [`Budget::tokens`].
    pub tokens: u64,
}

impl SoloBudget {
    /// The budget of a rank with this memory.
    pub fn new(footprint: Footprint) -> Self {
        Self { footprint, tokens: TOKENS_PER_RANK }
    }
}

impl Budget {
    /// The budget of a replica in which `ranks` ranks share each pass.
    pub fn new(model: ModelShape, footprint: Footprint, ranks: usize) -> Self {
        let tokens = TOKENS_PER_RANK * ranks as u64;
        Self { model, footprint, tokens, jobs: 32, started: 48, adapter_bytes: 0, solo: None }
    }
}

/// The order of jobs of equal priority.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Policy {
    /// Shortest remaining work first, with ageing.
    #[default]
    Srpt,
    /// Order of arrival.
    Fifo,
}

/// A client's scheduling options for its jobs. None of them changes a picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Hints {
    /// Lower runs first.
    pub priority: i32,
    /// How long from now the client can wait. Jobs that are not expected to be done by then are refused.
    pub deadline: Option<Duration>,
    /// Rough pictures wanted of each job. They are spread evenly over its steps, at most one a step and none on the last.
    pub previews: u32,
}
