//! Optimizers, learning-rate schedules and gradient clipping.
//!
//! ```
//! use coracle::{Device, Reduction, Tensor, nn::{Layer, Linear, Module}, optim::{AdamW, Optimizer}};
//!
//! # pollster::block_on(async {
//! let device = Device::cpu();
//! let (model, x) = (Linear::new(4, 1, &device)?, Tensor::randn([32, 4], &device)?);
//! let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-2))?;
//! for _ in 0..10 {
//!     optimizer.zero_grad();
//!     model.forward(&x)?.mse_loss(&x.sum(1, true)?, Reduction::Mean)?.backward()?;
//!     optimizer.step().await?;
//! }
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```

#[cfg(feature = "optimizers")]
mod adaptive;
mod clip;
#[cfg(feature = "optimizers")]
mod lbfgs;
#[cfg(feature = "optimizers")]
mod line_search;
#[cfg(feature = "optimizers")]
mod muon;
mod optimizer;
mod rules;
mod scaler;
mod schedule;
mod step;

pub use clip::{clip_grad_norm, clip_grad_value};
pub use optimizer::{Optimizer, OptimizerState, ParameterState};
use rules::Factors;
pub(crate) use rules::Terms;
pub use rules::{Adam, AdamW, Rule, Sgd};
pub use scaler::GradScaler;
pub use schedule::Schedule;
#[cfg(feature = "optimizers")]
pub use {
    adaptive::{Adagrad, RmsProp},
    lbfgs::{Lbfgs, LbfgsOptions},
    muon::Muon,
};
