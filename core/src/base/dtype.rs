//! Element types, and plain numbers.

use std::fmt;

use half::{bf16, f16};
use num_complex::Complex32;

use super::{HAS_COMPLEX, HAS_F64};
use crate::BlockFormat;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// IEEE 16-bit float. Arithmetic on it is done in f32 and rounded.
    F16,
    /// 16-bit float with the range of f32. Arithmetic on it is done in f32 and rounded.
    BF16,
    /// 32-bit signed integer, also the type of indices.
    I32,
    /// 64-bit signed integer, also the type of integer sums and products.
    I64,
    /// 32-bit unsigned integer.
    U32,
    /// 8-bit unsigned integer.
    U8,
    /// True or false, in one byte.
    Bool,
    /// 64-bit float. It is never computed in f32, so a GPU that lacks it refuses arithmetic on it.
    F64,
    /// A complex number: two f32, the real part first.
    C64,
    /// Floats that are stored in blocks. Ops read them in place as f32, and none gives them back:
    /// they come from a file, or from `Tensor::quantize`.
    Quantised(BlockFormat),
}

/// The type in which kernels hold an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    F32,
    I32,
    U32,
    /// Two words, the low one first.
    I64,
    /// Likewise.
    F64,
    /// Two words, the real part first.
    C64,
}

impl DType {
    /// Bytes in one element, or in one block of a quantised type.
    pub fn size(self) -> usize {
        match self {
            Self::I64 | Self::F64 | Self::C64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::Bool => 1,
            Self::Quantised(format) => format.block_bytes(),
        }
    }

    /// Whether this is a floating-point type. As in PyTorch, a complex one is not.
    pub fn is_float(self) -> bool {
        matches!(self.lane(), Lane::F32 | Lane::F64)
    }

    /// Whether this is a complex type.
    pub fn is_complex(self) -> bool {
        self == Self::C64
    }

    /// Whether it is a float or complex, and so can have a gradient.
    pub(crate) fn is_inexact(self) -> bool {
        self.is_float() || self.is_complex()
    }

    /// These two are false in a build that cannot compute in the type, so that the code behind them drops out.
    pub(crate) fn is_computed_complex(self) -> bool {
        HAS_COMPLEX && self == Self::C64
    }

    pub(crate) fn is_computed_f64(self) -> bool {
        HAS_F64 && self == Self::F64
    }

    /// The float in which it would be computed.
    pub(crate) fn widened_float(self) -> Self {
        if self == Self::F64 { self } else { Self::F32 }
    }

    /// The lower-case name, such as `bf16`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::Bool => "bool",
            Self::F64 => "f64",
            Self::C64 => "c64",
            Self::Quantised(format) => format.name(),
        }
    }

    pub(crate) fn lane(self) -> Lane {
        match self {
            Self::F32 | Self::F16 | Self::BF16 | Self::Quantised(_) => Lane::F32,
            Self::I32 | Self::U8 | Self::Bool => Lane::I32,
            Self::U32 => Lane::U32,
            Self::I64 => Lane::I64,
            Self::F64 => Lane::F64,
            Self::C64 => Lane::C64,
        }
    }

    /// The type in which kernels compute it: `f32` for every narrower float, and `i32` for `u8` and `bool`.
    #[must_use]
    pub fn widened(self) -> Self {
        self.lane().dtype()
    }

    /// Whether this is an integer type, which `bool` is not.
    pub fn is_integer(self) -> bool {
        !self.is_inexact() && self != Self::Bool
    }

    /// The bytes that so many elements take.
    pub fn bytes(self, elements: usize) -> u64 {
        elements.div_ceil(self.block_len()) as u64 * self.size() as u64
    }

    /// Without the feature it is always `None`, and the code behind it drops out of the build.
    pub(crate) fn blocks(self) -> Option<BlockFormat> {
        match self {
            Self::Quantised(format) if cfg!(feature = "quantised") => Some(format),
            _ => None,
        }
    }

    pub(crate) fn block_len(self) -> usize {
        self.blocks().map_or(1, BlockFormat::block_len)
    }

    /// How many elements fit in so many bytes.
    pub(crate) fn elements_in(self, bytes: u64) -> usize {
        let blocks = usize::try_from(bytes / self.size() as u64).unwrap_or(usize::MAX);
        blocks.saturating_mul(self.block_len())
    }

    /// What an op gives where it would give this type.
    pub(crate) fn computed(self) -> Self {
        if self.blocks().is_some() { Self::F32 } else { self }
    }
}

impl Lane {
    pub fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::I32 => DType::I32,
            Self::U32 => DType::U32,
            Self::I64 => DType::I64,
            Self::F64 => DType::F64,
            Self::C64 => DType::C64,
        }
    }

    /// How many 32-bit words an element takes.
    pub fn words(self) -> usize {
        1 + usize::from(matches!(self, Self::I64 | Self::F64 | Self::C64))
    }

    /// Whether it is one that a build or a device may be unable to compute in.
    pub fn is_optional(self) -> bool {
        matches!(self, Self::F64 | Self::C64)
    }

    /// Whether this build computes in it.
    pub const fn is_built(self) -> bool {
        match self {
            Self::F64 => HAS_F64,
            Self::C64 => HAS_COMPLEX,
            _ => true,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A Rust type that tensors are made from and read into.
pub trait Element: bytemuck::NoUninit + Send + Sync + sealed::Sealed {
    /// The dtype that stores it.
    const DTYPE: DType;
}

pub(crate) mod sealed {
    pub trait Sealed: Sized {
        fn from_bytes(bytes: &[u8]) -> Vec<Self>;
    }
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
        impl sealed::Sealed for $type {
            fn from_bytes(bytes: &[u8]) -> Vec<Self> {
                bytemuck::pod_collect_to_vec(bytes)
            }
        }
    )*};
}
elements!(f32 => F32, f16 => F16, bf16 => BF16, f64 => F64, Complex32 => C64);
elements!(i32 => I32, i64 => I64, u32 => U32, u8 => U8);

impl Element for bool {
    const DTYPE: DType = DType::Bool;
}

impl sealed::Sealed for bool {
    fn from_bytes(bytes: &[u8]) -> Vec<Self> {
        bytes.iter().map(|&byte| byte != 0).collect()
    }
}

/// A plain number. Beside a tensor it takes the tensor's dtype, unless that is of a lower kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scalar {
    /// A truth value.
    Bool(bool),
    /// An integer, which stays exact.
    Int(i64),
    /// A float.
    Float(f64),
}

impl Scalar {
    /// The dtype that it has on its own.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(value) if i32::try_from(value).is_ok() => DType::I32,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    /// The nearest float. A truth value is 0 or 1.
    pub fn as_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Rounded towards zero. `None` if `i64` cannot hold it.
    pub(crate) fn as_i64(self) -> Option<i64> {
        const LIMIT: f64 = -(i64::MIN as f64);
        match self {
            Self::Bool(value) => Some(value.into()),
            Self::Int(value) => Some(value),
            Self::Float(value) => (-LIMIT..LIMIT).contains(&value).then_some(value as i64),
        }
    }

    /// Its value as `dtype`, in the bits of that type's lane. `None` if the type cannot hold it.
    pub(crate) fn bits(self, dtype: DType) -> Option<u64> {
        let (value, integer) = (self.as_f64(), self.as_i64());
        let word = match dtype {
            DType::F32 | DType::C64 => Some((value as f32).to_bits()),
            DType::F64 => return Some(value.to_bits()),
            DType::F16 => Some(f16::from_f64(value).to_f32().to_bits()),
            DType::BF16 => Some(bf16::from_f64(value).to_f32().to_bits()),
            DType::I32 => i32::try_from(integer?).ok().map(i32::cast_unsigned),
            DType::I64 => return integer.map(i64::cast_unsigned),
            DType::U32 => u32::try_from(integer?).ok(),
            DType::U8 => u8::try_from(integer?).ok().map(u32::from),
            DType::Bool => Some(u32::from(value != 0.0)),
            DType::Quantised(_) => None,
        };
        word.map(u64::from)
    }

    /// One little-endian element of a dtype that is not quantised. Of a complex one it takes the real part.
    pub(crate) fn decode(element: &[u8], dtype: DType) -> Self {
        let bits = element.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match dtype {
            DType::F16 => f16::from_bits(bits as u16).to_f32().into(),
            DType::BF16 => bf16::from_bits(bits as u16).to_f32().into(),
            DType::F32 | DType::C64 | DType::Quantised(_) => f32::from_bits(bits as u32).into(),
            DType::F64 => f64::from_bits(bits).into(),
            DType::I32 => (bits as i32).into(),
            DType::I64 | DType::U32 | DType::U8 => bits.cast_signed().into(),
            DType::Bool => (bits != 0).into(),
        }
    }

    /// The little-endian element of `dtype` that equals it, if there is one, and zeros after that.
    pub(crate) fn encode_exactly(self, dtype: DType) -> Option<[u8; 8]> {
        let bits = self.bits(dtype)?;
        let element = match dtype {
            DType::F16 => f16::from_f32(f32::from_bits(bits as u32)).to_bits().into(),
            DType::BF16 => bits >> 16,
            _ => bits,
        };
        let element = element.to_le_bytes();
        let back = Self::decode(&element[..dtype.size()], dtype);
        // An f64 holds every float, and an i64 every integer.
        let is_same = back.as_f64() == self.as_f64() && back.as_i64() == self.as_i64();
        (is_same || back.as_f64().is_nan()).then_some(element)
    }
}

impl fmt::Display for Scalar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Float(value) => value.fmt(f),
        }
    }
}

macro_rules! scalars {
    ($($type:ty => $kind:ident),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$kind(value.into())
            }
        }
    )*};
}
scalars!(bool => Bool, u8 => Int, i32 => Int, u32 => Int, i64 => Int, f32 => Float, f64 => Float);
