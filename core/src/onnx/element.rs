//! The types of ONNX's elements, and how tensors hold them.

use std::fmt;

use half::{bf16, f16};

use crate::{DType, Result, Scalar, Tensor};

/// The type that a model declares for the elements of a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum ElementType {
    F16,
    BF16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Bool,
}

/// By their numbers in a file.
const NAMES: &str = "undefined float uint8 int8 uint16 int16 int32 int64 string bool float16 double \
                     uint32 uint64 complex64 complex128 bfloat16 float8e4m3fn float8e4m3fnuz float8e5m2 \
                     float8e5m2fnuz uint4 int4 float4e2m1 float8e8m0 uint2 int2";

/// Each with its number, its size in a file, and the dtype that holds it.
const TYPES: [(ElementType, i64, usize, DType); 13] = [
    (ElementType::F16, 10, 2, DType::F16),
    (ElementType::BF16, 16, 2, DType::BF16),
    (ElementType::F32, 1, 4, DType::F32),
    (ElementType::F64, 11, 8, DType::F64),
    (ElementType::I8, 3, 1, DType::I32),
    (ElementType::I16, 5, 2, DType::I32),
    (ElementType::I32, 6, 4, DType::I32),
    (ElementType::I64, 7, 8, DType::I64),
    (ElementType::U8, 2, 1, DType::U8),
    (ElementType::U16, 4, 2, DType::I32),
    (ElementType::U32, 12, 4, DType::U32),
    (ElementType::U64, 13, 8, DType::I64),
    (ElementType::Bool, 9, 1, DType::Bool),
];

fn name_of(number: i64) -> String {
    let name = usize::try_from(number).ok().and_then(|it| NAMES.split(' ').nth(it));
    name.map_or_else(|| format!("number {number}"), Into::into)
}

impl ElementType {
    /// The dtype of the tensors that hold it.
    pub fn dtype(self) -> DType {
        TYPES[self as usize].3
    }

    /// The error is the type's name.
    pub(super) fn numbered(number: i64) -> Result<Self, String> {
        TYPES.iter().find(|it| it.1 == number).map(|it| it.0).ok_or_else(|| name_of(number))
    }

    /// The type whose bytes its tensors have.
    pub(super) fn held_as(self) -> Self {
        match self {
            Self::I8 | Self::I16 | Self::U16 => Self::I32,
            Self::U64 => Self::I64,
            _ => self,
        }
    }

    pub(super) fn size(self) -> usize {
        TYPES[self as usize].2
    }

    pub(super) fn is_float(self) -> bool {
        self.dtype().is_float()
    }

    pub(super) fn is_signed(self) -> bool {
        matches!(self, Self::I8 | Self::I16 | Self::I32 | Self::I64)
    }

    /// The smallest and the largest integer that it has, as far as `i64` goes.
    pub(super) fn range(self) -> [i64; 2] {
        let spare = 64 - 8 * self.size();
        match self {
            Self::Bool => [0, 1],
            _ if self.is_signed() => [i64::MIN >> spare, i64::MAX >> spare],
            _ => [0, i64::try_from(u64::MAX >> spare).unwrap_or(i64::MAX)],
        }
    }

    /// Rounds a float, and wraps an integer around. A truth value is 0 or 1.
    pub(super) fn number(self, value: Scalar) -> Option<Scalar> {
        let (float, spare) = (value.as_f64(), 64 - 8 * self.size());
        let int = match value {
            Scalar::Int(it) => it,
            _ if float.is_finite() => float as i64,
            _ => 0,
        };
        Some(match self {
            Self::F16 => f16::from_f64(float).to_f64().into(),
            Self::BF16 => bf16::from_f64(float).to_f64().into(),
            Self::F32 => (float as f32).into(),
            Self::F64 => float.into(),
            Self::Bool => i64::from(float != 0.0).into(),
            Self::U64 if int < 0 || float > i64::MAX as f64 => return None,
            _ if self.is_signed() => (int << spare >> spare).into(),
            _ => (int & self.range()[1]).into(),
        })
    }

    /// The same for a tensor.
    pub(super) fn tensor(self, tensor: &Tensor) -> Result<Tensor> {
        let [low, high] = self.range();
        if self.is_float() || self == Self::Bool || self.size() > 2 || tensor.dtype() == DType::Bool
        {
            return tensor.to_dtype(self.dtype());
        }
        let wrapped = tensor.to_dtype(DType::I32)?.sub(low)?.bitwise_and(high - low)?.add(low)?;
        wrapped.to_dtype(self.dtype())
    }

    /// The bytes of an .npy file with a tensor's elements in this type. NumPy lacks `bfloat16`, which
    /// is written as `float32`.
    #[cfg(feature = "arrays")]
    pub async fn write_npy(self, tensor: &Tensor) -> Result<Vec<u8>> {
        let held = self.tensor(tensor)?;
        if self.is_float() || self == Self::Bool {
            return crate::formats::write_npy(&held).await;
        }
        let letter = if self.is_signed() { 'i' } else { 'u' };
        let mut file = crate::formats::npy_header(letter, self.size(), tensor.shape())?;
        for element in held.to_bytes().await?.chunks(self.dtype().size()) {
            file.extend(&element[..self.size()]);
        }
        Ok(file)
    }
}

/// ONNX's name for it, such as `int64`.
impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name_of(TYPES[*self as usize].1))
    }
}
