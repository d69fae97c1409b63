//! Grouped-query attention.

use super::{Config, Mixer, step};
use crate::{
    DType, Result, Shareable, Tensor,
    models::{Adapted, Pass, Remembered, Rope, Weights},
    nn::{Layer, Linear, Parameter, RmsNorm},
};

/// What a layer's attention does between its projections.
pub struct Heads {
    pub count: usize,
    pub key_count: usize,
    pub size: usize,
    /// For the queries and the keys, before they are rotated.
    pub norms: Option<[RmsNorm; 2]>,
    pub rope: Option<Rope>,
    /// Queries are multiplied by `1 + rate * ln(1 + position / step)`, with the quotient rounded down.
    pub growth: Option<(f64, usize)>,
    pub scale: Option<f32>,
    pub window: Option<usize>,
    pub sinks: Option<Parameter>,
}

impl Heads {
    /// Llama's, with this rope.
    pub fn new(config: &Config, rope: Option<Rope>) -> Self {
        let (norms, growth, scale, window, sinks) = Default::default();
        let (count, key_count, size) = (config.heads, config.key_heads, config.head_size);
        Self { count, key_count, size, norms, rope, growth, scale, window, sinks }
    }

    /// From [batch, tokens, heads * size] to [batch, tokens, heads, size].
    pub fn apart(&self, all: &Tensor) -> Result<Tensor> {
        all.unflatten(-1, (-1, self.size))
    }

    /// From the heads [apart](Self::apart) to their results side by side.
    pub fn attend(
        &self,
        [mut query, mut key, value]: [Tensor; 3],
        pass: &mut Pass<'_>,
    ) -> Result<Tensor> {
        if let Some([query_norm, key_norm]) = &self.norms {
            (query, key) = (query_norm.forward(&query)?, key_norm.forward(&key)?);
        }
        if let Some(rope) = &self.rope {
            (query, key) = (pass.rotate(rope, &query)?, pass.rotate(rope, &key)?);
        }
        if let Some((rate, step)) = self.growth {
            let steps = pass.positions()?.floor_divide(step.min(i32::MAX as usize) as i32)?;
            let factors = steps.to_dtype(DType::F32)?.add(1)?.log()?.mul(rate)?.add(1)?;
            query = query.mul(factors.reshape((-1, 1, 1))?)?;
        }
        pass.attend([&query, &key, &value], |options| {
            let options = self.scale.into_iter().fold(options, |it, scale| it.scale(scale));
            self.sinks.iter().fold(options, |it, sinks| it.sinks(&sinks.tensor()))
        })
    }

    /// The whole layer, of which `forward` calls [`attend`](Self::attend).
    pub fn mixer(
        self,
        forward: impl Fn(&Self, &Tensor, &mut Pass<'_>) -> Result<Tensor> + Shareable + 'static,
    ) -> Mixer {
        let remembers =
            Remembered::Keys { heads: self.key_count, size: self.size, window: self.window };
        Mixer {
            remembers,
            rope: self.rope.clone(),
            forward: step(move |x, pass| forward(&self, x, pass)),
        }
    }

    /// `q_proj`, `k_proj` and `v_proj`.
    pub fn inputs(
        &self,
        config: &Config,
        weights: &Weights<'_>,
        has_bias: bool,
    ) -> Result<[Adapted<Linear>; 3]> {
        let linear = |name: &str, heads: usize| {
            weights.at(name).linear(config.width, heads * self.size, has_bias)
        };
        Ok([
            linear("q_proj", self.count)?,
            linear("k_proj", self.key_count)?,
            linear("v_proj", self.key_count)?,
        ])
    }

    pub fn output(
        &self,
        config: &Config,
        weights: &Weights<'_>,
        has_bias: bool,
    ) -> Result<Adapted<Linear>> {
        weights.linear(self.count * self.size, config.width, has_bias)
    }

    /// The layer with these projections.
    pub fn between(
        self,
        [query, key, value]: [Adapted<Linear>; 3],
        output: Adapted<Linear>,
    ) -> Mixer {
        self.mixer(move |heads, x, pass| {
            let project = |it: &Adapted<Linear>| heads.apart(&it.forward(x)?);
            output
                .forward(&heads.attend([project(&query)?, project(&key)?, project(&value)?], pass)?)
        })
    }

    /// The layer with the projections that Llama has under a block's `self_attn`.
    pub fn projected(self, config: &Config, block: &Weights<'_>, has_bias: bool) -> Result<Mixer> {
        let weights = block.at("self_attn");
        let inputs = self.inputs(config, &weights, has_bias)?;
        let output = self.output(config, &weights.at("o_proj"), has_bias)?;
        Ok(self.between(inputs, output))
    }
}
