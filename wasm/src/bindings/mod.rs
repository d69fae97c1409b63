//! What the TypeScript in `wasm/ts` calls. That checks every argument's type first, and is the
//! public API.

// The TypeScript has the documentation.
#![allow(missing_docs)]

mod arguments;
#[cfg(feature = "extra-bindings")]
mod collate;
mod console;
#[cfg(feature = "extra-bindings")]
mod control;
mod custom;
mod device;
#[cfg(feature = "model-bindings")]
mod disk;
mod files;
#[cfg(any(feature = "extra-bindings", feature = "model-bindings"))]
mod folders;
#[cfg(feature = "extra-bindings")]
mod geometric;
#[cfg(feature = "gpu-bindings")]
mod gpu;
mod handles;
mod mixed;
#[cfg(feature = "model-bindings")]
mod models;
#[cfg(feature = "extra-bindings")]
mod onnx;
mod ops;
#[cfg(feature = "model-bindings")]
mod replies;
mod results;
#[cfg(feature = "science-bindings")]
mod science;
mod tasks;
mod tensor;
mod training;

/// Smaller and faster than the standard library's.
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();
