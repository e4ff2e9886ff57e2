//! Converts rounds and reports to and from their protobuf messages. Messages are checked here, so that the code that
//! receives the plain types can trust them.

use std::time::Duration;

use omni_core::{AdapterId, Image, Job, JobId, RankId, Report, Round, Size};
use prost::bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::worker::{self as wire, from_worker::Kind};

/// A message that the protocol does not allow.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("malformed message: {0}")]
pub struct Malformed(&'static str);

impl From<RankId> for wire::RankId {
    fn from(RankId { replica, rank, epoch }: RankId) -> Self {
        Self { replica: replica as u32, rank: rank as u32, epoch }
    }
}

impl From<wire::RankId> for RankId {
    fn from(wire::RankId { replica, rank, epoch }: wire::RankId) -> Self {
        Self { replica: replica as usize, rank: rank as usize, epoch }
    }
}

impl From<Round> for wire::Round {
    fn from(round: Round) -> Self {
        Self {
            solo: round.solo,
            drop: numbers(round.drop),
            unload: round.unload.iter().map(|id| id.0).collect(),
            load: round.load.iter().map(to_cbor).collect(),
            encode: round.encode.into_iter().map(Into::into).collect(),
            step: numbers(round.step),
            preview: numbers(round.preview),
            decode: numbers(round.decode),
        }
    }
}

impl TryFrom<wire::Round> for Round {
    type Error = Malformed;

    fn try_from(round: wire::Round) -> Result<Self, Malformed> {
        Ok(Self {
            solo: round.solo,
            drop: ids(round.drop),
            unload: round.unload.into_iter().map(AdapterId).collect(),
            load: round.load.iter().map(|cbor| from_cbor(cbor)).collect::<Result<_, _>>()?,
            encode: round.encode.into_iter().map(TryInto::try_into).collect::<Result<_, _>>()?,
            step: ids(round.step),
            preview: ids(round.preview),
            decode: ids(round.decode),
        })
    }
}

impl From<(JobId, Job)> for wire::Job {
    fn from((id, job): (JobId, Job)) -> Self {
        Self { id: id.0, cbor: to_cbor(&job).into() }
    }
}

impl TryFrom<wire::Job> for (JobId, Job) {
    type Error = Malformed;

    fn try_from(wire::Job { id, cbor }: wire::Job) -> Result<Self, Malformed> {
        Ok((JobId(id), from_cbor(&cbor)?))
    }
}

impl From<Report> for wire::FromWorker {
    fn from(report: Report) -> Self {
        let nanos = |took: Duration| took.as_nanos() as u64;
        let kind = match report {
            Report::Loading { done, total } => Kind::Loading(wire::Loading { done, total }),
            Report::Loaded { memory_bytes } => Kind::Loaded(wire::Loaded { memory_bytes }),
            Report::Memory { peak_bytes } => Kind::Memory(wire::Memory { peak_bytes }),
            Report::AdapterRead { load, digest } => {
                let error = digest.as_ref().err().cloned();
                Kind::AdapterRead(wire::AdapterRead { load, digest: digest.unwrap_or_default(), error })
            }
            Report::Previewed { job, image: Image { size: Size { width, height }, rgb }, took } => {
                Kind::Previewed(wire::Previewed { job: job.0, width, height, rgb, nanos: nanos(took) })
            }
            Report::Encoded { jobs, truncated, took } => {
                Kind::Encoded(wire::Encoded { jobs: numbers(jobs), truncated: numbers(truncated), nanos: nanos(took) })
            }
            Report::Stepped { jobs, shortened, took } => {
                Kind::Stepped(wire::Stepped { jobs: numbers(jobs), shortened: numbers(shortened), nanos: nanos(took) })
            }
            Report::Decoded { job, image: Image { size: Size { width, height }, rgb }, took } => {
                Kind::Decoded(wire::Decoded { job: job.0, width, height, rgb, nanos: nanos(took) })
            }
            Report::Failed { jobs, message } => Kind::Failed(wire::Failed { jobs: numbers(jobs), message }),
            Report::RoundDone => Kind::RoundDone(wire::RoundDone {}),
            Report::Fatal { message } => Kind::Fatal(wire::Fatal { message }),
        };
        Self { kind: Some(kind) }
    }
}

impl TryFrom<wire::FromWorker> for Report {
    type Error = Malformed;

    fn try_from(message: wire::FromWorker) -> Result<Self, Malformed> {
        Ok(match message.kind.ok_or(Malformed("an empty report"))? {
            Kind::Hello(_) => return Err(Malformed("a second hello")),
            Kind::Loading(wire::Loading { done, total }) => Self::Loading { done, total },
            Kind::Loaded(wire::Loaded { memory_bytes }) => Self::Loaded { memory_bytes },
            Kind::Memory(wire::Memory { peak_bytes }) => Self::Memory { peak_bytes },
            Kind::AdapterRead(wire::AdapterRead { load, digest, error }) => {
                Self::AdapterRead { load, digest: error.map_or(Ok(digest), Err) }
            }
            Kind::Previewed(wire::Previewed { job, width, height, rgb, nanos }) => {
                let took = Duration::from_nanos(nanos);
                Self::Previewed { job: JobId(job), image: image(Size { width, height }, rgb)?, took }
            }
            Kind::Encoded(wire::Encoded { jobs, truncated, nanos }) => {
                Self::Encoded { jobs: ids(jobs), truncated: ids(truncated), took: Duration::from_nanos(nanos) }
            }
            Kind::Stepped(wire::Stepped { jobs, shortened, nanos }) => {
                Self::Stepped { jobs: ids(jobs), shortened: ids(shortened), took: Duration::from_nanos(nanos) }
            }
            Kind::Decoded(wire::Decoded { job, width, height, rgb, nanos }) => {
                let image = image(Size { width, height }, rgb)?;
                Self::Decoded { job: JobId(job), image, took: Duration::from_nanos(nanos) }
            }
            Kind::Failed(wire::Failed { jobs, message }) => Self::Failed { jobs: ids(jobs), message },
            Kind::RoundDone(_) => Self::RoundDone,
            Kind::Fatal(wire::Fatal { message }) => Self::Fatal { message },
        })
    }
}

fn to_cbor(value: &impl Serialize) -> Vec<u8> {
    let mut cbor = Vec::new();
    ciborium::into_writer(value, &mut cbor).expect("it is plain data, and writing to memory cannot fail");
    cbor
}

fn from_cbor<T: DeserializeOwned>(cbor: &[u8]) -> Result<T, Malformed> {
    ciborium::from_reader(cbor).map_err(|_| Malformed("a job or an order that cannot be read"))
}

fn image(size: Size, rgb: Bytes) -> Result<Image, Malformed> {
    if size.pixels().checked_mul(3) != Some(rgb.len() as u64) {
        return Err(Malformed("an image whose bytes do not match its size"));
    }
    Ok(Image { size, rgb })
}

fn numbers(ids: Vec<JobId>) -> Vec<u64> {
    ids.into_iter().map(|id| id.0).collect()
}

fn ids(numbers: Vec<u64>) -> Vec<JobId> {
    numbers.into_iter().map(JobId).collect()
}

#[cfg(test)]
mod tests {
    use omni_core::{
        AdapterLoad, AdapterSource, AdapterUse, Generator, Guidance, InputImage, Mask, Reference, StartImage,
    };
    use uuid::Uuid;

    use super::*;

    #[test]
    fn a_round_survives_the_wire() {
        let size = Size { width: 48, height: 32 };
        let (image, mask) = (InputImage::new(size, vec![7; 48 * 32 * 3]), Mask::new(size, vec![200; 48 * 32]));
        let job = Job {
            embedded_guidance: Some(3.5),
            request: Uuid::new_v4(),
            prompt: "可爱的卡通橘猫".into(),
            size,
            steps: 9,
            guidance: Some(Guidance {
                scale: 4.0,
                negative_prompt: "blurry".into(),
                truncation: 0.7_f32.into(),
                normalization: Some(1.5),
            }),
            seed: u64::MAX,
            generator: Generator::Cuda,
            options: Default::default(),
            adapters: vec![AdapterUse { id: AdapterId(7), scale: -0.3 }],
            start: Some(StartImage { image: image.clone(), skipped_steps: 3, mask: Some(mask) }),
            references: vec![Reference { for_vae: image.clone(), for_vision: Some(image) }],
        };
        let round = Round {
            solo: true,
            drop: vec![JobId(1)],
            unload: vec![AdapterId(6)],
            load: vec![AdapterLoad { number: 1, id: AdapterId(8), source: AdapterSource::Fixed(2), bytes: 9 }],
            encode: vec![(JobId(3), job)],
            step: vec![JobId(2), JobId(3)],
            preview: vec![JobId(3)],
            decode: vec![JobId(2)],
        };
        assert_eq!(wire::Round::from(round.clone()).try_into(), Ok(round));
    }

    #[test]
    fn a_round_of_the_largest_pictures_fits_in_a_message() {
        let square = |side| Size { width: side, height: side };
        let bytes = |job| wire::Job::from((JobId(1), job)).cbor.len();
        let (size, plain) = (square(1024), Job::new("a kettle", square(1024), 1));
        let start = StartImage { image: InputImage::blank(size), skipped_steps: 0, mask: Some(Mask::blank(size)) };
        let reference =
            Reference { for_vae: InputImage::blank(size), for_vision: Some(InputImage::blank(square(392))) };
        // 256 times this area is the most that `--max-generated-image-size` takes, and a pass has at most 32 jobs.
        assert!(256 * bytes(Job { start: Some(start), ..plain.clone() }) < wire::MAX_MESSAGE_BYTES);
        assert!(32 * bytes(Job { references: vec![reference; 4], ..plain }) < wire::MAX_MESSAGE_BYTES);
    }

    #[test]
    fn an_image_must_fill_its_size() {
        let decoded = |bytes| Report::Decoded {
            job: JobId(1),
            image: Image { size: Size { width: 2, height: 3 }, rgb: vec![7; bytes].into() },
            took: Duration::from_micros(5),
        };
        assert_eq!(wire::FromWorker::from(decoded(18)).try_into(), Ok(decoded(18)));
        assert!(Report::try_from(wire::FromWorker::from(decoded(17))).is_err());
    }
}
