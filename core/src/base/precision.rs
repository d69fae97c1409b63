//! How exact matrix products must be.

use std::{fmt, str::FromStr};

use crate::{Error, Result};

/// The least precision of the factors in an f32 matrix product. Sums are always f32. A device that
/// has no faster kernel for a level computes at a higher one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MatmulPrecision {
    /// f32.
    #[default]
    Highest,
    /// 10 bits of mantissa, as in TF32. It allows a GPU's f16 matrix units, for which rows and
    /// columns are scaled into range.
    High,
    /// About 8 bits, as in bf16. It also lets activations be rounded to bytes, in runs of 32, beside
    /// quantised weights.
    Medium,
}

impl MatmulPrecision {
    fn name(self) -> &'static str {
        ["highest", "high", "medium"][self as usize]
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
        let mut all = [Self::Highest, Self::High, Self::Medium].into_iter();
        all.find(|it| it.name().eq_ignore_ascii_case(text.trim())).ok_or_else(|| {
            Error::invalid("precision", format!("{text:?} is not highest, high or medium"))
        })
    }
}
