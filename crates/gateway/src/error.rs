//! Why a request has no images, in terms that any transport can map to its own codes.

/// A request's failure. The message is complete, and meant for the client.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A field has a value that cannot be served.
    #[error("`{field}` {problem}")]
    Invalid {
        /// The field's name in the API.
        field: String,
        /// The rest of a sentence that starts with that name.
        problem: String,
    },
    /// The request names a model that this server does not have.
    #[error("the model `{asked}` is not served here; omit `model`, or use one of: {}", served.join(", "))]
    UnknownModel {
        /// The name in the request.
        asked: String,
        /// The names that would do.
        served: Vec<String>,
    },
    /// The request was sound, but a job was refused or failed.
    #[error(transparent)]
    Job(#[from] omni_orchestrator::Error),
    /// A finished picture could not be compressed.
    #[error("cannot encode the image: {0}")]
    Encoding(String),
}

impl Error {
    pub(crate) fn invalid(field: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { field: field.into(), problem: problem.into() }
    }
}
