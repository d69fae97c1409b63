//! The one error type.

use std::{fmt, sync::Arc};

use super::Site;
use crate::ByteSize;

/// The result of anything that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure. Its message names the cause and, where there is one, the remedy.
// One pointer, since nearly every line of an op can return it.
#[derive(Clone)]
pub struct Error(Arc<Failure>);

#[derive(Clone)]
struct Failure {
    kind: ErrorKind,
    /// If it came when an op ran, and not at its call: the ops that can have caused it.
    suspects: Vec<Site>,
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Failure { kind, suspects } = &*self.0;
        write!(f, "{kind}")?;
        for (at, site) in suspects.iter().enumerate() {
            write!(f, "{} in {site}", if at == 0 { "," } else { ", or" })?;
        }
        Ok(())
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut tuple = f.debug_tuple("Error");
        self.0.suspects.iter().fold(tuple.field(self.kind()), |it, site| it.field(site)).finish()
    }
}

impl std::error::Error for Error {}

/// What went wrong.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ErrorKind {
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
    /// An op found, while it ran, data that it cannot take.
    #[error("{0}")]
    Data(&'static str),
    /// A matrix has no factors or inverse of the kind that was asked for.
    #[error("{} {problem}", matrix.map_or("the matrix".into(), |it| format!("matrix {it} of the batch")))]
    #[non_exhaustive]
    Matrix {
        /// Such as "is singular".
        problem: &'static str,
        /// The first such matrix, counted through all dimensions of the batch, if there is one.
        matrix: Option<usize>,
    },
    /// Anomaly mode has found the first NaN.
    #[cfg(feature = "anomaly")]
    #[error(
        "{}{op}, called at {place}, {}",
        if *is_backward { "the gradient of " } else { "" },
        if *was_given { "is given a NaN from outside" } else { "makes a NaN" }
    )]
    #[non_exhaustive]
    Anomaly {
        /// The op's name.
        op: &'static str,
        /// The file, line and column of its call.
        place: String,
        /// The NaN is in a gradient that the op passes back.
        is_backward: bool,
        /// One of the op's inputs holds a NaN already.
        was_given: bool,
    },
    /// An op cannot be split finely enough for the memory budget.
    #[error(
        "a memory budget of {budget} is too small for {op}, whose working set is {working_set}; \
         {sufficient} would do"
    )]
    #[non_exhaustive]
    Budget {
        /// The op that needs most.
        op: &'static str,
        /// What it must have on the device at once.
        working_set: ByteSize,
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
    /// A tensor's data is gone. The device, and tensors that have a copy elsewhere, still work.
    #[error("a tensor is gone: {0}")]
    Lost(String),
    /// [`Device::cancel`](crate::Device::cancel) stopped the work. No tensor is harmed.
    #[error("the work was cancelled")]
    Cancelled,
    /// A custom op's WGSL does not compile. The device still works.
    #[error("{op}: line {line}, column {column} of its WGSL: {message}")]
    #[non_exhaustive]
    Shader {
        /// The op's name.
        op: String,
        /// In the text that the op was given, from 1.
        line: usize,
        /// In characters, from 1.
        column: usize,
        /// What the compiler says.
        message: String,
    },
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

impl From<ErrorKind> for Error {
    #[cold]
    fn from(kind: ErrorKind) -> Self {
        Self(Arc::new(Failure { kind, suspects: Vec::new() }))
    }
}

impl Error {
    /// What went wrong, for a program to act on.
    pub fn kind(&self) -> &ErrorKind {
        &self.0.kind
    }

    /// An [`ErrorKind::File`], for those who implement a [`ByteSource`](crate::ByteSource).
    pub fn file(name: impl ToString, message: impl ToString) -> Self {
        ErrorKind::File { name: name.to_string(), message: message.to_string() }.into()
    }

    /// An [`ErrorKind::Invalid`], for ops and layers of your own.
    pub fn invalid(op: &'static str, message: impl Into<String>) -> Self {
        ErrorKind::Invalid { op, message: message.into() }.into()
    }

    /// An [`ErrorKind::Context`], for so many tokens where the context holds only `limit`.
    pub fn past_context(tokens: usize, limit: usize) -> Self {
        ErrorKind::Context { tokens, limit }.into()
    }

    /// What a kernel reports of a row that a table lacks.
    pub(crate) fn bad_index(index: i32, size: usize) -> Self {
        // A page's plain tensors have no op that reports one.
        let has_violations =
            super::IS_NATIVE || cfg!(any(feature = "geometric", feature = "linalg"));
        let violation = has_violations.then(|| super::Violation::behind(index, size)).flatten();
        violation.unwrap_or(ErrorKind::Index { index: index.into(), size }).into()
    }

    /// Names those of the lookups that can have met this bad index. Each comes with its table's rows.
    pub(crate) fn blaming(mut self, lookups: impl IntoIterator<Item = (Site, usize)>) -> Self {
        const MOST: usize = 4;
        let rows = match self.kind() {
            ErrorKind::Index { size, .. } => *size,
            ErrorKind::Data(_) | ErrorKind::Matrix { .. } => 1,
            _ => return self,
        };
        let suspects = &mut Arc::make_mut(&mut self.0).suspects;
        for (site, _) in lookups.into_iter().filter(|it| it.1 == rows) {
            // A backward pass checks again what the forward one did.
            let is_new = !suspects.contains(&site) && (site.has_location() || suspects.is_empty());
            suspects.extend((is_new && suspects.len() < MOST).then_some(site));
        }
        self
    }

    /// Whether the same work would fail again, on any device.
    pub(crate) fn is_due_to_data(&self) -> bool {
        matches!(
            self.kind(),
            ErrorKind::Index { .. } | ErrorKind::Data(_) | ErrorKind::Matrix { .. }
        )
    }

    /// The same as [`invalid`](Self::invalid), for a message that is yet to be formatted. It keeps
    /// that code out of the caller.
    #[cold]
    #[inline(never)]
    pub fn formatted(op: &'static str, message: std::fmt::Arguments<'_>) -> Self {
        Self::invalid(op, std::fmt::format(message))
    }
}

/// Returns an [`ErrorKind::Invalid`] unless the condition holds. It takes the op's name, and a message
/// as `format!` does.
///
/// ```
/// fn head_size(width: usize, heads: usize) -> coracle::Result<usize> {
///     coracle::require!(width % heads == 0, "attention", "{heads} heads do not divide {width}");
///     Ok(width / heads)
/// }
/// assert_eq!(head_size(8, 3).unwrap_err().to_string(), "attention: 3 heads do not divide 8");
/// ```
#[macro_export]
macro_rules! require {
    ($condition:expr, $op:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::formatted($op, format_args!($($message)+)));
        }
    }};
}
pub(crate) use require;
