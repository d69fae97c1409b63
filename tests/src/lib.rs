//! What coracle's test binaries share.

pub mod array;
pub mod devices;
pub mod harness;
pub mod server;
pub mod tiny;
