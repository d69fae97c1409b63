//! Reductions over the rows that share an index.

use super::{checks, grouping::Grouping};
use crate::{Result, Tensor, base::Site};

/// How rows are combined. Where there are none, each gives 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Aggregation {
    /// Their sum.
    Sum,
    /// Their mean.
    Mean,
    /// The largest. Ties share the gradient.
    Max,
}

/// Says which segment each row of a tensor belongs to. It sorts the index once, so keep it while that
/// stays the same.
#[derive(Clone, Debug)]
pub struct Segments(Grouping);

impl Segments {
    /// `index` is 1-d, in any order, and below `count`.
    #[track_caller]
    pub fn new(index: &Tensor, count: usize) -> Result<Self> {
        let _site = Site::enter("Segments");
        Grouping::new(&checks::segment_index("Segments", index, count)?, count, None, false)
            .map(Self)
    }

    /// The sum, mean or maximum of each segment: from floats [rows, ..] to [count, ..].
    pub fn reduce(&self, x: &Tensor, how: Aggregation) -> Result<Tensor> {
        self.0.reduce("segment reduce", x, how)
    }

    /// The softmax over the rows of each segment.
    pub fn softmax(&self, x: &Tensor) -> Result<Tensor> {
        self.0.softmax("segment softmax", x)
    }
}

/// Combines the nodes of each graph in a batch: from [nodes, ..] to [graphs, ..].
#[track_caller]
pub fn global_pool(x: &Tensor, batch: &Tensor, graphs: usize, how: Aggregation) -> Result<Tensor> {
    let _site = Site::enter("global_pool");
    const OP: &str = "global_pool";
    let batch = checks::batch_vector(OP, batch, x.size(0)?, graphs)?;
    Grouping::new(&batch, graphs, None, true)?.reduce(OP, x, how)
}
