//! The step protocol: what the orchestrator tells a replica's ranks, and what they tell it.

use std::time::Duration;

use crate::{AdapterId, AdapterLoad, Image, Job, JobId};

/// One turn of a replica's loop. Every rank gets it, unless it is `solo`, and runs its lists in the order written.
///
/// Rounds are sent before earlier ones are reported, so one may name a job that has since failed. Ranks skip those.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Round {
    /// Whether it goes to one rank, which does its work without the others. All of a job's rounds are alike in this.
    pub solo: bool,
    /// Jobs to forget.
    pub drop: Vec<JobId>,
    /// Adapters to free, or to stop reading. No job that the rank holds uses them.
    pub unload: Vec<AdapterId>,
    /// Adapters to read in the background. The round does not wait for them.
    pub load: Vec<AdapterLoad>,
    /// New jobs, whose prompts are to be encoded together.
    pub encode: Vec<(JobId, Job)>,
    /// Jobs that take their next step, all in one packed pass.
    pub step: Vec<JobId>,
    /// Jobs of which a rough picture is wanted, as they stand after this round's step.
    pub preview: Vec<JobId>,
    /// Jobs that have taken their last step. Decoding forgets them.
    pub decode: Vec<JobId>,
}

/// News from one rank. Work is reported in order, once the device has finished it.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    /// Weights are on their way to the device.
    Loading {
        /// Bytes so far.
        done: u64,
        /// Bytes in all.
        total: u64,
    },
    /// The rank can take rounds.
    Loaded {
        /// The most memory that it may hold, as a [`Footprint`](crate::Footprint) counts it.
        memory_bytes: u64,
    },
    /// An adapter is on the device, or cannot be loaded. This may come at any time.
    AdapterRead {
        /// The [number](AdapterLoad::number) of the order.
        load: u64,
        /// The digest of the adapter's files, or else the cause and the remedy.
        digest: Result<String, String>,
    },
    /// A round's new jobs have started, apart from any that have failed.
    Encoded {
        /// The jobs.
        jobs: Vec<JobId>,
        /// Those of them with a prompt that was cut to the model's length.
        truncated: Vec<JobId>,
        /// The device's time.
        took: Duration,
    },
    /// A pass is over.
    Stepped {
        /// The jobs that shared it.
        jobs: Vec<JobId>,
        /// Those of them for which a step cache skipped blocks, in either branch.
        shortened: Vec<JobId>,
        /// The device's time.
        took: Duration,
    },
    /// A rough picture of a job under way. Only rank 0 sends this, or the rank of a solo round.
    Previewed {
        /// The job.
        job: JobId,
        /// The picture.
        image: Image,
        /// The device's time.
        took: Duration,
    },
    /// A job is finished. Only rank 0 need send this, or the rank of a solo round.
    Decoded {
        /// The job.
        job: JobId,
        /// Its picture. On its way from the rank, one without bytes stands for those in the rank's mailbox.
        image: Image,
        /// The device's time.
        took: Duration,
    },
    /// Jobs failed and are forgotten. The rank carries on.
    Failed {
        /// The jobs.
        jobs: Vec<JobId>,
        /// The cause, for the user.
        message: String,
    },
    /// The rank's use of memory. This may come at any time.
    Memory {
        /// The most that it has held.
        peak_bytes: u64,
    },
    /// The oldest unfinished round is over.
    RoundDone,
    /// The rank cannot go on. This is its last report.
    Fatal {
        /// The cause and the remedy, for the user.
        message: String,
    },
}
