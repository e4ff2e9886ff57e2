//! What a worker can ask of a loaded model.

use omni_backend::{Fence, OpTime};
use omni_core::{AdapterId, Image, Job, JobId};

use crate::{AdapterReader, Error, HostAdapter, ProbeInput, ProbeOutput, Result};

/// One rank of a model. Every rank of a replica must get the same calls in the same order, apart from those
/// that it gets while it is [solo](Self::set_solo). On a GPU, calls only enqueue their work unless they say that they wait.
pub trait Pipeline {
    /// Has a rank of the adaptive layout work as if it were the only one, and so rank 0, or with its replica again. A job
    /// must be stepped and decoded in the way that it was encoded, but jobs of both kinds may be running at once.
    fn set_solo(&mut self, solo: bool);

    /// Starts jobs: encodes their pictures and prompts, and draws their noise. Their adapters must be
    /// [loaded](Self::load_adapter).
    ///
    /// Their prompts share passes of the text encoder, so an error concerns them all. An invalid job is only left out.
    fn encode(&mut self, jobs: &[(JobId, Job)]) -> Result<Encoded>;

    /// Takes the next step of each job, all in one packed pass. Jobs may differ in every respect.
    ///
    /// Returns the jobs for which a step cache skipped blocks. A cache waits for the device in order to decide.
    fn step(&mut self, ids: &[JobId]) -> Result<Vec<JobId>>;

    /// The picture that a job's last step points to, at a [smaller size](omni_core::Size::preview_divisor). Rank 0 waits for
    /// it, and the others get `None`.
    fn preview(&mut self, id: JobId) -> Result<Option<Image>>;

    /// Ends a job. Rank 0 waits for its picture, and the others get `None`.
    ///
    /// If the pixels fit in `out`, they are written to its start, and the image has no bytes of its own.
    fn decode(&mut self, id: JobId, out: &mut [u8]) -> Result<Option<Image>>;

    /// Frees a job, if it is running.
    fn forget(&mut self, id: JobId);

    /// Reads adapters for this rank, on any thread.
    fn adapter_reader(&self) -> AdapterReader;

    /// Copies an adapter to the device. It involves no other rank, so each rank may call it when it is ready.
    fn load_adapter(&mut self, id: AdapterId, adapter: HostAdapter) -> Result<()>;

    /// Frees an adapter, if it is loaded, as soon as no running job uses it.
    fn unload_adapter(&mut self, id: AdapterId);

    /// Marks the work enqueued so far.
    fn fence(&self) -> Result<Fence>;

    /// The most memory that the rank may hold, as a [`Footprint`](omni_core::Footprint) counts it.
    fn memory_bytes(&self) -> u64;

    /// The most memory that the rank has held.
    fn peak_bytes(&self) -> u64;

    /// See [`omni_backend::Backend::pin`].
    fn pin(&self, memory: &mut [u8]);

    /// See [`omni_backend::Backend::take_profile`].
    fn take_profile(&mut self) -> Result<Vec<OpTime>>;

    /// Runs the text encoder, the DiT and the VAE each on an input of its own, and waits for their outputs.
    fn probe(&mut self, input: &ProbeInput) -> Result<ProbeOutput>;
}

/// What became of the jobs that were started together.
#[derive(Debug, Default)]
pub struct Encoded {
    /// The jobs that are invalid, each with the reason. All the others are running.
    pub refused: Vec<(JobId, Error)>,
    /// The running jobs whose prompt or negative prompt was cut to the model's length.
    pub truncated: Vec<JobId>,
}
