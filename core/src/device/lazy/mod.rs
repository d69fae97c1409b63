//! The lazy graph: nodes that tensors point into, and its trace as plain data.
//!
//! A node is a dense array, pending or evaluated. A [`NodeView`] is a strided view of one.

#[cfg(feature = "compile")]
mod batch;
mod node;
#[cfg(feature = "compile")]
mod template;
mod trace;

#[cfg(feature = "models")]
pub(crate) use node::Errand;
pub(crate) use node::{Crossing, Node, NodeView};
#[cfg(feature = "compile")]
pub(crate) use template::{Template, Usage};
pub(crate) use trace::Trace;
