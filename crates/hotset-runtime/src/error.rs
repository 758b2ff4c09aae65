/// The result of running a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A sequence would grow past the context.
    #[error("{tokens} tokens do not fit a context of {context}; shorten the text{}", if .context < .limit { format!(", or raise --ctx up to {limit}") } else { String::new() })]
    ContextExceeded {
        /// How many there would be.
        tokens: usize,
        /// How many the plan allows.
        context: usize,
        /// How many the model allows.
        limit: usize,
    },
    /// A token id has no row in the embedding.
    #[error("token {token} is outside the model's vocabulary of {vocab}")]
    UnknownToken {
        /// The id.
        token: u32,
        /// The number of rows.
        vocab: usize,
    },
    /// There are too few tokens to predict from.
    #[error("{0}")]
    TooFewTokens(&'static str),
    /// The weights are damaged, or overflow their type.
    #[error("the model's logits are not finite; its weights are damaged, or overflow this dtype")]
    NotFinite,
    /// The job was cancelled before it ended.
    #[error("the call was cancelled")]
    Cancelled,
    /// A setting is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The model's files could not be read, or have changed since they were opened.
    #[error(transparent)]
    Read(#[from] hotset_format::Error),
    /// The GPU failed.
    #[cfg(feature = "gpu")]
    #[error(transparent)]
    Gpu(#[from] hotset_gpu::Error),
    /// The operating system refused memory or a thread.
    #[error("cannot get memory or threads from the system ({0}); a smaller --ctx reserves less")]
    System(std::io::Error),
}

impl From<std::io::Error> for Error {
    fn from(cause: std::io::Error) -> Self {
        Self::System(cause)
    }
}
