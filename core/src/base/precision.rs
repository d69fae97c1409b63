//! How exact matrix products must be.

use std::{fmt, str::FromStr};

use crate::{DType, Error, Result};

/// The least precision of the factors in matrix products, convolutions and attention. Sums are always
/// f32. A device that has no faster kernel for a level computes at a higher one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatmulPrecision {
    /// f32.
    Highest,
    /// 10 bits of mantissa, as in TF32. It allows a GPU's f16 matrix units, for which rows and
    /// columns are scaled into range.
    High,
    /// About 8 bits, as in bf16. It also lets activations be rounded to bytes, in runs of 32, beside
    /// quantised weights.
    Medium,
    /// It follows the data: `Highest` for two f32 factors, and `Medium` if either is 16-bit or quantised.
    #[default]
    Auto,
}

impl MatmulPrecision {
    fn name(self) -> &'static str {
        ["highest", "high", "medium", "auto"][self as usize]
    }

    /// The level that holds for factors of these dtypes, which is not `Auto`.
    pub(crate) fn of(self, factors: [DType; 2]) -> Self {
        match self {
            Self::Auto if factors == [DType::F32; 2] => Self::Highest,
            Self::Auto => Self::Medium,
            level => level,
        }
    }
}

impl fmt::Display for MatmulPrecision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for MatmulPrecision {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut all = [Self::Auto, Self::Highest, Self::High, Self::Medium].into_iter();
        all.find(|it| it.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            Error::invalid("precision", format!("{text:?} is not auto, highest, high or medium"))
        })
    }
}
