//! What an adapter does to one linear layer or embedding.

use super::{Adapter, name_of};
use crate::{DType, Result, Tensor, models::weights::Adaptable};

// The ends of the names of a layer's tensors.
pub(super) const BIAS: &str = "lora_B.bias";
pub(super) const MAGNITUDE: &str = "lora_magnitude_vector";
pub(super) const ROWS: &str = "trainable_tokens_delta";
pub(super) const SCALES: &str = "ia3_l";
// These two are in no file, and are worked out once.
pub(super) const GAIN: &str = "gain";
pub(super) const TOKENS: &str = "trainable_tokens";

/// The ends of the names of a layer's two matrices.
pub(super) fn factors(layer: &Adaptable) -> [&'static str; 2] {
    match layer.is_embedding {
        true => ["lora_embedding_A", "lora_embedding_B"],
        false => ["lora_A.weight", "lora_B.weight"],
    }
}

pub(in crate::models) enum Change {
    LowRank(LowRank),
    /// IA3's factor for each input.
    ScaledInputs(Tensor),
    /// Its factor for each output.
    ScaledOutputs(Tensor),
    /// New rows of the weight for some tokens.
    Rows {
        tokens: Tensor,
        rows: Tensor,
    },
}

/// The weight becomes `gain * (weight + scale * up * down)`.
pub(in crate::models) struct LowRank {
    down: Tensor,
    up: Tensor,
    up_bias: Option<Tensor>,
    scale: f64,
    /// DoRA's factor for each output.
    gain: Option<Tensor>,
}

impl Adapter {
    pub(super) fn part(&self, layer: &Adaptable, part: &str) -> Option<Tensor> {
        self.tensors.get(&name_of(&layer.name, part)).cloned()
    }

    pub fn change(&self, layer: &Adaptable) -> Result<Option<Change>> {
        let ([outputs, inputs], (rank, scale)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        let needed = |part: &str, shape: &[usize], by: &str| match self.part(layer, part) {
            Some(tensor) if tensor.shape() == shape && tensor.dtype().is_float() => Ok(tensor),
            _ => Err(self.refusal(format!(
                "{} needs a {part} of shape {shape:?}, by the adapter's {by}; check that the \
                 adapter was trained for this model",
                layer.name
            ))),
        };
        if let Some(tokens) = self.part(layer, TOKENS) {
            let shape = [tokens.numel(), if layer.is_embedding { outputs } else { inputs }];
            let rows = needed(ROWS, &shape, "trainable_token_indices")?;
            return Ok(Some(Change::Rows { tokens, rows }));
        }
        if let Some(scales) = self.part(layer, SCALES) {
            let by = "feedforward_modules";
            return Ok(Some(match scales.shape() {
                [1, _] => Change::ScaledInputs(needed(SCALES, &[1, inputs], by)?.select(0, 0)?),
                _ => Change::ScaledOutputs(needed(SCALES, &[outputs, 1], by)?.select(1, 0)?),
            }));
        }
        let [down, up] = factors(layer);
        if self.part(layer, down).or(self.part(layer, up)).is_none() {
            return Ok(None);
        }
        let if_set = |key: &str, part| {
            self.settings.has(key).then(|| needed(part, &[outputs], key)).transpose()
        };
        if_set("use_dora", MAGNITUDE)?;
        Ok(Some(Change::LowRank(LowRank {
            down: needed(down, &[rank, inputs], "r and rank_pattern")?,
            up: needed(up, &[outputs, rank], "r and rank_pattern")?,
            up_bias: if_set("lora_bias", BIAS)?,
            scale,
            gain: self.part(layer, GAIN),
        })))
    }
}

impl LowRank {
    /// The length of each row of the changed weight, which is never made.
    pub(super) fn row_lengths(&self, weight: &Tensor) -> Result<Tensor> {
        let (down, up) = (self.down.to_dtype(DType::F32)?, self.up.to_dtype(DType::F32)?);
        let up = up.mul(self.scale)?;
        let crossed = down.linear(weight, None)?.transpose(0, 1)?.mul(2.0)?;
        let added = crossed.add(up.linear(&down.linear(&down, None)?, None)?)?.mul(&up)?;
        weight.to_dtype(DType::F32)?.square()?.sum(1, false)?.add(added.sum(1, false)?)?.sqrt()
    }

    /// Adds to `y` what comes of the input's few components, and applies the gain.
    fn finish(&self, y: Tensor, components: Tensor) -> Result<Tensor> {
        let mut y = y.add(components.mul(self.scale)?.linear(&self.up, None)?)?;
        if let Some(bias) = &self.up_bias {
            y = y.add(bias.to_dtype(DType::F32)?.mul(self.scale)?)?;
        }
        self.gain.iter().try_fold(y, |y, gain| y.mul(gain))
    }
}

impl Change {
    pub fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        match self {
            Self::LowRank(change) => {
                // The gain is not for the bias.
                let (before, after) =
                    if change.gain.is_some() { (None, bias) } else { (bias, None) };
                let y = change.finish(x.linear(weight, before)?, x.linear(&change.down, None)?)?;
                after.into_iter().try_fold(y, |y, bias| y.add(bias))
            }
            Self::ScaledInputs(scales) => x.mul(scales)?.linear(weight, bias),
            Self::ScaledOutputs(scales) => x.linear(weight, bias)?.mul(scales),
            Self::Rows { tokens, rows } => {
                let (y, new) = (x.linear(weight, bias)?, x.linear(rows, None)?);
                y.scatter(-1, &tokens.expand(new.shape())?, &new)
            }
        }
    }

    /// `usual` is what the model's own embedding makes of `ids`.
    pub fn embedding(&self, ids: &Tensor, usual: Tensor) -> Result<Tensor> {
        match self {
            Self::LowRank(change) => {
                let components = ids.embedding(&change.down.transpose(0, 1)?)?;
                change.finish(usual, components.to_dtype(DType::F32)?)
            }
            Self::ScaledInputs(scales) => usual.mul(ids.embedding(&scales.unsqueeze(1)?)?),
            Self::ScaledOutputs(scales) => usual.mul(scales),
            Self::Rows { tokens, rows } => {
                let is_it = ids.unsqueeze(-1)?.eq(tokens)?;
                let new = is_it.argmax(-1, false)?.embedding(rows)?.to_dtype(DType::F32)?;
                is_it.any(-1, true)?.where_cond(new, usual)
            }
        }
    }
}
