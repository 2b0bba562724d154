//! Errors, sorted by who can mend them.

use std::fmt::Display;
use std::path::Path;

/// A message for the user that names the cause and, where there is one, the fix.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A setting or an input file is wrong.
    #[error("{0}")]
    Input(String),
    /// The machine or the network failed, or a run did.
    #[error("{0}")]
    Failure(String),
}

/// A value or an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns early with an [`Error::Input`], formatted as by `format!`.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)+) => {
        return Err($crate::Error::Input(format!($($message)+)))
    };
}

impl Error {
    /// An input file could not be read.
    pub fn reading(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!(
            "cannot read {}: {cause}. Check the path and its permissions.",
            path.display()
        ))
    }

    /// A file could not be written.
    pub fn writing(path: &Path, cause: impl Display) -> Self {
        Self::Failure(format!(
            "cannot write {}: {cause}. Check the free space and permissions there.",
            path.display()
        ))
    }

    /// An input file is not what its name says.
    pub fn damaged(path: &Path, cause: impl Display) -> Self {
        Self::Input(format!(
            "{} is truncated or damaged ({cause}). Download or copy it again.",
            path.display()
        ))
    }

    /// The same kind of error with its message rewritten.
    pub fn reworded(self, reword: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Input(message) => Self::Input(reword(message)),
            Self::Failure(message) => Self::Failure(reword(message)),
        }
    }
}
