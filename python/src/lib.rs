//! The extension module `coracle._native`. The Python in `python/coracle` is the public API, and
//! `_native.pyi` there has the types of all that is here.

mod arguments;
mod compiled;
mod device;
mod distributed;
mod dlpack;
mod errors;
mod models;
mod ops;
mod tensor;
mod training;
mod wait;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `coracle` command, and returns its exit status.
#[pyfunction]
fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
    py.detach(|| coracle_native::cli::main(words))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{
        compiled::{Cell, Compiled},
        device::{Device, devices},
        distributed::{all_reduce, barrier, leave, place},
        dlpack::{Memory, samples, to_capsule},
        main,
        models::{EmbeddingModel, LanguageModel, Reply},
        ops::call,
        tensor::Handle,
        training::{Rule, Trainer, clip_grad_norm},
        wait::{is_grad_enabled, set_grad_enabled},
        watch::still_hold,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
