//! Pure functions from a graph to a planned program. They run in the order `split`, `fuse`, `lower`
//! and `plan`, and `fit` repeats that until the program fits its room.

mod fit;
mod fuse;
mod lower;
mod plan;
mod split;

pub(crate) use fit::{Linkage, Outcome, Planned, compile};
#[cfg(feature = "faults")]
pub(crate) use lower::lower;
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use plan::Bounds;
pub(crate) use plan::Needs;
