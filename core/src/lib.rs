//! A portable tensor runtime. One set of WGSL kernels runs on any GPU, natively and in a browser,
//! and a pager fits a model into whatever GPU memory there is. Without a GPU it runs on the CPU.
//!
//! ```
//! use coracle::{Device, Tensor};
//!
//! # pollster::block_on(async {
//! let device = Device::auto().await?;
//! let a = Tensor::from_slice(&[1f32, 2., 3., 4., 5., 6.], [2, 3], &device)?;
//! let product = a.matmul(&a.reshape([3, 2])?)?;
//! assert_eq!(product.to_vec::<f32>().await?, [22., 28., 49., 64.]);
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```
//!
//! Ops are lazy: they check their arguments at once, and run when a result is read. Reading is
//! async because a browser cannot block; the `coracle-native` crate adds blocking calls, files and
//! model downloads.
//!
//! | Cargo feature | Adds |
//! |---|---|
//! | `gpu`, `autotune`, `arrays` (the defaults) | GPUs through wgpu; tuning of their kernels; IDX and NumPy files |
//! | `compile`, `geometric` (defaults too) | [`compile`], [`cond`], [`for_loop`] and [`vmap`]; graphs and point clouds |
//! | `f64`, `complex`, `anomaly`, `optimizers` (defaults too) | computing in those types; finding the op that made a NaN; RMSprop, Adagrad, Muon and L-BFGS |
//! | `linalg`, `fft` | linear algebra; Fourier transforms |
//! | `models`, `quantised` | language models, BERT, ResNet and tokenizers; GGUF's block formats |
//! | `schema` | replies that are held to a JSON schema |
//! | `onnx` | ONNX models |
//! | `check`, `ndarray` | the self-test of a device; conversions |
//!
//! The library never prints. It logs through `tracing`: each op and its device under the target
//! `coracle::placement`, each new program under `coracle::program`, what a paged one moves under
//! `coracle::paging`, and the WGSL of each new pipeline under `coracle::shader`.

// One browser thread owns everything there, but the types are the same as on native targets.
#![cfg_attr(target_arch = "wasm32", allow(clippy::arc_with_non_send_sync))]
// Shared types have parts that only the GPU executor reads.
#![cfg_attr(not(feature = "gpu"), allow(dead_code))]

#[cfg(target_endian = "big")]
compile_error!("coracle needs a little-endian target");

// The derive macro names this crate as its users do.
extern crate self as coracle;

// The layers. Each imports only from those before it, which `cargo xtask lint` checks.
mod base;

mod storage;

mod ir;

mod compiler;

mod executor;

mod device;

mod tensor;

// Libraries on tensors.
#[cfg(feature = "compile")]
mod compile;
pub mod data;
#[cfg(feature = "fft")]
pub mod fft;
pub mod formats;
#[cfg(feature = "geometric")]
pub mod geometric;
#[cfg(feature = "linalg")]
pub mod linalg;
pub mod nn;
pub mod optim;

// These build on the libraries.
#[cfg(feature = "check")]
pub mod check;
#[cfg(feature = "models")]
pub mod models;
#[cfg(feature = "onnx")]
pub mod onnx;

pub use base::{
    BlockFormat, BoxFuture, ByteSize, DType, Element, Error, ErrorKind, MatmulPrecision, Result,
    RngState, Scalar, Shareable,
};
pub use device::{Device, log_placement};
pub use executor::{
    AllocatorPeaks, DeviceChoice, DeviceInfo, DeviceKind, DeviceOptions, KernelCache, KernelStyle,
    Stats,
};
#[cfg(feature = "faults")]
pub use executor::{
    Fault, Transfers,
    gpu::{Chip, ShaderListing},
};
pub use formats::Checkpoint;
pub use half::{bf16, f16};
pub use ir::graph::CustomItem;
pub use num_complex::Complex32;
pub use storage::{ByteSource, Spill, TierStats, reserved};
pub use tensor::{
    AttentionOptions, BagMode, BagOptions, ClassOptions, ConvOptions, CtcOptions, CustomGradient,
    CustomOp, Index, Indexing, Indices, Int, Interpolation, Ints, NewAxis, Operand, PadMode,
    PoolOptions, QuantileMethod, Reading, Reduction, Resize, Rest, RunningStats, SampleMode,
    SampleOptions, SamplePadding, ScatterReduce, Tensor, Unique, autocast, autograd, eval, step,
};
#[cfg(feature = "compile")]
pub use {
    compile::{Compiled, compile},
    tensor::{cond, for_loop, vmap},
};
#[cfg(feature = "gpu")]
pub use {tensor::TensorBuffer, wgpu};
