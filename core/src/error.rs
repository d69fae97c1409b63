//! The one error type.

use crate::ByteSize;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The message names the cause and, where there is one, the remedy.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An op was given shapes, dtypes or values that it cannot take.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Invalid {
        /// The op's name.
        op: &'static str,
        /// What is wrong with its arguments.
        message: String,
    },
    /// An index lies outside its dimension.
    #[error("index {index} is out of range for a dimension of size {size}")]
    #[non_exhaustive]
    Index {
        /// The index that was given.
        index: i64,
        /// The size of the dimension.
        size: usize,
    },
    /// The work does not fit the GPU memory budget, even with all weights streamed.
    #[error("a GPU memory budget of {budget} is too small for this work; {sufficient} would do")]
    #[non_exhaustive]
    Budget {
        /// The budget in force.
        budget: ByteSize,
        /// A budget in which the work fits.
        sufficient: ByteSize,
    },
    /// An allocation failed.
    #[error("{0}")]
    OutOfMemory(String),
    /// The GPU that was asked for is not there.
    #[error("{0}")]
    NoAdapter(String),
    /// The device or its driver failed. Tensors on it cannot be used any more.
    #[error("the device failed: {0}")]
    Device(String),
    /// A file cannot be read, or does not hold what it should.
    #[error("{name}: {message}")]
    #[non_exhaustive]
    File {
        /// The file's path or address.
        name: String,
        /// What is wrong with it.
        message: String,
    },
    /// A model cannot be found, loaded or run.
    #[error("{0}")]
    Model(String),
    /// A prompt leaves no room in the model's context.
    #[error("the prompt has {tokens} tokens, but the context holds {limit}; shorten the prompt")]
    #[non_exhaustive]
    Context {
        /// The prompt's length.
        tokens: usize,
        /// The context's length.
        limit: usize,
    },
}

impl Error {
    /// An [`Error::File`], for those who implement a [`ByteSource`](crate::ByteSource).
    pub fn file(name: impl ToString, message: impl ToString) -> Self {
        Self::File { name: name.to_string(), message: message.to_string() }
    }

    pub(crate) fn invalid(op: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { op, message: message.into() }
    }
}

/// Returns an [`Error::Invalid`] unless the condition holds.
macro_rules! require {
    ($condition:expr, $op:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::invalid($op, format!($($message)+)));
        }
    }};
}
pub(crate) use require;
