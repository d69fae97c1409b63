//! What [`coracle`] needs outside a browser: blocking calls, files, spilling, downloads, TensorBoard logs
//! and [training over MPI](distributed).
//!
//! ```no_run
//! use coracle::{Device, models::LanguageModel};
//! use coracle_native::{Hub, Wait};
//!
//! let files = Hub::from_env().open("HuggingFaceTB/SmolLM2-135M-Instruct")?;
//! let model = LanguageModel::load(&files, &Device::auto().wait()?).wait()?;
//! # Ok::<(), coracle::Error>(())
//! ```

mod cache;
#[cfg(feature = "cli")]
pub mod cli;
pub mod distributed;
mod files;
mod host;
#[cfg(feature = "models")]
mod hub;
mod mapped;
#[cfg(feature = "models")]
mod model;
mod places;
#[cfg(feature = "models")]
mod quantised;
mod read_ahead;
mod replace;
mod saving;
mod spill;
mod sync;
mod tensorboard;

pub use cache::CacheFolder;
pub use files::Folder;
pub use host::{default_host_budget, native_options};
#[cfg(feature = "models")]
pub use hub::{CachedModel, Hub, Progress, download_file};
pub use mapped::MappedFile;
#[cfg(feature = "models")]
pub use model::LocalModel;
#[cfg(feature = "models")]
pub use quantised::QuantisedCopy;
pub use saving::{
    draft_bytes, load_checkpoint, load_idx, load_npy, load_npz, save_checkpoint, save_npy,
    write_atomically, write_atomically_with,
};
pub use spill::SpillFile;
pub use tensorboard::SummaryWriter;

/// Blocks on any of coracle's async calls: `tensor.to_vec::<f32>().wait()`.
pub trait Wait: Future + Sized {
    /// Blocks the thread until the future is done.
    fn wait(self) -> Self::Output {
        pollster::block_on(self)
    }
}

impl<F: Future> Wait for F {}
