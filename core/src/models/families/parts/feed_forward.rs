//! The two kinds of feed-forward step.

use super::{Config, Step, step};
use crate::{
    Result,
    models::{ExpertSizes, Weights},
    nn::{Gated, Gating, Layer, Routing},
};

/// That of Llama.
pub fn gated(config: &Config, weights: &Weights<'_>, inner: usize, has_bias: bool) -> Result<Step> {
    let layer = Gated {
        gate: weights.at("gate_proj").linear(config.width, inner, has_bias)?,
        up: Some(weights.at("up_proj").linear(config.width, inner, has_bias)?),
        down: weights.at("down_proj").linear(inner, config.width, has_bias)?,
        activation: config.activation,
    };
    Ok(step(move |x, _| layer.forward(x)))
}

/// A router scores the experts, and each token takes the best. Their weights add up to 1 if it `is_normalised`. Otherwise
/// they are their shares among all experts.
pub fn mixture(
    config: &Config,
    [weights, router]: [&Weights<'_>; 2],
    inner: usize,
    gating: Gating,
    is_normalised: bool,
) -> Result<Step> {
    let (count, chosen) = (config.size("num_local_experts")?, config.size("num_experts_per_tok")?);
    let router = router.router(config.width, count, gating == Gating::Clamped)?;
    let experts =
        weights.experts(ExpertSizes { count, chosen, width: config.width, inner }, gating)?;
    Ok(step(move |x, pass| {
        let scores = router.forward(x)?;
        let routing = match is_normalised {
            true => Routing::softmax_of_top(&scores, chosen)?,
            false => Routing::top(&scores.softmax(-1)?, chosen)?,
        };
        pass.mix(&experts, x, &routing)
    }))
}
