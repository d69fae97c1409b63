//! Padding.

use super::{
    Ints, Tensor,
    dims::{collect, shape_from},
};
use crate::{Result, Scalar, base::require, ir::graph::Layout};

/// What [`Tensor::pad`] adds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum PadMode {
    /// This value.
    Constant(f64),
    /// A mirror image, without the edge itself.
    Reflect,
    /// The edge again.
    Replicate,
    /// The other end.
    Circular,
}

#[coracle_derive::ops]
impl Tensor {
    /// Pads the last dimensions. `pad` is the amounts before and after the last one, then those of
    /// the one before it, and so on. A negative amount cuts.
    pub fn pad(&self, pad: impl Ints, mode: PadMode) -> Result<Self> {
        let pad = collect(&pad);
        require!(
            pad.len().is_multiple_of(2)
                && pad.len() <= 2 * self.ndim()
                && pad.iter().all(|&it| i32::try_from(it).is_ok()),
            "pad",
            "{pad:?} must be pairs of amounts, for some dimensions of shape {:?}",
            self.shape()
        );
        let mut amounts = vec![[0, 0]; self.ndim()];
        amounts.iter_mut().rev().zip(pad.chunks(2)).for_each(|(to, from)| *to = [from[0], from[1]]);
        if let PadMode::Constant(value) = mode {
            return self.padded(&amounts, value.into());
        }
        let mut changed = amounts.into_iter().enumerate().filter(|(_, amounts)| *amounts != [0, 0]);
        changed
            .try_fold(self.clone(), |tensor, (axis, amounts)| tensor.extended(axis, amounts, mode))
    }

    /// Moves the elements `by` positions along an axis, and fills the gap.
    pub(super) fn shifted(&self, axis: usize, by: isize, fill: i32) -> Result<Self> {
        let (mut amounts, by) = (vec![[0, 0]; self.ndim()], by as i64);
        amounts[axis] = [by, -by];
        self.padded(&amounts, fill.into())
    }

    /// `amounts` are before and after each dimension.
    pub(super) fn padded(&self, amounts: &[[i64; 2]], value: Scalar) -> Result<Self> {
        let sizes = self
            .shape()
            .iter()
            .zip(amounts)
            .map(|(&size, [before, after])| size as i64 + before + after);
        let shape = shape_from("pad", &sizes.collect::<Vec<_>>())?;
        let (mut kept, mut window) = (self.clone(), Layout::dense(&shape));
        for (axis, &[before, after]) in amounts.iter().enumerate() {
            let count = (self.shape()[axis] as i64 + before.min(0) + after.min(0)).max(0) as usize;
            let start = |amount: i64| if count == 0 { 0 } else { amount.max(0) as usize };
            kept = kept.sliced(axis, start(-before), count, 1);
            window = window.slice(axis, start(before), count, 1);
        }
        if kept.shape() == &shape[..] {
            return Ok(kept);
        }
        Self::filled("pad", &shape, value, self.dtype().computed(), &self.0.device)?
            .written("pad", window, &kept)
    }

    fn extended(&self, axis: usize, amounts: [i64; 2], mode: PadMode) -> Result<Self> {
        let ([before, after], [cut_before, cut_after]) =
            (amounts.map(|it| it.max(0) as usize), amounts.map(|it| (-it).max(0) as usize));
        // A circle closes over what is left after the cuts; the other modes see all of the input.
        let size = self.shape()[axis];
        let size = if mode == PadMode::Circular {
            size.saturating_sub(cut_before + cut_after)
        } else {
            size
        };
        let limit = match mode {
            PadMode::Reflect => size.saturating_sub(1),
            PadMode::Circular => size,
            _ => usize::MAX,
        };
        require!(
            size > 0
                && before.max(after) <= limit
                && self.shape()[axis] + before + after >= cut_before + cut_after,
            "pad",
            "dimension {axis} of shape {:?} is too short for a padding of {amounts:?} in this mode",
            self.shape()
        );
        let part = |start, count, step| self.sliced(axis, start, count, step);
        let edge = |at, count| part(at, 1, 1).broadcast(&self.shape_with(axis, count));
        let parts = match mode {
            PadMode::Reflect => {
                [part(before, before, -1), self.clone(), part(size.saturating_sub(2), after, -1)]
            }
            PadMode::Circular => [
                part(cut_before + size - before, before, 1),
                self.clone(),
                part(cut_before, after, 1),
            ],
            _ => [edge(0, before), self.clone(), edge(size - 1, after)],
        };
        let joined = Self::cat(&parts, axis as isize)?;
        Ok(joined.sliced(axis, cut_before, joined.shape()[axis] - cut_before - cut_after, 1))
    }
}
