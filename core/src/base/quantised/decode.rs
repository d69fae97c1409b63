//! Reads blocks on the host. The files in `shaders/wgsl/blocks` describe the layouts.

use std::{array::from_fn, sync::LazyLock};

use half::f16;

use super::{
    BlockFormat, RUN,
    code_books::{IQ4_CODES, MXFP4_CODES},
};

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

#[cfg_attr(target_arch = "wasm32", inline(never))]
#[cfg_attr(not(target_arch = "wasm32"), inline(always))]
fn looked_up(packed: &[u8; 16], table: &[u8; 16]) -> [u8; RUN] {
    nibbles(packed, 0).map(|it| table[usize::from(it & 15)])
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
        let first = self.scaling_of_half(block, run, 0, halves);
        let second =
            if self.has_halves() { self.scaling_of_half(block, run, 1, halves) } else { first };
        [[first.0, second.0], [first.1, second.1]]
    }

    #[inline(always)]
    fn scaling_of_half(self, block: &[u8], run: usize, half: usize, halves: &Halves) -> (f32, f32) {
        let float = |at| halves[usize::from(u16::from_le_bytes(*bytes(block, at)))];
        let nibble = |at: usize, which: usize| block[at] >> (4 * which) & 15;
        let odd = |at, which| float(0) * f32::from(2 * nibble(at, which) + 1);
        let (scale, zero) = match self {
            Self::Q4_1 | Self::Q5_1 => return (float(0), float(2)),
            Self::Q4K | Self::Q5K => {
                return (float(0) * six_bits(block, run, 0), -(float(2) * six_bits(block, run, 1)));
            }
            Self::Q2K => {
                let code = |which| f32::from(nibble(2 * run + half, which));
                return (float(80) * code(0), -(float(82) * code(1)));
            }
            Self::Q8_0 | Self::Iq4Nl => (float(0), 128.0),
            Self::Q4_0 => (float(0), 8.0),
            Self::Q5_0 => (float(0), 16.0),
            Self::Q6K => (float(208) * f32::from(block[192 + 2 * run + half].cast_signed()), 32.0),
            Self::Q3K => {
                let at = 2 * run + half;
                let code =
                    nibble(96 + at % 8, at / 8) | (block[104 + at % 4] >> (at / 4 * 2) & 3) << 4;
                (float(108) * (f32::from(code) - 32.0), 4.0)
            }
            Self::Iq4Xs => {
                let code =
                    nibble(4 + run / 2, run % 2) | (block[2 + run / 4] >> (run % 4 * 2) & 3) << 4;
                (float(0) * (f32::from(code) - 32.0), 128.0)
            }
            Self::Iq3S => (odd(106 + run / 2, run % 2), 16.0),
            Self::Iq3Xxs => (odd(69 + 4 * run, 1) / 4.0, 64.0),
            Self::Iq2S => (odd(74 + run, half) / 8.0, 64.0),
            Self::Iq2Xs => (odd(66 + run, half) / 8.0, 64.0),
            Self::Iq2Xxs => (odd(9 + 8 * run, 1) / 8.0, 64.0),
            // The codes are doubled. The least powers are subnormal.
            Self::Mxfp4 => match u32::from(block[0]) {
                exponent @ 0..2 => (f32::from_bits(1 << 21 << exponent), 16.0),
                exponent => (f32::from_bits((exponent - 1) << 23), 16.0),
            },
        };
        (scale, -zero * scale)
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
            Self::Q2K => bytes(block, 16 + run / 4 * RUN).map(|it| it >> (run % 4 * 2) & 3),
            Self::Q3K => {
                let (low, high): (&[u8; RUN], &[u8; RUN]) =
                    (bytes(block, 32 + run / 4 * RUN), bytes(block, 0));
                from_fn(|at| (low[at] >> (run % 4 * 2) & 3) | (high[at] >> run & 1) << 2)
            }
            Self::Iq4Nl => looked_up(bytes(block, 2), &IQ4_CODES),
            Self::Iq4Xs => looked_up(bytes(block, 8 + 16 * run), &IQ4_CODES),
            Self::Mxfp4 => looked_up(bytes(block, 1), &MXFP4_CODES),
            Self::Iq3S | Self::Iq3Xxs | Self::Iq2S | Self::Iq2Xs | Self::Iq2Xxs => {
                self.codes_from_grid(block, run)
            }
        };
        let [scales, offsets] = self.scaling(block, run, halves);
        Decoded { codes, scales, offsets }
    }
}

/// Runs `$body` with `$format` as a constant, so that its loops are compiled for that format alone.
macro_rules! for_format {
    ($value:expr, |$format:ident| $body:expr) => {
        for_format!($value, $format, $body, Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4K Q5K Q6K
            Q2K Q3K Iq4Nl Iq4Xs Iq3S Iq3Xxs Iq2S Iq2Xs Iq2Xxs Mxfp4)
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
