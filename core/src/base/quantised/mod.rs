//! The block formats of GGUF files.
//!
//! Every format is read as *runs* of 32 elements. Each element is an unsigned code, and its value is
//! `scale * code + offset`, with one scale and one offset for each half of the run. The products are
//! exact in f32, so every device gets the same values.

mod decode;

use std::{fmt, str::FromStr};

pub(crate) use decode::{Decoded, for_format};
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use decode::{Halves, bytes};

use crate::{Error, Result};

pub(crate) const RUN: usize = 32;

/// A way to store floats in blocks of few bits each. The layouts and names are GGUF's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum BlockFormat {
    /// 32 codes of 8 bits, and a scale.
    Q8_0,
    /// 32 codes of 4 bits, and a scale.
    Q4_0,
    /// 32 codes of 4 bits, a scale and an offset.
    Q4_1,
    /// 32 codes of 5 bits, and a scale.
    Q5_0,
    /// 32 codes of 5 bits, a scale and an offset.
    Q5_1,
    /// 256 codes of 4 bits, with a 6-bit scale and offset for every 32.
    Q4K,
    /// 256 codes of 5 bits, with a 6-bit scale and offset for every 32.
    Q5K,
    /// 256 codes of 6 bits, with an 8-bit scale for every 16.
    Q6K,
}

impl BlockFormat {
    /// Every format.
    pub const ALL: &[Self] = &[
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
    ];

    /// The lower-case name, such as `q4_k`.
    pub fn name(self) -> &'static str {
        ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"][self as usize]
    }

    /// The elements in one block.
    pub const fn block_len(self) -> usize {
        if matches!(self, Self::Q4K | Self::Q5K | Self::Q6K) { 8 * RUN } else { RUN }
    }

    /// The bytes in one block.
    pub const fn block_bytes(self) -> usize {
        [34, 18, 20, 22, 24, 144, 176, 210][self as usize]
    }

    /// The highest code.
    #[cfg(feature = "gpu")]
    pub(crate) const fn top_code(self) -> usize {
        [255, 15, 15, 31, 31, 15, 31, 63][self as usize]
    }
}

impl fmt::Display for BlockFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for BlockFormat {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|it| it.name().eq_ignore_ascii_case(text.trim()));
        found.copied().ok_or_else(|| {
            Error::invalid("quantize", format!("{text:?} is no block format, such as q8_0 or q4_0"))
        })
    }
}
