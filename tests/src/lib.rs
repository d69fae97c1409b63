//! What coracle's test binaries share.

pub mod array;
pub mod blocks;
pub mod devices;
pub mod gguf;
pub mod harness;
pub mod manual;
pub mod onnx;
pub mod science;
pub mod server;
pub mod tiny;
