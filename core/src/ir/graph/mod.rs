//! A graph of primitives. A node is a dense array, and an edge is a strided view of one, so views
//! cost no node and no copy.

mod attention;
mod custom;
#[cfg(feature = "geometric")]
mod geometric;
mod layout;
mod op;
mod plain;
mod window;

pub(crate) use attention::{Adjustments, AttentionForm, AttentionPass, DROPOUT_FACTORS, Extras};
pub use custom::CustomItem;
pub(crate) use custom::{CustomCall, CustomInput, CustomKernel};
#[cfg(feature = "geometric")]
pub(crate) use geometric::{Aggregate, Farthest, Geometric, Held, Neighbours};
pub(crate) use layout::{Dims, Layout, MAX_ELEMENTS};
pub(crate) use op::{Fold, Op, Routine, SCAN_BY_THREADS, Scaling};
pub(crate) use plain::{Edge, Graph, Input, NodeId, Origin, TracedNode, Word};
pub(crate) use window::{Axis, Patches, Window};
