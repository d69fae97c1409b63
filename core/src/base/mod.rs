//! What every layer speaks of: dtypes, block formats, scalar functions, sizes and errors.

mod build;
mod dtype;
mod error;
pub(crate) mod function;
mod precision;
pub(crate) mod quantised;
mod random;
mod site;
mod size;
mod sort;
mod sync;
mod violation;

pub(crate) use build::{HAS_COMPLEX, HAS_F64, IS_NATIVE, SERVES_MODELS};
pub(crate) use dtype::Lane;
pub use dtype::{DType, Element, Scalar};
pub(crate) use error::require;
pub use error::{Error, ErrorKind, Result};
pub use precision::MatmulPrecision;
pub use quantised::BlockFormat;
pub use random::RngState;
pub(crate) use site::Site;
pub use size::ByteSize;
pub(crate) use size::{KIB, MIB};
pub(crate) use sort::{map_of, sort_by_number, sort_distinct};
pub use sync::{BoxFuture, Shareable};
pub(crate) use sync::{atomically, lock};
pub(crate) use violation::Violation;
