//! Random tensors, from the device's generator: see [`Device::manual_seed`].
//!
//! Each element is a hash of its position under a key, and each draw has a new key. So it is fused
//! like any scalar function, and every device gets the same bits.

use std::f64::consts::TAU;

use super::{Ints, Tensor, dims::shape_from, promote::Yields};
use crate::{
    DType, Device, Result,
    base::{function::Function, require},
    ir::graph::Fold,
};

/// The step between neighbouring uniform numbers.
const UNIT: f64 = 1.0 / (1 << 24) as f64;

pub(super) fn check_dropout(p: f64) -> Result<()> {
    require!(
        (0.0..=1.0).contains(&p),
        "dropout",
        "the probability is {p}, and must be from 0 to 1"
    );
    Ok(())
}

#[coracle_derive::ops]
impl Tensor {
    /// The two halves of the next key. What is being traced draws its own at each replay.
    pub(crate) fn random_key(device: &Device) -> [Self; 2] {
        crate::tensor::scope::random_key(device).unwrap_or_else(|| {
            let key = device.next_random_key();
            [key, key >> 32]
                .map(|half| Self::constant((half as u32).into(), &[], DType::U32, device))
        })
    }

    pub(super) fn random_bits(op: &'static str, shape: &dyn Ints, device: &Device) -> Result<Self> {
        let (shape, [low, high]) = (&shape_from(op, shape)?, &Self::random_key(device));
        let counters = Self::arange(shape.iter().product(), low.device())?;
        let counters = counters.reshaped(shape)?.to_dtype(DType::U32)?;
        Self::map(op, Function::Threefry, Yields::Same, &[counters.into(), low.into(), high.into()])
    }

    /// `f32` numbers that are uniform in [0, 1).
    pub fn rand(shape: impl Ints, device: &Device) -> Result<Self> {
        Self::random_bits("rand", &shape, device)?.as_share()
    }

    fn as_share(&self) -> Result<Self> {
        self.bitwise_right_shift(8)?.mul(UNIT)
    }

    /// `f32` numbers from the standard normal distribution. Devices can differ in their last bits.
    pub fn randn(shape: impl Ints, device: &Device) -> Result<Self> {
        Self::box_muller(&Self::rand(&shape, device)?, &Self::rand(&shape, device)?)
    }

    /// A normal number from two uniform ones.
    fn box_muller(first: &Self, second: &Self) -> Result<Self> {
        first.neg()?.log1p()?.mul(-2)?.sqrt()?.mul(second.mul(TAU)?.cos()?)
    }

    /// `i32` numbers that are uniform from `low` to below `high`.
    pub fn randint(low: i32, high: i32, shape: impl Ints, device: &Device) -> Result<Self> {
        require!(low < high, "randint", "there is no integer from {low} to below {high}");
        // The range times a fraction of 64 bits. With 32, some results of a wide range would be
        // twice as likely as others.
        let range = high.abs_diff(low);
        let upper = |bits: &Self| {
            Self::map("randint", Function::MulHigh, Yields::Same, &[bits.into(), range.into()])
        };
        let [first, second] = [(); 2].map(|()| Self::random_bits("randint", &shape, device));
        let (first, carried) = (first?, upper(&second?)?);
        let overflows = first.mul(range)?.add(&carried)?.lt(&carried)?;
        upper(&first)?.add(overflows)?.to_dtype(DType::I32)?.add(low)
    }

    /// Numbers that are uniform in [0, 1), with this tensor's shape, dtype and device.
    pub fn rand_like(&self) -> Result<Self> {
        let draw = || Self::rand(self.shape(), self.device());
        // Each keeps as many bits as the dtype holds, since rounding could give 1.
        let first_bits =
            |count: i32| draw()?.mul(1 << count)?.floor()?.div(1 << count)?.cast_like(self);
        match self.dtype() {
            DType::C64 => Self::complex(&draw()?, &draw()?),
            DType::F64 => draw()?.cast_like(self)?.mul(UNIT)?.add(draw()?),
            DType::F16 => first_bits(11),
            DType::BF16 => first_bits(8),
            _ => self.require_float("rand_like").and_then(|()| draw()),
        }
    }

    /// Standard normal numbers, with this tensor's shape, dtype and device.
    pub fn randn_like(&self) -> Result<Self> {
        let draw = || Self::randn(self.shape(), self.device());
        match self.dtype() {
            DType::C64 => Self::complex(&draw()?, &draw()?)?.mul(0.5f64.sqrt()),
            DType::F64 => Self::box_muller(&self.rand_like()?, &self.rand_like()?),
            _ => self.require_float("randn_like").and_then(|()| draw()?.cast_like(self)),
        }
    }

    /// Whole numbers from `low` to below `high`, with this tensor's shape, dtype and device.
    pub fn randint_like(&self, low: i32, high: i32) -> Result<Self> {
        Self::randint(low, high, self.shape(), self.device())?.cast_like(self)
    }

    /// The integers below `count`, in a random order.
    pub fn randperm(count: usize, device: &Device) -> Result<Self> {
        // A second round breaks up the order that equal keys keep in the first.
        let round = || Self::random_bits("randperm", &count, device)?.argsort(0, false);
        round()?.pick(0, &round()?)
    }

    /// 1 with the probability that each element gives, and otherwise 0. One outside 0 to 1 gives NaN.
    pub fn bernoulli(&self) -> Result<Self> {
        self.require_float("bernoulli")?;
        let drawn = Self::rand(self.shape(), &self.0.device)?.lt(self)?.cast_like(self)?;
        Ok(self.ge(0)?.logical_and(&self.le(1)?)?.where_cond(drawn, f32::NAN)?.ignoring(&[self]))
    }

    /// Zeroes each element with probability `p`, and scales the others by `1 / (1 - p)`.
    pub fn dropout(&self, p: f64) -> Result<Self> {
        self.require_float("dropout")?;
        check_dropout(p)?;
        if p == 0.0 {
            return Ok(self.clone());
        }
        let scale = if p < 1.0 { 1.0 / (1.0 - p) } else { 0.0 };
        let shares = Self::random_bits("dropout", &self.shape(), self.device())?.as_share()?;
        shares.lt(p)?.where_cond(0, self.mul(scale)?)
    }

    /// Draws positions of the last dimension, in proportion to these weights. It is async because
    /// it checks them: none may be negative, and each row needs enough above zero.
    pub async fn multinomial(&self, num_samples: usize, replacement: bool) -> Result<Self> {
        const OP: &str = "multinomial";
        self.require_float(OP)?;
        let (weights, axis) = (self.detach().widened()?, self.axis(OP, -1)?);
        let (is_positive, needed) =
            (weights.gt(0)?, if replacement { 1 } else { num_samples.max(1) });
        let is_valid = (weights
            .ge(0)?
            .all(-1, false)?
            .logical_and(&weights.sum(-1, false)?.isfinite()?)?)
        .logical_and(&is_positive.count(-1, false)?.ge(needed.min(i32::MAX as usize) as i64)?)?;
        require!(
            is_valid.all((), false)?.item().await?,
            OP,
            "weights must be finite and not negative, and each row needs {needed} above zero"
        );
        if !replacement {
            // The largest of the log-weights plus Gumbel noise.
            let uniform = Self::rand(self.shape(), &self.0.device)?.maximum(UNIT / 2.0)?;
            let scores = weights.log()?.sub(uniform.neg()?.log1p()?.neg()?.log()?)?;
            return Ok(is_positive
                .where_cond(scores, f32::NEG_INFINITY)?
                .topk(num_samples, -1, true)?
                .1);
        }
        // The running maximum keeps rounding from opening a gap at a weight of zero.
        let bounds = is_positive.where_cond(weights.cumsum(-1)?, 0)?.scan(Fold::Max, axis, None)?;
        let shares =
            Self::rand(&self.shape_with(axis, num_samples)[..], &self.0.device)?.add(UNIT)?;
        bounds.searchsorted(
            &shares.mul(bounds.narrow(-1, -1, 1)?)?.maximum(f32::MIN_POSITIVE)?,
            false,
        )
    }
}
