//! The codes of the formats that look their values up.

use super::{BlockFormat, RUN, decode::bytes, grids};

/// What each nibble of IQ4 stands for. 128 is zero.
pub(crate) const IQ4_CODES: [u8; 16] =
    [1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241];
/// Twice each float of 4 bits. 16 is zero.
pub(crate) const MXFP4_CODES: [u8; 16] =
    [16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4];

/// A factor that puts a number into each byte of a word.
const EACH: u32 = 0x0101_0101;

/// The eighth sign makes the number of minuses even.
#[inline(always)]
fn with_eighth(signs: u32) -> u32 {
    signs & 127 | ((signs & 127).count_ones() & 1) << 7
}

/// Four codes, which lie below `zero` where the bits of `signs` say so.
#[inline(always)]
fn signed(magnitudes: u32, signs: u32, zero: u32) -> u32 {
    let is_negative = (((signs & 15) * 0x0020_4081) & EACH) * 255;
    zero * EACH + magnitudes - 2 * (magnitudes & is_negative)
}

impl BlockFormat {
    /// Its code book, if it has one.
    #[inline(always)]
    pub(crate) fn grid(self) -> &'static [u16] {
        match self {
            Self::Iq2Xxs => &grids::IQ2_XXS,
            Self::Iq2Xs => &grids::IQ2_XS,
            Self::Iq2S => &grids::IQ2_S,
            Self::Iq3Xxs => &grids::IQ3_XXS,
            Self::Iq3S => &grids::IQ3_S,
            _ => &[],
        }
    }

    /// The entry that has the magnitudes of a quad, and the signs of its group of eight.
    #[inline(always)]
    fn entry_and_signs(self, block: &[u8], run: usize, quad: usize) -> (u32, u32) {
        let (group, byte) = (quad / 2, |at: usize| u32::from(block[at]));
        let sevens = |at| with_eighth(u32::from_le_bytes(*bytes(block, at)) >> (7 * group));
        match self {
            Self::Iq2Xxs => (byte(2 + 8 * run + group), sevens(6 + 8 * run)),
            Self::Iq2Xs => {
                let both = u32::from(u16::from_le_bytes(*bytes(block, 2 + 8 * run + 2 * group)));
                (both & 511, with_eighth(both >> 9))
            }
            Self::Iq2S => {
                let high = byte(66 + run) >> (2 * group) & 3;
                (byte(2 + 4 * run + group) | high << 8, byte(34 + 4 * run + group))
            }
            Self::Iq3Xxs => (byte(2 + 8 * run + quad), sevens(66 + 4 * run)),
            _ => {
                let high = byte(66 + run) >> quad & 1;
                (byte(2 + 8 * run + quad) | high << 8, byte(74 + 4 * run + group))
            }
        }
    }

    /// The codes of one run, in a format that has a [`grid`](Self::grid). A page has one copy of this for all.
    #[cfg_attr(target_arch = "wasm32", inline(never))]
    #[cfg_attr(not(target_arch = "wasm32"), inline(always))]
    pub(crate) fn codes_from_grid(self, block: &[u8], run: usize) -> [u8; RUN] {
        let mut quads = [0; RUN / 4];
        for (quad, codes) in quads.iter_mut().enumerate() {
            let (entry, signs) = self.entry_and_signs(block, run, quad);
            let (entry, signs) = (u32::from(self.grid()[entry as usize]), signs >> (quad % 2 * 4));
            let pairs = entry >> (quad % 2 * 8) & 255;
            let pairs = (pairs | pairs << 6 | pairs << 12 | pairs << 18) & (3 * EACH);
            let nibbles = (entry | entry << 8) & 0x00ff_00ff;
            let nibbles = (nibbles | nibbles << 4) & (7 * EACH);
            *codes = match self {
                // The levels are 1, 3 .. 15.
                Self::Iq3S => signed(2 * nibbles + EACH, signs, 16),
                // 4, 12 .. 52, and 62.
                Self::Iq3Xxs => {
                    signed(8 * nibbles + 4 * EACH + ((nibbles + EACH) >> 2 & (2 * EACH)), signs, 64)
                }
                // 8, 25 and 43.
                _ => signed(17 * pairs + 8 * EACH + (pairs >> 1 & EACH), signs, 64),
            };
        }
        bytemuck::cast(quads)
    }
}
