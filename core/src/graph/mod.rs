//! The lazy graph: nodes that tensors point into, and its trace as plain data.
//!
//! A node is a dense array, pending or evaluated. A [`NodeView`] is a strided view of one, so views
//! cost no node and no copy.

mod custom;
#[cfg(feature = "geometric")]
mod geometric;
mod layout;
mod node;
mod op;
mod plain;
#[cfg(feature = "compile")]
mod template;
mod trace;
mod window;

pub use custom::CustomItem;
pub(crate) use custom::{CustomCall, CustomInput, CustomKernel};
#[cfg(feature = "geometric")]
pub(crate) use geometric::{Aggregate, Farthest, Geometric, Held, Neighbours, Violation};
pub(crate) use layout::{Dims, Layout, MAX_ELEMENTS};
pub(crate) use node::{Node, NodeView};
pub(crate) use op::{AttentionPass, Fold, Op, Routine, Scaling};
pub(crate) use plain::{Edge, Graph, Input, NodeId, Origin, TracedNode, Word};
#[cfg(feature = "compile")]
pub(crate) use template::Template;
pub(crate) use trace::Trace;
pub(crate) use window::{Axis, Patches, Window};
