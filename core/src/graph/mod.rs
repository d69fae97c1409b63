//! The lazy graph: nodes that tensors point into, and its trace as plain data.
//!
//! A node is a dense array, pending or evaluated. A [`NodeView`] is a strided view of one, so views
//! cost no node and no copy.

mod custom;
mod layout;
mod node;
mod op;
mod plain;
mod trace;
mod window;

pub use custom::CustomItem;
pub(crate) use custom::{CustomCall, CustomInput, CustomKernel};
pub(crate) use layout::{Dims, Layout};
pub(crate) use node::{Node, NodeView};
pub(crate) use op::{AttentionPass, Fold, Op, Routine, Scaling};
pub(crate) use plain::{Edge, Graph, Input, NodeId, Origin, TracedNode, Word};
pub(crate) use trace::Trace;
pub(crate) use window::{Axis, Patches, Window};
