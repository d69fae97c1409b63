//! Pure functions from a graph to a planned program. They run in the order `split`, `fuse`, `lower`
//! and `plan`, and `fit` repeats that until the program fits its room.

mod fit;
mod fuse;
mod join;
mod lower;
#[cfg(not(target_arch = "wasm32"))]
mod many;
mod plan;
mod split;

#[cfg(feature = "faults")]
pub(crate) use self::{join::join_products, lower::lower};
pub(crate) use fit::{Linkage, Outcome, Planned, compile};
#[cfg(not(target_arch = "wasm32"))]
pub(crate) use plan::Bounds;
pub(crate) use plan::Needs;
