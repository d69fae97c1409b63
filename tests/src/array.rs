//! Arrays of f64 on the host: test inputs, and the answers that plain loops give for them.

use coracle::{DType, Device, Result, Tensor, bf16, f16};
use coracle_native::Wait;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    /// The next 64 bits.
    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let stirred = [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb), (31, 1u64)];
        stirred.iter().fold(self.0, |x, &(shift, factor)| (x ^ (x >> shift)).wrapping_mul(factor))
    }

    /// A number below `count`.
    pub fn below(&mut self, count: usize) -> usize {
        (self.bits() % count as u64) as usize
    }

    /// A multiple of 1/128 in [-1, 1), which every float dtype holds exactly.
    pub fn value(&mut self) -> f64 {
        self.below(256) as f64 / 128.0 - 1.0
    }
}

/// Row-major elements and their shape.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The size of each dimension.
    pub shape: Vec<usize>,
    /// The elements.
    pub values: Vec<f64>,
}

impl Array {
    /// Each element from its position.
    pub fn from_fn(shape: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        let mut position = vec![0; shape.len()];
        let values = (0..shape.iter().product()).map(|mut rest: usize| {
            for (at, &size) in position.iter_mut().zip(shape).rev() {
                (*at, rest) = (rest % size, rest / size);
            }
            element(&position)
        });
        Self { shape: shape.into(), values: values.collect() }
    }

    /// Elements from [`Random::value`].
    pub fn random(shape: &[usize], seed: u64) -> Self {
        let mut random = Random(seed);
        let values = (0..shape.iter().product()).map(|_: usize| random.value());
        Self { shape: shape.into(), values: values.collect() }
    }

    /// Random elements that follow from a name, as in `python/noise.py`.
    pub fn named(name: &str, shape: &[usize]) -> Self {
        Self::random(
            shape,
            name.bytes().fold(0, |seed, byte| (seed * 31 + u64::from(byte)) % (1 << 32)),
        )
    }

    /// One element.
    pub fn at(&self, position: &[usize]) -> f64 {
        self.values[position.iter().zip(&self.shape).fold(0, |flat, (at, size)| flat * size + at)]
    }

    /// The same shape with other elements.
    #[must_use]
    pub fn map(&self, function: impl Fn(f64) -> f64) -> Self {
        Self {
            shape: self.shape.clone(),
            values: self.values.iter().map(|&x| function(x)).collect(),
        }
    }

    /// A tensor whose home is the host, in `dtype` itself.
    pub fn tensor(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        macro_rules! made_of {
            ($convert:expr) => {
                Tensor::from_vec(
                    self.values.iter().copied().map($convert).collect(),
                    &self.shape,
                    device,
                )
            };
        }
        match dtype {
            DType::F16 => made_of!(f16::from_f64),
            DType::BF16 => made_of!(bf16::from_f64),
            DType::F64 => made_of!(|x| x),
            DType::I32 => made_of!(|x| x as i32),
            DType::I64 => made_of!(|x| x as i64),
            DType::U32 => made_of!(|x| x as u32),
            DType::U8 => made_of!(|x| x as u8),
            DType::Bool => made_of!(|x| x != 0.0),
            _ => made_of!(|x| x as f32),
        }
    }

    /// The same as a view with an offset, with gaps, and with its dimensions stored in reverse.
    pub fn strided(&self, dtype: DType, device: &Device) -> Result<Tensor> {
        self.strided_by(if dtype.is_float() { f64::NAN } else { 1.0 }, |it| {
            it.tensor(dtype, device)
        })
    }

    /// The same, where `store` makes the tensor that the view shows a part of.
    pub fn strided_by(
        &self,
        gap: f64,
        store: impl FnOnce(Self) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let ndim = self.shape.len();
        let shape: Vec<_> = self.shape.iter().rev().copied().chain([2]).collect();
        let element = |at: &[usize]| match at[ndim] {
            0 => gap,
            _ => self.at(&at[..ndim].iter().rev().copied().collect::<Vec<_>>()),
        };
        let stored = store(Self::from_fn(&shape, element))?;
        stored.select(-1, 1)?.permute((0..ndim).rev().collect::<Vec<_>>())
    }

    /// An f32 tensor.
    pub fn on(&self, device: &Device) -> Result<Tensor> {
        self.tensor(DType::F32, device)
    }

    /// Reads a tensor in its own dtype. The two parts of complex numbers become a last dimension.
    pub fn read(tensor: &Tensor) -> Result<Self> {
        if tensor.dtype().is_complex() {
            let numbers = tensor.to_vec::<coracle::Complex32>().wait()?;
            let values = numbers.iter().flat_map(|it| [it.re.into(), it.im.into()]).collect();
            return Ok(Self { shape: [tensor.shape(), &[2]].concat(), values });
        }
        fn wide<T: coracle::Element + Into<f64>>(tensor: &Tensor) -> Result<Vec<f64>> {
            Ok(tensor.to_vec::<T>().wait()?.into_iter().map(Into::into).collect())
        }
        let values = match tensor.dtype() {
            DType::F16 => wide::<f16>(tensor),
            DType::BF16 => wide::<bf16>(tensor),
            DType::F64 => wide::<f64>(tensor),
            DType::I32 => wide::<i32>(tensor),
            DType::I64 => {
                Ok(tensor.to_vec::<i64>().wait()?.into_iter().map(|it| it as f64).collect())
            }
            DType::U32 => wide::<u32>(tensor),
            DType::U8 => wide::<u8>(tensor),
            DType::Bool => wide::<bool>(tensor),
            _ => wide::<f32>(tensor),
        };
        Ok(Self { shape: tensor.shape().into(), values: values? })
    }

    /// Describes the first element of `got` that is further from this array's than
    /// `absolute + relative * |wanted|`. NaN matches NaN, and an infinity itself.
    pub fn mismatch(&self, got: &Self, absolute: f64, relative: f64) -> Option<String> {
        if got.shape != self.shape {
            return Some(format!("the shape is {:?}, not {:?}", got.shape, self.shape));
        }
        let is_close = |got: f64, want: f64| match want.is_finite() {
            true => (got - want).abs() <= absolute + relative * want.abs(),
            false => got == want || (got.is_nan() && want.is_nan()),
        };
        let at = got.values.iter().zip(&self.values).position(|(&a, &b)| !is_close(a, b))?;
        Some(format!("element {at} is {}, not {}", got.values[at], self.values[at]))
    }

    /// Checks a tensor, within `tolerance * (1 + |wanted|)`.
    #[track_caller]
    pub fn assert_is(&self, got: &Tensor, tolerance: f64, case: impl std::fmt::Debug) {
        let got = Self::read(got).unwrap_or_else(|error| panic!("{case:?}: {error}"));
        if let Some(mismatch) = self.mismatch(&got, tolerance, tolerance) {
            panic!("{case:?}: {mismatch}");
        }
    }
}
