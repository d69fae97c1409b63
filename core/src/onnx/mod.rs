//! Runs and trains ONNX models, through the tensor ops.
//!
//! ```
//! use coracle::{Device, Result, Tensor, formats::Files, onnx::Model};
//!
//! async fn classify(files: &dyn Files, pixels: &Tensor, device: &Device) -> Result<i32> {
//!     let model = Model::load(files, "model.onnx", device).await?;
//!     let outputs = model.run(&[("pixels", pixels)]).await?;
//!     outputs[0].argmax(-1, false)?.item().await
//! }
//! ```

/// An error about a model.
macro_rules! refusal {
    ($($message:tt)+) => { $crate::onnx::model_error(format_args!($($message)+)) };
}

macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(refusal!($($message)+));
        }
    }};
}

mod constants;
mod control;
mod element;
mod functions;
mod graph;
mod import;
mod known;
mod masks;
mod model;
mod ops;
mod patterns;
mod port;
mod run;
mod value;
mod wire;

pub use element::ElementType;
pub use model::Model;
pub use port::{Port, Size};

#[cold]
#[inline(never)]
fn model_error(message: std::fmt::Arguments<'_>) -> crate::Error {
    crate::ErrorKind::Model(std::fmt::format(message)).into()
}
