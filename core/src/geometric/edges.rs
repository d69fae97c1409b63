//! Message passing.

use super::{
    Aggregation, checks,
    grouping::{Grouping, by_rows},
};
use crate::{
    DType, Result, Tensor,
    base::{Site, require},
};

/// The edges of a graph, along which messages go from sources to targets. It sorts them once, so keep
/// it while the graph stays the same.
///
/// An edge with -1 at both ends is padding. It carries no message, and gets no gradient.
#[derive(Clone, Debug)]
pub struct Edges {
    by_source: Grouping,
    by_target: Grouping,
    /// As columns: how many edges lead to each target, and how many of those from itself.
    degrees: Tensor,
    loops: Tensor,
}

impl Edges {
    /// `edge_index` is [2, edges]: the sources, and then the targets.
    #[track_caller]
    pub fn new(edge_index: &Tensor, nodes: usize) -> Result<Self> {
        Self::between(edge_index, nodes, nodes)
    }

    /// From one set of nodes to another.
    #[track_caller]
    pub fn between(edge_index: &Tensor, sources: usize, targets: usize) -> Result<Self> {
        let _site = Site::enter("Edges");
        Self::of_ends(
            checks::edge_index("Edges", edge_index, [sources, targets])?,
            [sources, targets],
        )
    }

    /// They are known to be in range.
    pub(super) fn of_ends(
        [source, target]: [Tensor; 2],
        [sources, targets]: [usize; 2],
    ) -> Result<Self> {
        let by_source = Grouping::new(&source, sources, Some(&target), false)?;
        let by_target = Grouping::new(&target, targets, Some(&source), false)?;
        let loops = by_target.sum(&source.eq(&target)?.to_dtype(DType::F32)?.unsqueeze(1)?)?;
        Ok(Self { degrees: by_target.sizes()?, loops, by_source, by_target })
    }

    fn weights(&self, op: &'static str, given: Option<&Tensor>) -> Result<Option<Tensor>> {
        let edges = self.by_target.index.numel();
        let checked = |it: &Tensor| {
            require!(
                it.shape() == [edges],
                op,
                "the weights are {it:?}, and there are {edges} edges"
            );
            it.as_single("edges")
        };
        given.map(checked).transpose()
    }

    /// For each target, combines the rows of its sources, each times the weight of its edge: from
    /// floats [sources, ..] to [targets, ..].
    ///
    /// A sum or a mean builds no tensor with a row for each edge, and nor do its gradients.
    pub fn propagate(
        &self,
        x: &Tensor,
        weights: Option<&Tensor>,
        how: Aggregation,
    ) -> Result<Tensor> {
        const OP: &str = "propagate";
        let (Self { by_source, by_target, .. }, weights) = (self, self.weights(OP, weights)?);
        by_rows(OP, x, by_source.groups, |x| {
            if how != Aggregation::Max {
                return by_target
                    .averaged(by_target.product(by_source, &x, weights.as_ref())?, how);
            }
            let rows = by_source.spread(&x)?;
            let messages = weights.map_or(Ok(rows.clone()), |it| rows.mul(it.unsqueeze(1)?))?;
            by_target.reduce(OP, &messages, how)
        })
    }

    /// The sum of a GCN: each node gets a loop of weight 1 unless it has one, and each weight is
    /// divided by the roots of the degrees at both of its ends.
    pub fn propagate_normalized(&self, x: &Tensor, weights: Option<&Tensor>) -> Result<Tensor> {
        const OP: &str = "propagate_normalized";
        let (Self { by_source, by_target, .. }, weights) = (self, self.weights(OP, weights)?);
        require!(by_source.groups == by_target.groups, OP, "its sources must be its targets");
        let (degrees, added) = match &weights {
            Some(weights) => (by_target.sum(&weights.unsqueeze(1)?)?, self.loops.eq(0)?),
            // Several loops at one node count as one.
            None => (self.degrees.clone(), self.loops.rsub(1)?),
        };
        let degrees = degrees.add(&added)?;
        let is_zero = degrees.eq(0)?;
        let scales = is_zero.where_cond(0, is_zero.where_cond(1, degrees)?.rsqrt()?)?;
        by_rows(OP, x, by_source.groups, |x| {
            let x = x.mul(&scales)?;
            by_target.product(by_source, &x, weights.as_ref())?.add(x.mul(added)?)?.mul(scales)
        })
    }

    /// For each edge, the row of its source. That of padding is zeros.
    pub fn at_sources(&self, x: &Tensor) -> Result<Tensor> {
        by_rows("at_sources", x, self.by_source.groups, |x| self.by_source.spread(&x))
    }

    /// For each edge, the row of its target. That of padding is zeros.
    pub fn at_targets(&self, x: &Tensor) -> Result<Tensor> {
        by_rows("at_targets", x, self.by_target.groups, |x| self.by_target.spread(&x))
    }

    /// Combines the messages that reach each target: from floats [edges, ..] to [targets, ..].
    pub fn aggregate(&self, messages: &Tensor, how: Aggregation) -> Result<Tensor> {
        self.by_target.reduce("aggregate", messages, how)
    }

    /// The softmax over the edges that reach each target. That of padding is 0.
    pub fn softmax(&self, scores: &Tensor) -> Result<Tensor> {
        self.by_target.softmax("softmax", scores)
    }
}
