//! Reads blocks on the host. The files in `shaders/wgsl/blocks` describe the layouts.

use std::{array::from_fn, sync::LazyLock};

use half::f16;

use super::{BlockFormat, RUN};

/// One run. Scales and offsets are those of its two halves.
pub(crate) struct Decoded {
    pub codes: [u8; RUN],
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

/// Every f16. Looking a scale up is quicker than converting it without the instruction for that.
pub(crate) type Halves = [f32; 1 << 16];

impl Decoded {
    #[inline(always)]
    pub fn value(&self, at: usize) -> f32 {
        self.scales[at / 16] * f32::from(self.codes[at]) + self.offsets[at / 16]
    }
}

#[inline(always)]
pub(crate) fn bytes<const N: usize>(block: &[u8], at: usize) -> &[u8; N] {
    block[at..].first_chunk().expect("it lies in the block")
}

/// Each bit of a byte, as bit 4 of a byte of its own.
static SPREAD: [[u8; 8]; 256] = {
    let (mut table, mut at) = ([[0; 8]; 256], 0);
    while at < 256 * 8 {
        table[at / 8][at % 8] = (((at / 8) >> (at % 8) & 1) << 4) as u8;
        at += 1;
    }
    table
};

/// The low nibbles of 16 bytes and then the high ones, each under its bit of `fifth_bits`.
#[inline(always)]
fn nibbles(packed: &[u8; 16], fifth_bits: u32) -> [u8; RUN] {
    let mut codes = [0; RUN];
    for at in 0..16 {
        (codes[at], codes[at + 16]) = (packed[at] & 15, packed[at] >> 4);
    }
    let fifths: [u8; RUN] =
        bytemuck::cast(fifth_bits.to_le_bytes().map(|it| SPREAD[usize::from(it)]));
    from_fn(|at| codes[at] | fifths[at])
}

/// The code of a run's scale (0) or offset (1) in a block of Q4_K or Q5_K.
#[inline(always)]
fn six_bits(block: &[u8], run: usize, which: usize) -> f32 {
    let own = block[4 + 4 * which + run % 4];
    let late = (block[12 + run % 4] >> (4 * which) & 15) | (own >> 6) << 4;
    f32::from(if run < 4 { own & 63 } else { late })
}

impl BlockFormat {
    pub(crate) fn halves() -> &'static Halves {
        static ALL: LazyLock<Vec<f32>> =
            LazyLock::new(|| (0..=u16::MAX).map(|it| f16::from_bits(it).to_f32()).collect());
        ALL.first_chunk().expect("it has every value")
    }

    /// The scales and the offsets of run number `run` of one block.
    #[inline(always)]
    pub(crate) fn scaling(self, block: &[u8], run: usize, halves: &Halves) -> [[f32; 2]; 2] {
        let float = |at| halves[usize::from(u16::from_le_bytes(*bytes(block, at)))];
        let (scale, offset) = match self {
            Self::Q8_0 => (float(0), -128.0 * float(0)),
            Self::Q4_0 => (float(0), -8.0 * float(0)),
            Self::Q5_0 => (float(0), -16.0 * float(0)),
            Self::Q4_1 | Self::Q5_1 => (float(0), float(2)),
            Self::Q4K | Self::Q5K => {
                (float(0) * six_bits(block, run, 0), -(float(2) * six_bits(block, run, 1)))
            }
            Self::Q6K => {
                let scale =
                    |half: usize| float(208) * f32::from(block[192 + 2 * run + half].cast_signed());
                return [[scale(0), scale(1)], [-32.0 * scale(0), -32.0 * scale(1)]];
            }
        };
        [[scale; 2], [offset; 2]]
    }

    /// Run number `run` of one block.
    #[inline(always)]
    pub(crate) fn decode(self, block: &[u8], run: usize, halves: &Halves) -> Decoded {
        let word = |at| u32::from_le_bytes(*bytes(block, at));
        let codes = match self {
            Self::Q8_0 => bytes(block, 2).map(|it| it ^ 0x80),
            Self::Q4_0 => nibbles(bytes(block, 2), 0),
            Self::Q4_1 => nibbles(bytes(block, 4), 0),
            Self::Q5_0 => nibbles(bytes(block, 6), word(2)),
            Self::Q5_1 => nibbles(bytes(block, 8), word(4)),
            Self::Q4K | Self::Q5K => {
                let has_fifth = self == Self::Q5K;
                let low: &[u8; RUN] = bytes(block, if has_fifth { 48 } else { 16 } + run / 2 * RUN);
                let high: &[u8; RUN] = bytes(block, 16);
                from_fn(|at| {
                    (low[at] >> (run % 2 * 4) & 15) | (high[at] >> run & u8::from(has_fifth)) << 4
                })
            }
            Self::Q6K => {
                let low: &[u8; RUN] = bytes(block, run / 4 * 64 + run % 2 * RUN);
                let high: &[u8; RUN] = bytes(block, 128 + run / 4 * RUN);
                from_fn(|at| {
                    (low[at] >> (run / 2 % 2 * 4) & 15) | (high[at] >> (run % 4 * 2) & 3) << 4
                })
            }
        };
        let [scales, offsets] = self.scaling(block, run, halves);
        Decoded { codes, scales, offsets }
    }
}

/// Runs `$body` with `$format` as a constant, so that its loops are compiled for that format alone.
macro_rules! for_format {
    ($value:expr, |$format:ident| $body:expr) => {
        for_format!($value, $format, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K)
    };
    ($value:expr, $format:ident, $body:expr, $($name:ident)*) => {
        match $value {
            $($crate::BlockFormat::$name => {
                const $format: $crate::BlockFormat = $crate::BlockFormat::$name;
                $body
            })*
        }
    };
}
pub(crate) use for_format;
