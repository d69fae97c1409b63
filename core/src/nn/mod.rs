//! Layers, and models that are made of them. Initialisers and state-dict names are PyTorch's.
//!
//! ```
//! use coracle::{Device, Result, Tensor, nn::{Layer, Linear, Module}};
//!
//! #[derive(Module)]
//! struct Mlp {
//!     hidden: Linear,
//!     output: Linear,
//! }
//!
//! impl Layer for Mlp {
//!     fn forward(&self, x: &Tensor) -> Result<Tensor> {
//!         self.output.forward(&self.hidden.forward(x)?.relu()?)
//!     }
//! }
//!
//! let device = Device::cpu();
//! let mlp = Mlp { hidden: Linear::new(4, 16, &device)?, output: Linear::new(16, 1, &device)? };
//! assert_eq!(mlp.named_parameters()[1].0, "hidden.bias");
//! # Ok::<(), coracle::Error>(())
//! ```

mod activation;
mod attention;
mod cells;
mod conv;
#[cfg(feature = "models")]
mod delta;
#[cfg(feature = "models")]
mod experts;
mod gated;
pub mod init;
mod linear;
mod module;
mod norm;
mod recurrent;
#[cfg(feature = "models")]
mod routing;
mod sequential;
#[cfg(feature = "models")]
mod short_conv;
#[cfg(feature = "models")]
mod stacked;
mod transformer;

pub use activation::Activation;
pub use attention::MultiheadAttention;
pub use cells::{Gru, Lstm, LstmOptions, LstmState, Rnn};
pub use conv::{Conv, Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d};
pub use coracle_derive::Module;
pub use gated::Gated;
pub use linear::{Embedding, EmbeddingBag, Linear, TransposedLinear};
#[cfg(feature = "compile")]
pub(crate) use module::modes;
pub use module::{Layer, Module, Visitor};
pub use norm::{BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm};
pub use recurrent::RecurrentOptions;
pub use sequential::{Dropout, Sequential};
pub use transformer::{TransformerDecoderLayer, TransformerEncoderLayer, TransformerOptions};
#[cfg(feature = "models")]
pub use {
    delta::GatedDelta,
    experts::{Experts, Gates, Gating, LowRank},
    routing::Routing,
    short_conv::ShortConv,
    stacked::StackedLinear,
};

pub use crate::tensor::cells::{Buffer, Mode, Parameter};
