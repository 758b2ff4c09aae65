/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. Each message names the cause and, where there is one, the way out.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The name leads to no model, on disk or on the hub.
    #[error("{0}")]
    NotFound(String),
    /// The model's files are damaged or unsupported, or could not be read or written.
    #[error(transparent)]
    Format(#[from] hotset_format::Error),
    /// The options cannot be met on this machine.
    #[error(transparent)]
    Plan(#[from] hotset_plan::Error),
    /// This CPU lacks the instruction set.
    #[error(transparent)]
    Isa(#[from] hotset_kernels::IsaError),
    /// The tokenizer or the chat template failed.
    #[error(transparent)]
    Text(#[from] hotset_tokenizer::Error),
    /// The input does not suit the model, or the model failed on it.
    #[error(transparent)]
    Run(#[from] hotset_runtime::Error),
    /// There is no GPU, or it failed.
    #[cfg(feature = "gpu")]
    #[error(transparent)]
    Gpu(#[from] hotset_gpu::Error),
    /// The model could not be shrunk.
    #[cfg(feature = "calibrate")]
    #[error(transparent)]
    Shrink(#[from] hotset_calibrate::Error),
}

impl Error {
    /// Whether the call's input or settings are at fault, and not the model or the machine.
    pub fn is_bad_input(&self) -> bool {
        use {hotset_runtime::Error as Run, hotset_tokenizer::Error as Text};
        #[cfg(feature = "gpu")]
        if matches!(self, Self::Gpu(_) | Self::Run(Run::Gpu(_))) {
            return false;
        }
        !matches!(
            self,
            Self::NotFound(_)
                | Self::Format(_)
                | Self::Text(Text::Tokenizer(_))
                | Self::Run(Run::NotFinite | Run::Read(_) | Run::System(_) | Run::Cancelled)
        )
    }

    /// Whether there were more tokens than the context holds.
    pub fn is_too_long(&self) -> bool {
        matches!(self, Self::Run(hotset_runtime::Error::ContextExceeded { .. }))
    }

    /// Whether [`crate::Model::cancel_when`] ended the call.
    pub fn is_cancelled(&self) -> bool {
        matches!(self, Self::Run(hotset_runtime::Error::Cancelled))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        hotset_runtime::Error::Invalid(message.into()).into()
    }
}
