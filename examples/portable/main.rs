//! Loads a model, trains it in less GPU memory than it needs, and saves it. `training.rs` has all of
//! that, and is the same natively and in a browser. The two beside it only hand it a file.
//!
//!     cargo run --release --example portable -- CHECKPOINT [auto|cpu|gpu|gpu:N]
//!     cargo xtask web --serve      # and open portable.html

#![cfg_attr(target_arch = "wasm32", allow(clippy::arc_with_non_send_sync))]

#[cfg_attr(not(target_arch = "wasm32"), path = "native.rs")]
#[cfg_attr(target_arch = "wasm32", path = "web.rs")]
mod platform;
mod training;

fn main() -> coracle::Result<()> {
    platform::start()
}
