//! Small arrays on the host. Shapes are worked out in them, with all 64 bits and with no kernel.

use std::sync::Arc;

use super::ElementType;
use crate::{DType, Device, Result, Scalar, Tensor};

/// Larger results are computed on the device.
pub(super) const MAX_KNOWN: usize = 1 << 14;

#[derive(Clone)]
pub(super) struct Known {
    pub shape: Vec<usize>,
    /// In row-major order. Truth values are integers.
    pub numbers: Arc<Vec<Scalar>>,
}

pub(super) fn strides_of(shape: &[usize]) -> Vec<i64> {
    (1..=shape.len()).map(|rest| shape[rest..].iter().product::<usize>() as i64).collect()
}

pub(super) fn is_small(shape: &[usize]) -> bool {
    shape.iter().fold(1usize, |count, &size| count.saturating_mul(size.max(1))) <= MAX_KNOWN
}

impl Known {
    pub fn new(shape: &[usize], numbers: impl IntoIterator<Item = Scalar>) -> Self {
        Self { shape: shape.into(), numbers: Arc::new(numbers.into_iter().collect()) }
    }

    /// From little-endian elements. It is `None` if one of them exceeds `i64`.
    pub fn decode(bytes: &[u8], element: ElementType, shape: &[usize]) -> Option<Self> {
        let number = |bytes: &[u8]| {
            let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
            element.number(match element {
                ElementType::F16 => half::f16::from_bits(bits as u16).to_f64().into(),
                ElementType::BF16 => half::bf16::from_bits(bits as u16).to_f64().into(),
                ElementType::F32 => f32::from_bits(bits as u32).into(),
                ElementType::F64 => f64::from_bits(bits).into(),
                _ => bits.cast_signed().into(),
            })
        };
        let numbers = bytes.chunks_exact(element.size()).map(number).collect::<Option<_>>()?;
        Some(Self { shape: shape.into(), numbers: Arc::new(numbers) })
    }

    /// Truth values become integers.
    pub async fn read(tensor: &Tensor, element: ElementType) -> Result<Self> {
        let bytes = tensor.detach().to_dtype(element.dtype())?.to_bytes().await?;
        let known = Self::decode(&bytes, element.held_as(), tensor.shape());
        Ok(known.expect("no tensor has a uint64"))
    }

    pub fn ints(&self) -> Vec<i64> {
        let int = |it: &Scalar| if let Scalar::Int(it) = it { *it } else { it.as_f64() as i64 };
        self.numbers.iter().map(int).collect()
    }

    pub fn floats(&self) -> Vec<f64> {
        self.numbers.iter().map(|it| it.as_f64()).collect()
    }

    /// The elements that a walk with these strides meets.
    pub fn strided(&self, shape: &[usize], start: i64, strides: &[i64]) -> Self {
        let mut places = vec![start];
        for (&size, &stride) in shape.iter().zip(strides) {
            let run = |&first: &i64| (0..size as i64).map(move |step| first + step * stride);
            places = places.iter().flat_map(run).collect();
        }
        Self::new(shape, places.into_iter().map(|it| self.numbers[it as usize]))
    }

    /// It is known to broadcast to that shape.
    pub fn expand(&self, shape: &[usize]) -> Self {
        if self.shape == shape {
            return self.clone();
        }
        let mut strides = vec![0; shape.len() - self.shape.len()];
        let own = self.shape.iter().zip(strides_of(&self.shape));
        strides.extend(own.map(|(&size, stride)| if size == 1 { 0 } else { stride }));
        self.strided(shape, 0, &strides)
    }

    /// For each position before the axis, the elements from there on.
    pub fn blocks(&self, axis: usize) -> impl Iterator<Item = &[Scalar]> {
        let [count, len] = [&self.shape[..axis], &self.shape[axis..]].map(|it| it.iter().product());
        (0..count).map(move |at| &self.numbers[at * len..][..len])
    }

    pub fn tensor(&self, element: ElementType, device: &Device) -> Result<Tensor> {
        let (dtype, shape) = (element.dtype(), &self.shape[..]);
        let wide = match dtype.widened() {
            DType::I32 => Tensor::from_vec(self.ints_as::<i32>(dtype)?, shape, device),
            DType::U32 => Tensor::from_vec(self.ints_as::<u32>(dtype)?, shape, device),
            DType::I64 => Tensor::from_vec(self.ints(), shape, device),
            _ if shape.is_empty() => Tensor::full((), self.numbers[0].as_f64(), dtype, device),
            DType::F64 => Tensor::from_vec(self.floats(), shape, device),
            _ => Tensor::from_vec(
                self.floats().into_iter().map(|it| it as f32).collect(),
                shape,
                device,
            ),
        };
        wide?.to_dtype(dtype)
    }

    fn ints_as<T: TryFrom<i64>>(&self, dtype: DType) -> Result<Vec<T>> {
        let narrow = |it| T::try_from(it).map_err(|_| refusal!("{it} does not fit in {dtype}"));
        self.ints().into_iter().map(narrow).collect()
    }
}
