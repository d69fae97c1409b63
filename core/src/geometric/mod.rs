//! Graphs and point clouds, with the semantics of torch_cluster and PyTorch Geometric.
//!
//! ```
//! use coracle::{Device, Tensor, geometric::{Aggregation, SearchOptions, knn_graph}};
//!
//! # pollster::block_on(async {
//! let points = Tensor::from_slice(&[0f32, 1., 3., 7.], [4, 1], &Device::cpu())?;
//! let pairs = knn_graph(&points, 1, &SearchOptions::default())?;
//! assert_eq!(pairs.compact().await?.to_vec::<i32>().await?, [1, 0, 1, 2, 0, 1, 2, 3]);
//!
//! let nearest = pairs.edges()?.propagate(&points, None, Aggregation::Sum)?;
//! assert_eq!(nearest.to_vec::<f32>().await?, [1., 0., 1., 3.]);
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```
//!
//! A *batch vector* gives each point's example, and must be sorted. Indices are `i32`, and count
//! through all examples. Bad indices are an error at the call if they came from the host as `i32`, and
//! otherwise from the eval.

mod checks;
mod collate;
mod curve;
mod edges;
mod fps;
mod grid;
mod grouping;
mod layers;
mod search;
mod segments;
mod tree;

pub use collate::{Collater, Fields, Graph, TypedGraph};
pub use edges::Edges;
pub use fps::{FpsOptions, fps};
pub use grid::{GridOptions, grid_cluster};
pub use layers::{GcnConv, PointConv};
pub use search::{Pairs, Picks, SearchOptions, knn, knn_graph, nearest, radius, radius_graph};
pub use segments::{Aggregation, Segments, global_pool};

use crate::{
    DType, Result, Tensor,
    ir::graph::{Geometric, Routine},
};

fn launch(
    op: &'static str,
    kernel: Geometric,
    operands: &[&Tensor],
    shape: &[usize],
    dtype: DType,
) -> Result<Tensor> {
    Tensor::routine(op, Routine::Geometric(kernel), operands, shape, dtype)
}

/// How many rows of so many words a kernel may need at once, within the budget of a tensor's device.
fn rows_that_fit(on: &Tensor, words: usize) -> usize {
    (DType::F32.elements_in(on.device().target().max_whole_bytes) / words).max(1)
}

/// The start and length of each part of `len` elements.
fn parts(len: usize, most: usize) -> impl Iterator<Item = (isize, usize)> {
    (0..len).step_by(most).map(move |start| (start as isize, most.min(len - start)))
}

/// `searchsorted` in a vector that may exceed the budget.
fn rank(values: &Tensor, sorted: &Tensor, right: bool) -> Result<Tensor> {
    let mut parts = parts(sorted.numel(), rows_that_fit(sorted, 1));
    parts.try_fold(values.zeros_like(), |sum, (start, len)| {
        sum.add(sorted.narrow(0, start, len)?.searchsorted(values, right)?)
    })
}

/// Where the run of each value starts and ends in a sorted vector.
fn runs_of(values: &Tensor, sorted: &Tensor) -> Result<[Tensor; 2]> {
    Ok([rank(values, sorted, false)?, rank(values, sorted, true)?])
}
