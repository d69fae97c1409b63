//! Branches, loops and batches: [`cond`], [`for_loop`] and [`vmap`].
//!
//! Each calls its function once, on *stand-ins*, which are tensors with no data. It copies the graph
//! that results into the graph around it.

mod flow;
mod traced;
mod vmap;

pub use flow::{cond, for_loop};
pub use vmap::vmap;
