//! Qwen3.5's linear attention: a short convolution, the gated delta rule, and a gated norm.

use crate::{
    DType, Result, Tensor,
    models::{
        Remembered, Weights,
        families::parts::{Config, Mixer, step},
    },
    nn::{GatedDelta, Layer, ShortConv},
    require,
};

/// The heads of values come in groups, and each group has one head of queries and keys.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub groups: usize,
    pub heads: usize,
    pub key: usize,
    pub value: usize,
}

impl Sizes {
    /// The channels of the queries, the keys and the values.
    pub fn channels(self) -> [usize; 3] {
        [self.groups * self.key, self.groups * self.key, self.heads * self.value]
    }

    /// From [batch, tokens, channels] to [batch, heads, tokens, size], with each row of length 1.
    fn unit_heads(self, all: &Tensor) -> Result<Tensor> {
        let grouped = all.unflatten(-1, (self.groups, 1, self.key))?;
        let unit = grouped
            .rms_norm(self.key, None, 1e-6 / self.key as f32)?
            .div((self.key as f64).sqrt())?;
        let each = unit.expand(
            [&all.shape()[..2], &[self.groups, self.heads / self.groups, self.key]].concat(),
        )?;
        each.flatten(2, 3)?.transpose(1, 2)
    }
}

pub fn load(config: &Config, weights: &Weights<'_>) -> Result<Mixer> {
    let sizes = Sizes {
        groups: config.size("linear_num_key_heads")?,
        heads: config.size("linear_num_value_heads")?,
        key: config.size("linear_key_head_dim")?,
        value: config.size("linear_value_head_dim")?,
    };
    let (Sizes { groups, heads, .. }, parts) = (sizes, sizes.channels());
    require!(
        heads.is_multiple_of(groups),
        "config.json",
        "linear_num_key_heads must divide linear_num_value_heads"
    );
    let (channels, taps, activation) =
        (parts.iter().sum(), config.size("linear_conv_kernel_dim")?, config.activation);
    let linear = |name: &str, outputs| weights.at(name).linear(config.width, outputs, false);
    let (joined, gate) = (linear("in_proj_qkv", channels)?, linear("in_proj_z", parts[2])?);
    let (rate, interval) = (linear("in_proj_b", heads)?, linear("in_proj_a", heads)?);
    let conv =
        ShortConv { weight: weights.parameter("conv1d.weight", &[channels, 1, taps])?, bias: None };
    let (log_speed, interval_bias) =
        (weights.parameter("A_log", &[heads])?, weights.parameter("dt_bias", &[heads])?);
    let (norm, output) =
        (weights.at("norm").rms_norm(sizes.value, config.eps)?, weights.at("out_proj"));
    let output = match output.has("weight_by_members") {
        true => output.linear_by_members([groups, heads / groups, sizes.value], config.width)?,
        false => output.linear(parts[2], config.width, false)?,
    };

    let forward = step(move |x, pass| {
        let speed = log_speed.tensor().to_dtype(DType::F32)?.exp()?;
        let log_decay = interval
            .forward(x)?
            .add(interval_bias.tensor())?
            .softplus(1.0, 20.0)?
            .mul(speed)?
            .neg()?;
        let inputs = [joined.forward(x)?, log_decay, rate.forward(x)?.sigmoid()?];
        let mixed = pass.recur(&inputs, |inputs, states| {
            let [convolved, past] = conv.forward(&inputs[0], &states[0])?;
            let all = activation.forward(&convolved)?.split_with_sizes(&parts, -1)?;
            let rule = GatedDelta {
                query: sizes.unit_heads(&all[0])?.div((sizes.key as f64).sqrt())?,
                key: sizes.unit_heads(&all[1])?,
                value: all[2].unflatten(-1, (heads, -1))?.transpose(1, 2)?,
                log_decay: inputs[1].transpose(1, 2)?,
                rate: inputs[2].transpose(1, 2)?,
            };
            let [result, state] = rule.forward(&states[1])?;
            Ok((result.transpose(1, 2)?, vec![past, state]))
        })?;
        output.forward(&norm.forward(&mixed)?.flatten(-2, -1)?.mul(gate.forward(x)?.silu()?)?)
    });
    let remembers =
        Remembered::State(vec![vec![taps - 1, channels], vec![heads, sizes.key, sizes.value]]);
    Ok(Mixer { forward, remembers, rope: None })
}
