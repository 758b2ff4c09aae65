use std::path::{Path, PathBuf};

/// The result of reading or writing a model.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The operating system refused.
    #[error("cannot {action} {}: {cause}", path.display())]
    Io {
        /// What was being done.
        action: &'static str,
        /// To which file.
        path: PathBuf,
        /// The system's answer.
        cause: std::io::Error,
    },
    /// The file is damaged, or is not what it claims to be.
    #[error("{0}")]
    Invalid(String),
    /// The model is sound, but needs something that is not implemented.
    #[error("{0}")]
    Unsupported(String),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl Fn(std::io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    /// Names the file that the problem is in.
    pub(crate) fn in_file(self, path: &Path) -> Self {
        match self {
            Self::Invalid(problem) => Self::Invalid(format!("{}: {problem}", path.display())),
            Self::Unsupported(what) => Self::Unsupported(format!("{}: {what}", path.display())),
            io => io,
        }
    }

    pub(crate) fn cut_short(needed: usize, len: usize) -> Self {
        invalid!("the file is cut short: it has {len} bytes and needs {needed}; download it again")
    }
}

macro_rules! invalid {
    ($($message:tt)*) => { $crate::Error::Invalid(format!($($message)*)) };
}
macro_rules! unsupported {
    ($($message:tt)*) => { $crate::Error::Unsupported(format!($($message)*)) };
}
pub(crate) use {invalid, unsupported};

/// Refuses a count past its limit.
pub(crate) fn within(what: &str, count: u64, limit: usize) -> Result<usize> {
    match usize::try_from(count) {
        Ok(count) if count <= limit => Ok(count),
        _ => Err(invalid!("{what} is {count}, past the limit of {limit}")),
    }
}
