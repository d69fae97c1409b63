//! Functions that are traced once: [`compile`], [`cond`] and [`for_loop`].
//!
//! Each calls its function on *stand-ins*, which are tensors with no data, and keeps the graph that
//! results. `compile` makes a program of it. The other two copy it into the graph around them.

mod changes;
mod compiled;
mod flow;
mod recording;
mod state;
mod traced;

pub use compiled::{Compiled, compile};
pub use flow::{cond, for_loop};
