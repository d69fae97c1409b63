//! Functions and training steps that are traced once, and replayed.
//!
//! [`compile`] calls its function on *stand-ins*, which are tensors with no data, and makes a program
//! of the graph that results.

mod changes;
mod compiled;
mod draft;
mod recording;
mod state;

pub use compiled::{Compiled, compile};
