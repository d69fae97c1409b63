//! Losses. They are computed in f32 or f64, and their results have the input's dtype.

use super::{Tensor, promote::Yields};
use crate::{
    Result,
    base::{IS_NATIVE, Site, require},
};

/// What becomes of the elements' losses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// They stay.
    None,
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Their sum over the size of the first dimension.
    BatchMean,
}

impl Reduction {
    pub(super) fn apply(self, losses: Tensor) -> Result<Tensor> {
        match self {
            Self::None => Ok(losses),
            Self::Mean => losses.mean((), false),
            Self::Sum => losses.sum((), false),
            Self::BatchMean => {
                losses.sum((), false)?.div(losses.shape().first().map_or(1.0, |&it| it as f64))
            }
        }
    }
}

/// The settings of [`Tensor::cross_entropy_with`] and [`Tensor::nll_loss`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClassOptions {
    weight: Option<Tensor>,
    ignore_index: i32,
    label_smoothing: f64,
    reduction: Reduction,
}

impl Default for ClassOptions {
    fn default() -> Self {
        Self { weight: None, ignore_index: -100, label_smoothing: 0.0, reduction: Reduction::Mean }
    }
}

impl ClassOptions {
    /// A weight for each class. The mean is then weighted too.
    pub fn weight(self, weight: &Tensor) -> Self {
        Self { weight: Some(weight.clone()), ..self }
    }

    /// The target that counts for nothing, in place of -100.
    pub fn ignore_index(self, ignore_index: i32) -> Self {
        Self { ignore_index, ..self }
    }

    /// The share of each target that is spread evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { label_smoothing, ..self }
    }

    /// In place of the mean.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }
}

#[coracle_derive::ops]
impl Tensor {
    fn pairwise_loss(
        &self,
        op: &'static str,
        target: &Self,
        reduction: Reduction,
        loss: impl FnOnce(Self, Self) -> Result<Self>,
    ) -> Result<Self> {
        Self::in_common_dtype(
            op,
            Yields::Float,
            [self.as_wide_operand()?.into(), target.into()],
            |[input, target]| {
                let losses = loss(input, target)?;
                require!(!losses.dtype().is_complex(), op, "it does not take c64");
                reduction.apply(losses)
            },
        )
    }

    /// The squared error.
    pub fn mse_loss(&self, target: &Self, reduction: Reduction) -> Result<Self> {
        self.pairwise_loss("mse_loss", target, reduction, |input, target| {
            input.sub(target)?.square()
        })
    }

    /// The absolute error.
    pub fn l1_loss(&self, target: &Self, reduction: Reduction) -> Result<Self> {
        self.pairwise_loss("l1_loss", target, reduction, |input, target| input.sub(target)?.abs())
    }

    /// The absolute error less `beta / 2`, rounded off to a parabola within `beta` of zero.
    pub fn smooth_l1_loss(&self, target: &Self, beta: f64, reduction: Reduction) -> Result<Self> {
        require!(beta >= 0.0, "smooth_l1_loss", "beta is {beta}, and must be at least 0");
        self.pairwise_loss("smooth_l1_loss", target, reduction, |input, target| {
            input.sub(target)?.rounded_abs(beta)
        })
    }

    /// `delta` times [`smooth_l1_loss`](Self::smooth_l1_loss) with `delta` for `beta`.
    pub fn huber_loss(&self, target: &Self, delta: f64, reduction: Reduction) -> Result<Self> {
        require!(delta > 0.0, "huber_loss", "delta is {delta}, and must be positive");
        self.pairwise_loss("huber_loss", target, reduction, |input, target| {
            input.sub(target)?.rounded_abs(delta)?.mul(delta)
        })
    }

    fn rounded_abs(&self, width: f64) -> Result<Self> {
        let curvature = if width > 0.0 { 0.5 / width } else { 0.0 };
        self.abs()?
            .lt(width)?
            .where_cond(self.square()?.mul(curvature)?, self.abs()?.sub(width / 2.0)?)
    }

    /// The cross-entropy of these probabilities with others. As in PyTorch, no logarithm is below -100.
    /// `weight` scales each loss, and broadcasts.
    pub fn binary_cross_entropy(
        &self,
        target: &Self,
        weight: Option<&Self>,
        reduction: Reduction,
    ) -> Result<Self> {
        const OP: &str = "binary_cross_entropy";
        let (shape, given) = (self.shape(), target.shape());
        require!(shape == given, OP, "the target {given:?} must have the input's shape {shape:?}");
        self.pairwise_loss(OP, target, reduction, |input, target| {
            let logs = [input.detach().log()?, input.detach().neg()?.log1p()?]
                .map(|it| it.clamp_min(-100));
            let [log_true, log_false] = logs;
            let (log_true, log_false) = (log_true?, log_false?);
            let losses = target.sub(1)?.mul(log_false)?.sub(target.mul(log_true)?)?;
            // The slope stays finite at 0 and 1 too, and is not cut off with the logarithm.
            let saved = [input.clone(), target.clone()];
            let losses = losses.record(&[&input, &target], move |grad, operand| {
                let [input, target] = &saved;
                match operand {
                    0 => grad
                        .mul(input.sub(target)?)?
                        .div(input.rsub(1)?.mul(input)?.clamp_min(1e-12)?),
                    _ => grad.mul(input.logit(None)?.clamp(-100, 100)?)?.neg(),
                }
            });
            weight.map_or(Ok(losses.clone()), |weight| losses.mul(weight))
        })
    }

    /// The cross-entropy of `sigmoid(self)` with probabilities. `weight` scales each loss, and
    /// `pos_weight` its positive part; both broadcast.
    pub fn binary_cross_entropy_with_logits(
        &self,
        target: &Self,
        weight: Option<&Self>,
        pos_weight: Option<&Self>,
        reduction: Reduction,
    ) -> Result<Self> {
        const OP: &str = "binary_cross_entropy_with_logits";
        let (shape, given) = (self.shape(), target.shape());
        require!(shape == given, OP, "the target {given:?} must have the input's shape {shape:?}");
        self.pairwise_loss(OP, target, reduction, |logits, target| {
            let scaled =
                |loss: Self, by: Option<&Self>| by.map_or(Ok(loss.clone()), |by| loss.mul(by));
            let positive = scaled(logits.logsigmoid()?.mul(&target)?, pos_weight)?;
            scaled(logits.neg()?.logsigmoid()?.mul(target.sub(1)?)?.sub(positive)?, weight)
        })
    }

    /// The Kullback-Leibler divergence of `target` from these log-probabilities. With `log_target`,
    /// that holds logarithms too.
    pub fn kl_div(&self, target: &Self, log_target: bool, reduction: Reduction) -> Result<Self> {
        self.pairwise_loss("kl_div", target, reduction, |input, target| match log_target {
            true => target.sub(input)?.mul(target.exp()?),
            false => target.unless_zero(0.0, |it| it.log()?.mul(it))?.sub(target.mul(input)?),
        })
    }

    /// The mean cross-entropy of logits [N, C, ..] with classes [N, ..], or with probabilities of the
    /// logits' shape. N may be left out if no more dimensions follow.
    #[track_caller]
    pub fn cross_entropy(&self, target: &Self) -> Result<Self> {
        self.cross_entropy_with(target, &ClassOptions::default())
    }

    /// [`cross_entropy`](Self::cross_entropy) with settings.
    #[track_caller]
    pub fn cross_entropy_with(&self, target: &Self, options: &ClassOptions) -> Result<Self> {
        let _site = Site::enter("cross_entropy");
        self.class_loss("cross_entropy", target, options, true)
    }

    /// [`cross_entropy_with`](Self::cross_entropy_with) for log-probabilities in place of logits.
    #[track_caller]
    pub fn nll_loss(&self, target: &Self, options: &ClassOptions) -> Result<Self> {
        let _site = Site::enter("nll_loss");
        self.class_loss("nll_loss", target, options, false)
    }

    fn class_loss(
        &self,
        op: &'static str,
        target: &Self,
        options: &ClassOptions,
        are_logits: bool,
    ) -> Result<Self> {
        let is_soft = target.dtype().is_float();
        let mut wanted = self.shape().to_vec();
        if !is_soft && self.ndim() > 0 {
            wanted.remove(usize::from(self.ndim() > 1));
        }
        require!(
            self.ndim() > 0 && target.shape() == wanted,
            op,
            "an input of shape {:?} needs {} of shape {wanted:?}, not {:?}{}",
            self.shape(),
            if is_soft { "probabilities" } else { "classes" },
            target.shape(),
            if is_soft { "; if these floats are classes, cast them to i32" } else { "" }
        );
        let smoothing = options.label_smoothing;
        require!(
            (0.0..=1.0).contains(&smoothing),
            op,
            "label smoothing is {smoothing}, and must be from 0 to 1"
        );
        if self.ndim() == 1 {
            return self
                .unsqueeze(0)?
                .class_loss(op, &target.unsqueeze(0)?, options, are_logits)?
                .reshaped(&[]);
        }

        self.as_wide_operand()?.in_full_width(op, |input| {
            let (logs, classes) =
                (if are_logits { input.log_softmax(1)? } else { input.clone() }, input.shape()[1]);
            let (weights, even_share) =
                (logs.per_channel(op, options.weight.as_ref(), 1)?, smoothing / classes as f64);
            if is_soft {
                let target = target.cast_like(&logs)?.mul(1.0 - smoothing)?.add(even_share)?;
                return options
                    .reduction
                    .apply(logs.mul(target)?.mul(weights)?.sum(1, false)?.neg()?);
            }
            let class = target
                .valid_indices(op, classes, Some(options.ignore_index.into()))?
                .unsqueeze(1)?;
            let counts = target.as_indices(op)?.ne(options.ignore_index)?;
            let own_weight = match options.weight {
                Some(_) => weights.broadcast(logs.shape()).pick(1, &class)?.squeeze(1)?,
                None => Self::ones((), logs.dtype(), &self.0.device)?,
            };
            let picked = match IS_NATIVE && are_logits && smoothing == 0.0 && self.numel() > 0 {
                true => self.log_softmax_at(&class)?,
                false => logs.pick(1, &class)?,
            };
            let mut gains = picked.squeeze(1)?.mul(&own_weight)?;
            if smoothing > 0.0 {
                gains = gains
                    .mul(1.0 - smoothing)?
                    .add(logs.mul(weights)?.sum(1, false)?.mul(even_share)?)?;
            }
            let losses = counts.where_cond(gains.neg()?, 0)?;
            match options.reduction {
                Reduction::Mean => {
                    losses.sum((), false)?.div(counts.where_cond(own_weight, 0)?.sum((), false)?)
                }
                other => other.apply(losses),
            }
        })
    }
}
