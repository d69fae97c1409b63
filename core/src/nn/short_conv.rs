//! A convolution over the last few tokens, for each channel apart.

use super::{Module, Parameter};
use crate::{Result, Tensor, base::require};

/// A causal, depthwise convolution that can go on where an earlier call ended.
#[derive(Debug, Module)]
pub struct ShortConv {
    /// [channels, 1, taps], as in PyTorch's `Conv1d`.
    pub weight: Parameter,
    /// One for each channel.
    pub bias: Option<Parameter>,
}

impl ShortConv {
    /// `x` is [batch, tokens, channels], and `past` has the `taps - 1` tokens before it, which are zeros at the start of a
    /// sequence. It gives the result, and the past of the next call.
    pub fn forward(&self, x: &Tensor, past: &Tensor) -> Result<[Tensor; 2]> {
        let weight = self.weight.tensor();
        let fits = match (x.shape(), weight.shape()) {
            (&[batch, _, channels], &[same, 1, taps @ (1..)]) => {
                channels == same && past.shape() == [batch, taps - 1, channels]
            }
            _ => false,
        };
        require!(
            fits,
            "ShortConv",
            "input {:?}, past {:?} and weight {:?} must be [B, T, C], [B, K - 1, C] and [C, 1, K]",
            x.shape(),
            past.shape(),
            weight.shape()
        );
        let (all, tokens, before) =
            (Tensor::cat(&[past.clone(), x.clone()], 1)?, x.size(1)?, past.size(1)?);
        let term = |tap: isize| all.narrow(1, tap, tokens)?.mul(weight.squeeze(1)?.select(1, tap)?);
        let sum = (1..=before as isize).try_fold(term(0)?, |sum, tap| sum.add(term(tap)?))?;
        let result = self.bias.as_ref().map_or(Ok(sum.clone()), |it| sum.add(it.tensor()))?;
        Ok([result, all.narrow(1, tokens as isize, before)?.copy()?])
    }
}
