//! Which experts each token goes to.

use crate::{Result, Tensor, base::require};

/// For each token a few [`Experts`](super::Experts), and how much each counts.
#[derive(Clone, Debug)]
pub struct Routing {
    /// These two are [.., choices].
    pub(super) experts: Tensor,
    pub(super) weights: Tensor,
    pub(super) count: usize,
}

impl Routing {
    /// The `k` highest of `scores` [.., experts]. Those are their weights.
    pub fn top(scores: &Tensor, k: usize) -> Result<Self> {
        require!(
            scores.ndim() > 0 && k > 0,
            "Routing",
            "it takes scores [.., experts], and at least one expert"
        );
        let (weights, experts) = scores.topk(k, -1, true)?;
        Ok(Self { experts, weights, count: scores.size(-1)? })
    }

    /// The same, with weights that are the softmax of those scores alone.
    pub fn softmax_of_top(scores: &Tensor, k: usize) -> Result<Self> {
        let top = Self::top(scores, k)?;
        Ok(Self { weights: top.weights.softmax(-1)?, ..top })
    }

    /// With each weight multiplied by its expert's element of `factors`.
    pub fn scaled(self, factors: &Tensor) -> Result<Self> {
        require!(
            factors.shape() == [self.count],
            "Routing",
            "{factors:?} is no factor for each of {} experts",
            self.count
        );
        let own = factors.pick(0, &self.experts.flatten(0, -1)?)?.reshape(self.experts.shape())?;
        Ok(Self { weights: self.weights.mul(own)?, ..self })
    }

    /// The numbers of the experts, as i32 of shape [.., k].
    pub fn experts(&self) -> &Tensor {
        &self.experts
    }

    /// How much each counts.
    pub fn weights(&self) -> &Tensor {
        &self.weights
    }
}
