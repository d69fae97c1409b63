//! Connectionist temporal classification: the loss of a sequence over all its alignments.

use super::{PadMode, Reduction, Tensor};
use crate::{
    Result,
    base::{Site, Violation, require},
};

const OP: &str = "ctc_loss";

/// The log-probability of what cannot happen. It is finite, so that no gradient becomes NaN.
const NEVER: f64 = -1e30;

/// The settings of [`Tensor::ctc_loss`]. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct CtcOptions {
    blank: usize,
    reduction: Reduction,
    zero_infinity: bool,
}

impl CtcOptions {
    /// The class that stands for no label, in place of 0.
    pub fn blank(self, blank: usize) -> Self {
        Self { blank, ..self }
    }

    /// In place of the mean, for which each loss is first divided by its target's length.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// A target that does not fit in its input has a loss of zero, and not an infinite one.
    pub fn zero_infinity(self, zero_infinity: bool) -> Self {
        Self { zero_infinity, ..self }
    }
}

/// As [batch, labels], with blanks after the end of each, and their checked lengths as a column.
fn padded_targets(
    targets: &Tensor,
    lengths: &Tensor,
    steps: usize,
    blank: i64,
) -> Result<(Tensor, Tensor)> {
    let (is_joined, room) = (targets.ndim() == 1, targets.size(-1)?);
    let ends = if is_joined { lengths.running_count()? } else { lengths.clone() };
    let is_bad = lengths.lt(0)?.logical_or(&ends.gt(room as i64)?)?;
    let lengths = lengths.unless(&is_bad, Violation::Lengths)?.unsqueeze(1)?;
    // No alignment reaches more labels than there are steps.
    let places = Tensor::arange(room.min(steps + 1), targets.device())?;
    let labels = match is_joined {
        true if room > 0 => targets.i(&ends
            .unsqueeze(1)?
            .sub(&lengths)?
            .add(&places)?
            .clamp(0, room as i64 - 1)?)?,
        _ => targets.narrow(-1, 0, places.numel())?,
    };
    Ok((places.lt(&lengths)?.where_cond(labels.as_indices(OP)?, blank)?, lengths))
}

/// The forward algorithm over log-probabilities [time, batch, states]. It gives those of the states after the last step.
fn last_states(emitted: &Tensor, may_skip: &Tensor, is_running: &Tensor) -> Result<Tensor> {
    let first = emitted.select(0, 0)?.detach().zeros_like();
    let mut states =
        Tensor::positions(first.shape(), 1, first.device())?.eq(0)?.where_cond(first, NEVER)?;
    for (emitted, is_running) in emitted.unbind(0)?.iter().zip(is_running.unbind(0)?) {
        let behind = |count: i64| states.pad([count, -count], PadMode::Constant(NEVER));
        let reached =
            states.logaddexp(behind(1)?)?.logaddexp(may_skip.where_cond(behind(2)?, NEVER)?)?;
        states = is_running.where_cond(reached.add(emitted)?, &states)?;
    }
    Ok(states)
}

#[coracle_derive::ops]
impl Tensor {
    /// The loss of these log-probabilities [time, batch, classes]. `targets` is [batch, labels], or all of them in one
    /// vector, and the two others give the lengths of each example.
    ///
    /// As in PyTorch, the gradient is that of the logits before a `log_softmax`, and so is right only after one.
    #[track_caller]
    pub fn ctc_loss(
        &self,
        targets: &Self,
        input_lengths: &Self,
        target_lengths: &Self,
        options: CtcOptions,
    ) -> Result<Self> {
        let _site = Site::enter(OP);
        let [steps, batch, classes] = self.shape().try_into().unwrap_or_default();
        require!(
            (steps > 0 && options.blank < classes)
                && (targets.ndim() == 1 || (targets.ndim() == 2 && targets.shape()[0] == batch))
                && [input_lengths, target_lengths].iter().all(|it| it.shape() == [batch])
                && [targets, input_lengths, target_lengths]
                    .iter()
                    .all(|it| it.dtype().is_integer()),
            OP,
            "{self:?} must be [time, batch, classes] with the blank among those, and have integer targets and lengths \
             for each example, not {targets:?}, {input_lengths:?} and {target_lengths:?}"
        );
        let (blank, durations) = (options.blank as i64, input_lengths.as_indices(OP)?);
        let durations = durations.unless(
            &durations.lt(0)?.logical_or(&durations.gt(steps as i64)?)?,
            Violation::Lengths,
        )?;
        let is_running =
            Self::arange(steps, self.device())?.unsqueeze(1)?.lt(durations)?.unsqueeze(2)?;
        let (labels, lengths) =
            padded_targets(targets, &target_lengths.as_indices(OP)?, steps, blank)?;
        // A state for each label, and for a blank before, between and after them.
        let states = Self::stack(&[labels.full_like(blank)?, labels], 2)?
            .flatten(1, 2)?
            .padded(&[[0, 0], [0, 2]], blank.into())?;
        let states = states.valid_indices(OP, classes, None)?;
        let may_skip = states.ne(states.shifted(1, 2, 0)?)?;

        self.as_wide_operand()?.in_full_width(OP, |logs| {
            let logs = is_running.where_cond(logs, 0)?.clamp_min(NEVER)?;
            let ended = last_states(&logs.pick(2, &states.unsqueeze(0)?)?, &may_skip, &is_running)?;
            // A sequence ends on its last label, or on the blank after that.
            let distance =
                lengths.mul(2)?.sub(Self::positions(ended.shape(), 1, self.device())?)?;
            let is_end = distance.eq(0)?.logical_or(&distance.eq(1)?)?;
            let losses = is_end.where_cond(ended, NEVER)?.logsumexp(1, false)?.neg()?;
            let total = is_running.where_cond(logs.exp()?, 0)?.sum([0, 2], false)?;
            let impossible = if options.zero_infinity { 0.0 } else { f64::INFINITY };
            let losses = losses
                .gt(-0.5 * NEVER)?
                .where_cond(impossible, losses.add(total.sub(total.detach())?)?)?;
            match options.reduction {
                Reduction::Mean => losses.div(lengths.squeeze(1)?.maximum(1)?)?.mean((), false),
                other => other.apply(losses),
            }
        })
    }
}
