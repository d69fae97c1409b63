//! Element types, and plain numbers.

use std::fmt;

use half::{bf16, f16};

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
    /// 32-bit unsigned integer.
    U32,
    /// 8-bit unsigned integer.
    U8,
    /// True or false, in one byte.
    Bool,
    /// Floats that are stored in blocks. Ops read them in place as f32, and none gives them back:
    /// they come from a file, or from `Tensor::quantize`.
    Quantised(BlockFormat),
}

/// The 32-bit type in which kernels hold an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lane {
    F32,
    I32,
    U32,
}

impl DType {
    /// Bytes in one element, or in one block of a quantised type.
    pub fn size(self) -> usize {
        match self {
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 => 2,
            Self::U8 | Self::Bool => 1,
            Self::Quantised(format) => format.block_bytes(),
        }
    }

    /// Whether this is a floating-point type.
    pub fn is_float(self) -> bool {
        self.lane() == Lane::F32
    }

    /// The lower-case name, such as `bf16`.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::U32 => "u32",
            Self::U8 => "u8",
            Self::Bool => "bool",
            Self::Quantised(format) => format.name(),
        }
    }

    pub(crate) fn lane(self) -> Lane {
        match self {
            Self::F32 | Self::F16 | Self::BF16 | Self::Quantised(_) => Lane::F32,
            Self::I32 | Self::U8 | Self::Bool => Lane::I32,
            Self::U32 => Lane::U32,
        }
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
elements!(f32 => F32, f16 => F16, bf16 => BF16, i32 => I32, u32 => U32, u8 => U8);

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
            Self::Int(_) => DType::I32,
            Self::Float(_) => DType::F32,
        }
    }

    pub(crate) fn as_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// Its value as `dtype`, in the bits of that type's lane. `None` if the type cannot hold it.
    pub(crate) fn bits(self, dtype: DType) -> Option<u32> {
        let value = self.as_f64();
        let integer = (!value.is_nan()).then_some(value as i64);
        match dtype {
            DType::F32 => Some((value as f32).to_bits()),
            DType::F16 => Some(f16::from_f64(value).to_f32().to_bits()),
            DType::BF16 => Some(bf16::from_f64(value).to_f32().to_bits()),
            DType::I32 => i32::try_from(integer?).ok().map(i32::cast_unsigned),
            DType::U32 => u32::try_from(integer?).ok(),
            DType::U8 => u8::try_from(integer?).ok().map(u32::from),
            DType::Bool => Some(u32::from(value != 0.0)),
            DType::Quantised(_) => None,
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
