//! The block formats of GGUF files.
//!
//! Every format is read as *runs* of 32 elements. Each element is an unsigned code, and its value is
//! `scale * code + offset`, with one scale and one offset for each half of the run. The products are
//! exact in f32, so every device gets the same values.

mod code_books;
mod decode;
mod grids;

use std::{fmt, str::FromStr};

pub(crate) use decode::{Decoded, for_format};
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use {
    code_books::{IQ4_CODES, MXFP4_CODES},
    decode::{Halves, bytes},
};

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
    /// 256 codes of 2 bits, with a 4-bit scale and offset for every 16.
    Q2K,
    /// 256 codes of 3 bits, with a 6-bit scale for every 16.
    Q3K,
    /// 32 codes of 4 bits for uneven levels, and a scale.
    Iq4Nl,
    /// 256 such codes, with a 6-bit scale for every 32.
    Iq4Xs,
    /// 256 values in groups of four from a code book of 512, with a 4-bit scale for every 32.
    Iq3S,
    /// The same with a code book of 256.
    Iq3Xxs,
    /// 256 values in groups of eight from a code book of 1,024, with a 4-bit scale for every 16.
    Iq2S,
    /// The same with a code book of 512.
    Iq2Xs,
    /// The same with a code book of 256, and a scale for every 32.
    Iq2Xxs,
    /// 32 floats of 4 bits, and a power of two.
    Mxfp4,
}

/// What there is to know of a format, apart from where its bits lie.
struct Facts {
    name: &'static str,
    runs: usize,
    bytes: usize,
    /// No code is higher.
    top_code: u8,
    /// Whether the halves of a run are scaled apart.
    has_halves: bool,
}

const fn facts(
    name: &'static str,
    [runs, bytes]: [usize; 2],
    top_code: u8,
    has_halves: bool,
) -> Facts {
    Facts { name, runs, bytes, top_code, has_halves }
}

/// In the order of the variants.
const FACTS: [Facts; 18] = [
    facts("q8_0", [1, 34], 255, false),
    facts("q4_0", [1, 18], 15, false),
    facts("q4_1", [1, 20], 15, false),
    facts("q5_0", [1, 22], 31, false),
    facts("q5_1", [1, 24], 31, false),
    facts("q4_k", [8, 144], 15, false),
    facts("q5_k", [8, 176], 31, false),
    facts("q6_k", [8, 210], 63, true),
    facts("q2_k", [8, 84], 3, true),
    facts("q3_k", [8, 110], 7, true),
    facts("iq4_nl", [1, 18], 255, false),
    facts("iq4_xs", [8, 136], 255, false),
    facts("iq3_s", [8, 110], 31, false),
    facts("iq3_xxs", [8, 98], 127, false),
    facts("iq2_s", [8, 82], 127, true),
    facts("iq2_xs", [8, 74], 127, true),
    facts("iq2_xxs", [8, 66], 127, false),
    facts("mxfp4", [1, 17], 31, false),
];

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
        Self::Q2K,
        Self::Q3K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Iq3S,
        Self::Iq3Xxs,
        Self::Iq2S,
        Self::Iq2Xs,
        Self::Iq2Xxs,
        Self::Mxfp4,
    ];

    #[inline(always)]
    const fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    /// The lower-case name, such as `q4_k`.
    pub fn name(self) -> &'static str {
        self.facts().name
    }

    /// The elements in one block.
    #[inline]
    pub const fn block_len(self) -> usize {
        self.facts().runs * RUN
    }

    /// The bytes in one block.
    #[inline]
    pub const fn block_bytes(self) -> usize {
        self.facts().bytes
    }

    #[inline(always)]
    pub(crate) const fn top_code(self) -> usize {
        self.facts().top_code as usize
    }

    #[inline(always)]
    pub(crate) const fn has_halves(self) -> bool {
        self.facts().has_halves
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
