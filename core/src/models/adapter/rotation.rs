//! OFT turns each block of a layer's inputs by the Cayley transform of a skew-symmetric matrix.

use super::{Adapter, kind::OFT};
use crate::{DType, Result, Tensor, models::weights::Adaptable};

/// Enough for a matrix whose squares add up to a million.
const INVERSION_STEPS: usize = 26;

impl Adapter {
    /// [blocks, size, size], where there is one block if all share it. Inputs are its left factor.
    pub(super) fn rotations(&self, layer: &Adaptable) -> Result<Tensor> {
        let (settings, device) = (&self.settings, layer.weight.device());
        let mut skew = self.skew_blocks(layer)?;
        let [blocks, size] = [skew.size(0)?, skew.size(1)?];
        if settings.has("coft") {
            let limit = settings.json["eps"].as_f64().unwrap_or(6e-5) / (blocks as f64).sqrt();
            let lengths = skew.square()?.sum([1, 2], true)?.sqrt()?;
            skew = skew.mul(limit)?.div(lengths.clamp_min(limit)?)?;
        }
        let identity = Tensor::eye(size, DType::F32, device)?.expand(skew.shape())?;
        if settings.json["use_cayley_neumann"] == false {
            // Newton's steps towards the inverse of `sum`, whose transpose is `difference`.
            let (sum, difference) = (identity.add(&skew)?, identity.sub(&skew)?);
            let mut inverse = difference.div(sum.square()?.sum([1, 2], true)?)?;
            for _ in 0..INVERSION_STEPS {
                inverse = inverse.mul(2.0)?.sub(inverse.matmul(&sum)?.matmul(&inverse)?)?;
            }
            return difference.matmul(&inverse);
        }
        // The series counts each power twice, but for a last one after the second.
        let terms = settings.count("num_cayley_neumann_terms", 5);
        let last = if terms > 2 { (terms - 1).max(3) } else { terms.saturating_sub(1) };
        if last > 64 {
            return Err(self.refusal("its num_cayley_neumann_terms is over 65"));
        }
        let (mut series, mut power) = (identity.clone(), identity);
        for exponent in 1..=last {
            power = power.matmul(&skew)?;
            let times = if exponent == last && exponent > 2 { 1.0 } else { 2.0 };
            series = series.add(power.mul(times)?)?;
        }
        Ok(series)
    }

    /// The file has what lies above each one's diagonal, row by row.
    fn skew_blocks(&self, layer: &Adaptable) -> Result<Tensor> {
        let [_, inputs] = layer.shape();
        let above = |size: usize| size * (size - 1) / 2;
        // PEFT changes a size that does not divide the inputs, so the config may have another.
        let stored = self.part(layer, OFT).and_then(|it| it.shape().last().copied());
        let mut sizes = (2..=inputs).filter(|it| inputs % it == 0);
        let size = sizes.find(|&it| Some(above(it)) == stored).unwrap_or(inputs);
        let blocks = if self.settings.has("block_share") { 1 } else { inputs / size };
        let values = self.needed(layer, OFT, &[blocks, above(size)], "block_share")?;
        let place = |at: usize| match (at / size, at % size) {
            (row, column) if column > row => above(size) - above(size - row) + column - row - 1,
            _ => 0,
        };
        let places = (0..size * size).map(|at| place(at) as i32).collect();
        let places = Tensor::from_vec(places, size * size, values.device())?;
        let upper = values.to_dtype(DType::F32)?.index_select(1, &places)?;
        let upper = upper.reshape([blocks, size, size])?.triu(1)?;
        upper.sub(upper.transpose(1, 2)?)
    }
}
