//! What the TypeScript in `wasm/ts` calls. That checks every argument's type first, and is the
//! public API.

// The TypeScript has the documentation.
#![allow(missing_docs)]

mod arguments;
#[cfg(feature = "graph-bindings")]
mod collate;
#[cfg(feature = "graph-bindings")]
mod control;
mod custom;
mod device;
#[cfg(feature = "graph-bindings")]
mod geometric;
mod handles;
#[cfg(feature = "model-bindings")]
mod models;
mod ops;
mod results;
mod tasks;
mod tensor;
mod training;

/// Smaller and faster than the standard library's.
#[global_allocator]
static ALLOCATOR: talc::wasm::WasmDynamicTalc = talc::wasm::new_wasm_dynamic_allocator();
