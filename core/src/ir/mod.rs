//! Work as plain data, in its three forms: a graph of ops, a program of dispatches, and a plan for
//! its memory.

pub(crate) mod graph;
pub(crate) mod items;
pub(crate) mod plan;
pub(crate) mod program;
mod target;

pub(crate) use target::Target;
