//! What an adapter does to one linear layer or embedding.

use super::{
    Adapter,
    kind::{BIAS, FACTORS, GAIN, Kind, LOHA, LOKR, MAGNITUDE, ROTATIONS, ROWS, SCALES, TOKENS},
    name_of,
};
use crate::{DType, Result, Tensor, models::weights::Adaptable};

pub(in crate::models) enum Change {
    LowRank(LowRank),
    /// LoHa adds the product, element by element, of two changes of low rank.
    Hadamard {
        pairs: [[Tensor; 2]; 2],
        scale: f64,
    },
    /// LoKr adds the Kronecker product of two matrices. Each is given as the factors that an input
    /// passes in turn.
    Kronecker {
        sides: [Vec<Tensor>; 2],
        scale: f64,
    },
    /// OFT's matrix for each block of the inputs.
    RotatedInputs(Tensor),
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

    /// A part that must be there, with the shape that the settings in `by` give it.
    pub(super) fn needed(
        &self,
        layer: &Adaptable,
        part: &str,
        shape: &[usize],
        by: &str,
    ) -> Result<Tensor> {
        match self.part(layer, part) {
            Some(tensor) if tensor.shape() == shape && tensor.dtype().is_float() => Ok(tensor),
            _ => Err(self.refusal(format!(
                "{} needs a {part} of shape {shape:?}, by the adapter's {by}; check that the \
                 adapter was trained for this model",
                layer.name
            ))),
        }
    }

    /// Whether it has any of the tensors that its kind gives a layer.
    pub(super) fn changes(&self, layer: &Adaptable) -> bool {
        self.settings.parts(layer).iter().any(|it| self.part(layer, it).is_some())
    }

    pub fn change(&self, layer: &Adaptable) -> Result<Option<Change>> {
        let ([outputs, inputs], (rank, scale)) =
            (layer.shape(), self.settings.rank_and_scale(&layer.name));
        let needed = |part: &str, shape: &[usize], by: &str| self.needed(layer, part, shape, by);
        if let Some(tokens) = self.part(layer, TOKENS) {
            let shape = [tokens.numel(), if layer.is_embedding { outputs } else { inputs }];
            let rows = needed(ROWS, &shape, "trainable_token_indices")?;
            return Ok(Some(Change::Rows { tokens, rows }));
        }
        if !self.changes(layer) {
            return Ok(None);
        }
        Ok(Some(match self.settings.kind {
            Kind::Ia3 => {
                let by = "feedforward_modules";
                match self.part(layer, SCALES).as_ref().map(Tensor::shape) {
                    Some([1, _]) => {
                        Change::ScaledInputs(needed(SCALES, &[1, inputs], by)?.select(0, 0)?)
                    }
                    _ => Change::ScaledOutputs(needed(SCALES, &[outputs, 1], by)?.select(1, 0)?),
                }
            }
            Kind::LoHa => {
                let [first, second] = LOHA.map(|it| self.pair(layer, it, rank, layer.shape()));
                Change::Hadamard { pairs: [first?, second?], scale }
            }
            Kind::LoKr => Change::Kronecker { sides: self.kronecker_sides(layer, rank)?, scale },
            Kind::Oft => return Ok(self.part(layer, ROTATIONS).map(Change::RotatedInputs)),
            _ => {
                let if_set = |key: &str, part| {
                    self.settings.has(key).then(|| needed(part, &[outputs], key)).transpose()
                };
                if_set("use_dora", MAGNITUDE)?;
                let [down, up] = match FACTORS.map(|it| self.part(layer, it)) {
                    // AdaLoRA may have pruned them all.
                    [Some(down), _] if down.numel() == 0 => return Ok(None),
                    [Some(down), Some(up)] => [down, up],
                    _ => self.plain_factors(layer)?,
                };
                let (up_bias, gain) = (if_set("lora_bias", BIAS)?, self.part(layer, GAIN));
                Change::LowRank(LowRank { down, up, up_bias, scale, gain })
            }
        }))
    }

    fn kronecker_sides(&self, layer: &Adaptable, rank: usize) -> Result<[Vec<Tensor>; 2]> {
        let side = |[whole, down, up]: [&str; 3], shape: [usize; 2]| match self.part(layer, whole) {
            Some(_) => Ok(vec![self.needed(layer, whole, &shape, "decompose_factor")?]),
            None => self.pair(layer, [down, up], rank, shape).map(Vec::from),
        };
        // The first side's tensors say how the outputs and the inputs were divided.
        let ([whole, down, up], [outputs, inputs]) = (LOKR[0], layer.shape());
        let divisor = |part: &str, dim: usize, of: usize| {
            let tensor = self.part(layer, whole).or(self.part(layer, part));
            let size = tensor.and_then(|it| it.shape().get(dim).copied());
            size.filter(|&it| of.is_multiple_of(it)).unwrap_or(1)
        };
        let [rows, columns] = [divisor(up, 0, outputs), divisor(down, 1, inputs)];
        Ok([side(LOKR[0], [rows, columns])?, side(LOKR[1], [outputs / rows, inputs / columns])?])
    }
}

fn through(x: Tensor, factors: &[Tensor]) -> Result<Tensor> {
    factors.iter().try_fold(x, |x, factor| x.linear(factor, None))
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

    /// The changed weight, from one in f32.
    pub(super) fn added_to(&self, weight: &Tensor) -> Result<Tensor> {
        let change = self
            .up
            .to_dtype(DType::F32)?
            .mul(self.scale)?
            .matmul(&self.down.to_dtype(DType::F32)?)?;
        self.gain.iter().try_fold(weight.add(change)?, |it, gain| it.mul(gain.unsqueeze(1)?))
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
    pub(super) fn adds_bias(&self) -> bool {
        matches!(self, Self::LowRank(LowRank { up_bias: Some(_), .. }))
    }

    pub fn linear(&self, x: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
        match self {
            Self::LowRank(change) => {
                // The gain is not for the bias.
                let (before, after) =
                    if change.gain.is_some() { (None, bias) } else { (bias, None) };
                let y = change.finish(x.linear(weight, before)?, x.linear(&change.down, None)?)?;
                after.into_iter().try_fold(y, |y, bias| y.add(bias))
            }
            // For many tokens, the change of the weight is smaller than the tokens times the rank.
            Self::Hadamard { pairs, scale }
                if x.numel() * pairs[0][0].size(0)? > weight.numel() =>
            {
                let [first, second] =
                    pairs.each_ref().map(|[down, up]| up.to_dtype(DType::F32)?.matmul(down));
                x.linear(weight, bias)?.add(x.linear(&first?.mul(second?)?.mul(*scale)?, None)?)
            }
            Self::Hadamard { pairs: [[down, up], second], scale } => {
                // Each component of the first scales the inputs and the outputs of the second.
                let each = through(x.mul(*scale)?.unsqueeze(-2)?.mul(down)?, second)?;
                x.linear(weight, bias)?.add(each.mul(up.transpose(0, 1)?)?.sum(-2, false)?)
            }
            Self::Kronecker { sides: [outer, inner], scale } => {
                let table = x.mul(*scale)?.unflatten(-1, [outer[0].size(1)?, inner[0].size(1)?])?;
                let table = through(through(table, inner)?.transpose(-2, -1)?, outer)?;
                x.linear(weight, bias)?.add(table.transpose(-2, -1)?.flatten(-2, -1)?)
            }
            Self::RotatedInputs(rotations) => {
                let (inputs, size) = (x.size(-1)?, rotations.size(1)?);
                let blocks = x.reshape([x.numel() / inputs, inputs / size, size])?;
                let turned = blocks.transpose(0, 1)?.matmul(rotations)?.transpose(0, 1)?;
                turned.reshape(x.shape())?.linear(weight, bias)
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
            Self::Hadamard { .. } | Self::Kronecker { .. } | Self::RotatedInputs(_) => {
                unreachable!("these kinds have no parts for an embedding")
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
