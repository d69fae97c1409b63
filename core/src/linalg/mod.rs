//! Dense linear algebra, as in `torch.linalg`. A matrix is the last two dimensions of a tensor, and any
//! before them are a batch. Everything is lazy, and has gradients.
//!
//! ```
//! use coracle::{Device, Tensor, linalg};
//!
//! # pollster::block_on(async {
//! let device = Device::auto().await?;
//! let a = Tensor::from_slice(&[2f32, 0., 1., 4.], [2, 2], &device)?;
//! let b = Tensor::from_slice(&[2f32, 9.], 2, &device)?;
//! assert_eq!(linalg::solve(&a, &b)?.to_vec::<f32>().await?, [1., 2.]);
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```
//!
//! A matrix that is singular or not positive definite gives an [`ErrorKind::Matrix`](crate::ErrorKind::Matrix)
//! when the result is evaluated.

mod cholesky;
mod kernels;
mod lu;
mod norms;
mod operands;
mod powers;
mod pseudoinverse;
mod qr;
mod solve;
mod spectra;
mod triangular;

pub use cholesky::{cholesky, cholesky_solve};
pub use lu::lu;
pub use norms::{MatrixNorm, matrix_norm};
pub use powers::{matrix_exp, matrix_power};
pub use pseudoinverse::{Cutoff, lstsq, matrix_rank, pinv};
pub use qr::{QrMode, qr};
pub use solve::{det, inv, slogdet, solve};
pub use spectra::{eigh, eigvalsh, svd, svdvals};
pub use triangular::{Triangle, solve_triangular};
