//! `models` and `onnx` may use nothing that a user cannot. Here they are compiled a second time, as a
//! user's crate, so that `cargo xtask lint` fails on any private item, method or field of coracle.

pub use coracle::*;

#[path = "../../core/src/models/mod.rs"]
pub mod models;
#[path = "../../core/src/onnx/mod.rs"]
pub mod onnx;
