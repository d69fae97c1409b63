//! Branches and loops: [`cond`] and [`for_loop`].
//!
//! Each calls its function once, on *stand-ins*, which are tensors with no data. It copies the graph
//! that results into the graph around it.

mod flow;
mod traced;

pub use flow::{cond, for_loop};
