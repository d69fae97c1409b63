//! What [`coracle`] needs in a browser: files that a visitor picked, downloads, a cache for them,
//! and a place to spill to.
//! Weights stay outside wasm memory, and are read by range.
//!
//! ```ignore
//! use coracle::{Device, models::LanguageModel};
//! use coracle_wasm::RemoteFolder;
//!
//! let folder = RemoteFolder::on_hub("HuggingFaceTB/SmolLM2-135M-Instruct");
//! let model = LanguageModel::load(&folder, &Device::auto().await?).await?;
//! ```
//!
//! The crate is empty on other targets than wasm32.

#![cfg(target_arch = "wasm32")]
// coracle's types are the same as on native targets, where threads share them.
#![allow(clippy::arc_with_non_send_sync)]

#[cfg(feature = "bindings")]
mod bindings;
mod blob;
pub mod cache;
mod download;
mod js;
mod kernel_cache;
mod lock;
mod opfs;
mod remote;
mod request;
mod revision;
#[cfg(feature = "schema-bindings")]
mod schema;
mod spill;

pub use blob::{BlobFolder, BlobSource};
pub use kernel_cache::LocalKernelCache;
pub use remote::{Progress, RemoteFolder};
pub use spill::OpfsSpill;
