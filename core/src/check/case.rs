//! One check: its inputs, and how its result is judged.

use std::ops::Deref;

use super::Verdict;
use crate::{ByteSize, DType, Device, MatmulPrecision, Result, Shareable, Tensor, eval};

/// As a share of the largest value in the result.
const TOLERANCE: f64 = 2e-5;

pub(super) trait Sampler: Fn(&Device) -> Result<Sample> + Shareable {}
impl<F: Fn(&Device) -> Result<Sample> + Shareable> Sampler for F {}

pub(super) struct Case {
    pub name: String,
    pub sample: Box<dyn Sampler>,
    pub precision: MatmulPrecision,
    /// If not, it runs the default candidates alone: other cases have the rest.
    pub tries_all: bool,
    pub budget: Option<ByteSize>,
    pub tolerance: f64,
    /// A device without that type skips it.
    pub needs_f64: bool,
}

impl Case {
    pub fn new(
        name: impl Into<String>,
        sample: impl Fn(&Device) -> Result<Sample> + Shareable + 'static,
    ) -> Self {
        let (name, sample) = (name.into(), Box::new(sample));
        let precision = MatmulPrecision::Highest;
        Self {
            name,
            sample,
            precision,
            tries_all: true,
            budget: None,
            tolerance: TOLERANCE,
            needs_f64: false,
        }
    }

    /// For one in which matrix units get factors that f16 cannot hold exactly.
    pub fn rounded_to_f16(self) -> Self {
        Self { precision: MatmulPrecision::High, tolerance: 0.5f64.powi(10), ..self }
    }

    pub fn defaults_only(self) -> Self {
        Self { tries_all: false, ..self }
    }
}

/// Results that have not been computed yet, and the values that they should have, end to end.
pub(super) struct Sample(pub Vec<Tensor>, pub Vec<f64>);

impl Sample {
    pub fn of(result: Tensor, wanted: impl IntoIterator<Item = f64>) -> Result<Self> {
        Ok(Self(vec![result], wanted.into_iter().collect()))
    }

    /// What the device gives, and what it should.
    pub async fn values(self) -> Result<[Vec<f64>; 2]> {
        let mut got = Vec::new();
        eval(&self.0.iter().collect::<Vec<_>>()).await?;
        for result in self.0 {
            let values = result.detach().to_dtype(DType::F32)?.to_vec::<f32>().await?;
            got.extend(values.into_iter().map(f64::from));
        }
        Ok([got, self.1])
    }
}

pub(super) fn compare(got: &[f64], wanted: &[f64], tolerance: f64) -> (Verdict, String) {
    if got.len() != wanted.len() {
        return (Verdict::Failed, format!("{} elements, not {}", got.len(), wanted.len()));
    }
    let finite = wanted.iter().filter(|it| it.is_finite());
    let scale = finite.fold(f64::MIN_POSITIVE, |most, it| most.max(it.abs()));
    let mut largest = 0f64;
    for (at, (&got, &wanted)) in got.iter().zip(wanted).enumerate() {
        let is_same = got == wanted || (got.is_nan() && wanted.is_nan());
        let error = if is_same { 0.0 } else { (got - wanted).abs() / scale };
        if error.is_nan() || error > tolerance {
            return (
                Verdict::Failed,
                format!("element {at} is {}, not {}", got as f32, wanted as f32),
            );
        }
        largest = largest.max(error);
    }
    (Verdict::Passed, format!("error {largest:.1e}"))
}

/// The numbers of a linear congruential generator, from its better half.
pub(super) fn noise(seed: u64) -> impl Iterator<Item = u32> {
    let step = |state: &u64| {
        Some(state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f))
    };
    std::iter::successors(Some(seed), step).skip(2).map(|state| (state >> 32) as u32)
}

/// An input, in row-major order.
pub(super) struct Data {
    pub shape: Vec<usize>,
    pub values: Vec<f64>,
}

impl Data {
    /// Multiples of 1/128 in [-1, 1), which every float dtype holds exactly.
    pub fn random(shape: &[usize], seed: u64) -> Self {
        let values = noise(seed).map(|it| f64::from(it >> 24) / 128.0 - 1.0);
        Self { shape: shape.into(), values: values.take(shape.iter().product()).collect() }
    }

    pub fn list(values: &[f64]) -> Self {
        Self { shape: vec![values.len()], values: values.into() }
    }

    pub fn rows(&self) -> impl Iterator<Item = &[f64]> {
        self.values.chunks(self.shape[self.shape.len() - 1])
    }

    pub fn on(&self, device: &Device) -> Result<Tensor> {
        Tensor::from_vec(self.iter().map(|&it| it as f32).collect(), &self.shape, device)
    }
}

impl Deref for Data {
    type Target = [f64];

    fn deref(&self) -> &[f64] {
        &self.values
    }
}

pub(super) fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn softmax(row: &[f64]) -> Vec<f64> {
    let highest = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = row.iter().map(|it| (it - highest).exp()).sum();
    row.iter().map(|it| (it - highest).exp() / total).collect()
}
