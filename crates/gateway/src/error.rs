//! Why a request has no images, in terms that any transport can map to its own codes.

use omni_orchestrator::Error as JobError;

use crate::gateway::{MAX_REQUEST_BYTES, MAX_UPLOAD_BYTES};

/// The most characters of a client's own text that a message repeats.
const EXCERPT_CHARS: usize = 200;
/// The most bytes of names that a message lists.
const LISTED_BYTES: usize = 1200;

/// A request's failure. The message is complete, and meant for the client.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// The server has API keys, and the request has none of them.
    #[error("the API key is missing or wrong; send it as `Authorization: Bearer KEY`")]
    Unauthorized,
    /// The body did not arrive, or is not a JSON object.
    #[error("{0}")]
    Malformed(String),
    /// The body, or the part of it that is not pictures, is too long.
    #[error("the body must have at most {MAX_REQUEST_BYTES} bytes, or {MAX_UPLOAD_BYTES} with the images of an edit")]
    Oversized,
    /// Other requests' bodies or pictures leave no memory for this one's.
    #[error("too many large requests are waiting; try again shortly")]
    Backlog,
    /// A field has a value that cannot be served.
    #[error("`{field}` {problem}")]
    Invalid {
        /// The field's name in the API.
        field: String,
        /// The rest of a sentence that starts with that name.
        problem: String,
    },
    /// The request names a model that this server does not have.
    #[error("the model `{}` is not served here; omit `model`, or use one of: {}", excerpt(asked), list(served))]
    UnknownModel {
        /// The name in the request.
        asked: String,
        /// The names that would do.
        served: Vec<String>,
    },
    /// The request names an adapter that this server does not offer.
    #[error("the adapter `{}` is not offered here; {}", excerpt(asked), suggest_adapters(known))]
    UnknownAdapter {
        /// The name or path in the request.
        asked: String,
        /// The names that would do.
        known: Vec<String>,
    },
    /// The request was valid, but a job was refused or failed.
    #[error(transparent)]
    Job(#[from] JobError),
    /// A finished picture could not be compressed.
    #[error("cannot encode the image: {0}")]
    Encoding(String),
}

/// The kinds of failure that clients and dashboards tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    Unauthorized,
    Invalid,
    QueueFull,
    Deadline,
    Unavailable,
    Internal,
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }

    pub(crate) fn reason(&self) -> Reason {
        match self {
            Self::Unauthorized => Reason::Unauthorized,
            Self::Malformed(_) | Self::Oversized | Self::Invalid { .. } | Self::UnknownModel { .. } => Reason::Invalid,
            Self::UnknownAdapter { .. }
            | Self::Job(JobError::TooLarge { .. } | JobError::TooManyReferences { .. })
            | Self::Job(JobError::CacheTooLarge { .. } | JobError::Adapter(_)) => Reason::Invalid,
            Self::Backlog | Self::Job(JobError::QueueFull { .. }) => Reason::QueueFull,
            Self::Job(JobError::Deadline { .. }) => Reason::Deadline,
            Self::Job(JobError::Unavailable(_) | JobError::Stopped(_)) => Reason::Unavailable,
            Self::Job(JobError::Failed(_)) | Self::Encoding(_) => Reason::Internal,
        }
    }

    /// The field to change, if one is to blame.
    pub fn field(&self) -> Option<&str> {
        match self {
            Self::Invalid { field, .. } => Some(field),
            Self::UnknownModel { .. } => Some("model"),
            Self::UnknownAdapter { .. } | Self::Job(JobError::Adapter(_)) => Some("lora"),
            Self::Job(JobError::TooLarge { .. }) => Some("size"),
            Self::Job(JobError::TooManyReferences { .. }) => Some("image"),
            Self::Job(JobError::CacheTooLarge { .. }) => Some("cache_backend"),
            Self::Job(JobError::Deadline { .. }) => Some("deadline_ms"),
            _ => None,
        }
    }
}

impl Reason {
    pub const ALL: [Self; 6] =
        [Self::Unauthorized, Self::Invalid, Self::QueueFull, Self::Deadline, Self::Unavailable, Self::Internal];

    pub fn label(self) -> &'static str {
        match self {
            Self::Unauthorized => "unauthorized",
            Self::Invalid => "invalid",
            Self::QueueFull => "queue_full",
            Self::Deadline => "deadline",
            Self::Unavailable => "unavailable",
            Self::Internal => "internal",
        }
    }
}

fn suggest_adapters(known: &[String]) -> String {
    match known {
        [] => "requests can choose only those of --lora-dir and --lora-modules, and there are none".into(),
        _ => format!("use one of: {}", list(known)),
    }
}

/// Joins the first of `names`, and counts the rest.
fn list(names: &[String]) -> String {
    let mut bytes = 0;
    let fits = |name: &String| {
        bytes += name.len() + ", ".len();
        bytes <= LISTED_BYTES
    };
    let listed: Vec<_> = names.iter().map(|name| excerpt(name)).take_while(fits).collect();
    match names.len() - listed.len() {
        0 => listed.join(", "),
        more => format!("{}, and {more} more that GET /v1/models lists", listed.join(", ")),
    }
}

/// Leaves out the middle of a long text. A gRPC status travels in a header, where there is little room.
pub(crate) fn excerpt(text: &str) -> String {
    let head = text.char_indices().nth(EXCERPT_CHARS / 2);
    match head.zip(text.char_indices().nth_back(EXCERPT_CHARS / 2)) {
        Some(((head, _), (tail, _))) if head < tail => format!("{}...{}", &text[..head], &text[tail..]),
        _ => text.into(),
    }
}
