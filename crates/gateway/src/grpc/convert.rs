//! Between the protobuf messages and the request path's own types.

use omni_core::Size;
use omni_proto::public::generate_event::Event;
use omni_proto::public::{File, GenerateEvent, GenerateRequest, Image, Preview, Progress};
use tonic::{Code, Status};

use crate::error::Reason;
use crate::generation::Update;
use crate::{Error, ExtraParams, Format, ImageRequest, Normalization, Picture};

impl From<GenerateRequest> for ImageRequest {
    fn from(message: GenerateRequest) -> Self {
        Self {
            prompt: Some(message.prompt),
            model: message.model,
            n: message.n.map(Into::into),
            size: message.size,
            width: None,
            height: None,
            num_inference_steps: message.num_inference_steps.map(Into::into),
            guidance_scale: message.guidance_scale,
            true_cfg_scale: message.true_cfg_scale,
            negative_prompt: message.negative_prompt,
            seed: message.seed.map(Into::into),
            generator_device: message.generator_device,
            output_format: message.output_format,
            output_compression: message.output_compression.map(Into::into),
            extra_params: Some(ExtraParams {
                cfg_truncation: message.cfg_truncation,
                cfg_normalization: message.cfg_normalization.map(Normalization::Factor),
            }),
            partial_images: message.partial_images.map(Into::into),
            priority: message.priority.map(Into::into),
            deadline_ms: message.deadline_ms.map(Into::into),
            lora: None,
        }
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match (&error, error.reason()) {
            (Error::UnknownModel { .. }, _) => Code::NotFound,
            (_, Reason::Invalid) => Code::InvalidArgument,
            (_, Reason::Unauthorized) => Code::Unauthenticated,
            (_, Reason::QueueFull) => Code::ResourceExhausted,
            (_, Reason::Deadline) => Code::DeadlineExceeded,
            (_, Reason::Unavailable) => Code::Unavailable,
            (_, Reason::Internal) => Code::Internal,
        };
        let mut status = Self::new(code, error.to_string().replace("`extra_params.", "`"));
        if let Error::Job(omni_orchestrator::Error::QueueFull { retry_after, .. }) = error {
            // gRPC's Retry-After, which clients with a retry policy obey.
            status.metadata_mut().insert("grpc-retry-pushback-ms", (1000 * retry_after.as_secs()).into());
        }
        status
    }
}

pub fn event(update: Update, size: Size, format: Format) -> GenerateEvent {
    let event = match update {
        Update::Stepped { index, step, steps } => Event::Progress(Progress { index, step, steps }),
        Update::Preview { index, number, size, bytes } => {
            Event::Preview(Preview { index, partial_image_index: number, file: Some(file(bytes, size, format)) })
        }
        Update::Picture(picture) => Event::Image(image(picture, size, format)),
    };
    GenerateEvent { event: Some(event) }
}

pub fn image(picture: Picture, size: Size, format: Format) -> Image {
    Image {
        index: picture.index,
        seed: picture.seed as u64,
        prompt_truncated: picture.prompt_truncated,
        stage_durations: picture.stages().into_iter().map(|(name, seconds)| (name.into(), seconds)).collect(),
        file: Some(file(picture.bytes, size, format)),
    }
}

fn file(data: Vec<u8>, Size { width, height }: Size, format: Format) -> File {
    File { data, format: format.name().into(), width, height }
}
