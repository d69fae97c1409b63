//! Normalisation of each channel over a batch.

use super::{Tensor, tape::is_recording};
use crate::{Result, base::require};

const OP: &str = "batch_norm";

/// The mean and variance of each channel.
#[derive(Clone, Debug)]
pub struct RunningStats {
    /// Of shape \[C\].
    pub mean: Tensor,
    /// Of shape \[C\].
    pub var: Tensor,
}

fn channel_sum(x: &Tensor) -> Result<Tensor> {
    x.sum(all_but_channels(x), true)
}

fn all_but_channels(x: &Tensor) -> Vec<usize> {
    (0..x.ndim()).filter(|&axis| axis != 1).collect()
}

/// The mean and the biased variance.
fn moments(x: &Tensor, count: f64) -> Result<[Tensor; 2]> {
    let (mean, deviations) = x.widened()?.centred(&all_but_channels(x))?;
    Ok([mean, channel_sum(&deviations.square()?)?.div(count)?])
}

fn normalized(
    [x, weight, bias]: [&Tensor; 3],
    [mean, var]: &[Tensor; 2],
    eps: f32,
) -> Result<Tensor> {
    x.sub(mean)?.mul(var.add(var.setting(eps))?.rsqrt()?.mul(weight)?)?.add(bias)
}

#[coracle_derive::ops]
impl Tensor {
    /// Normalises each channel of [N, C, ..] by given statistics, as in evaluation.
    pub fn batch_norm(
        &self,
        stats: &RunningStats,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Result<Self> {
        if self.numel() == 0 {
            return Ok(self.ignoring(&weight.into_iter().chain(bias).collect::<Vec<_>>()));
        }
        require!(self.ndim() >= 2, OP, "shape {:?} must be [N, C, ..]", self.shape());
        self.in_full_width(OP, |x| {
            let moments =
                [x.per_channel(OP, Some(&stats.mean), 0)?, x.per_channel(OP, Some(&stats.var), 1)?];
            normalized(
                [&x, &x.per_channel(OP, weight, 1)?, &x.per_channel(OP, bias, 0)?],
                &moments,
                eps,
            )
        })
    }

    /// Normalises each channel of [N, C, ..] by its own statistics, as in training. It returns them
    /// too, detached and with the unbiased variance, for a running average.
    pub fn batch_norm_train(
        &self,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f32,
    ) -> Result<(Self, RunningStats)> {
        self.require_float(OP)?;
        if self.numel() == 0 {
            let zeros = Self::zeros(
                self.shape().get(1).copied().unwrap_or(0),
                self.dtype(),
                &self.0.device,
            )?;
            let stats = RunningStats { mean: zeros.clone(), var: zeros };
            return Ok((self.batch_norm(&stats, weight, bias, eps)?, stats));
        }
        require!(self.ndim() >= 2, OP, "shape {:?} must be [N, C, ..]", self.shape());
        let count = (self.shape()[0] * self.shape()[2..].iter().product::<usize>()) as f64;
        require!(
            count != 1.0,
            OP,
            "training needs more than one value for each channel, and the shape is {:?}",
            self.shape()
        );
        let operands =
            [self.clone(), self.per_channel(OP, weight, 1)?, self.per_channel(OP, bias, 0)?];
        let saved = moments(&operands[0].detach(), count)?;
        let stats = RunningStats {
            mean: saved[0].flatten(0, -1)?,
            var: saved[1].mul(count / (count - 1.0))?.flatten(0, -1)?,
        };
        let inputs = operands.clone();
        let result = normalized(operands.each_ref(), &saved, eps)?.record_jointly(
            &operands.each_ref(),
            move |pull| {
                if is_recording() {
                    return pull.through(&inputs, |it| {
                        normalized([&it[0], &it[1], &it[2]], &moments(&it[0], count)?, eps)
                    });
                }
                // Each use of the deviations computes them afresh, so that only the input is stored, in its own dtype.
                let ([x, weight, _], [mean, var], grad) = (&inputs, &saved, pull.grad);
                let scale = var.add(var.setting(eps))?.rsqrt()?;
                let of_bias = channel_sum(grad)?;
                let of_weight = channel_sum(&x.sub(mean)?.mul(grad)?)?.mul(&scale)?;
                pull.each(|operand| match operand {
                    0 => {
                        let trend = x.sub(mean)?.mul(of_weight.mul(&scale)?.div(count)?)?;
                        grad.sub(of_bias.div(count)?)?.sub(trend)?.mul(scale.mul(weight)?)
                    }
                    1 => Ok(of_weight.clone()),
                    _ => Ok(of_bias.clone()),
                })
            },
        );
        Ok((result.cast_like(self)?, stats))
    }
}
