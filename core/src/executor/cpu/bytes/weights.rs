//! Reads the codes of blocks into registers. The files in `shaders/wgsl/blocks` describe the layouts.

use super::vector::{Codes, RunVector};
use crate::{
    BlockFormat::{self, *},
    base::quantised::{Halves, IQ4_CODES, MXFP4_CODES, RUN, bytes},
};

/// Lines of whole blocks.
#[derive(Clone, Copy)]
pub(in crate::executor::cpu) struct Lines<'a> {
    pub format: BlockFormat,
    /// From the start of the first line to the end of the last.
    pub bytes: &'a [u8],
    /// The bytes from one line to the next.
    pub pitch: usize,
    pub count: usize,
    /// In each line.
    pub runs: usize,
}

/// One run. Its values are `scale * code + offset`, with a scale and an offset for each half.
pub(super) struct Weights<V> {
    pub codes: V,
    pub scales: [f32; 2],
    pub offsets: [f32; 2],
}

impl BlockFormat {
    pub(super) const fn codes(self) -> Codes {
        match self.top_code() {
            0..16 => Codes::Below16,
            16..64 => Codes::Below64,
            _ => Codes::Whole,
        }
    }

    /// Codes of eight bits are made signed where they must be, which takes the place of their offset.
    pub(super) const fn has_offsets<V: RunVector>(self) -> bool {
        V::HAS_UNSIGNED_BYTES || self.top_code() < 128
    }

    /// Run number `run` of one block.
    #[inline(always)]
    pub(super) fn weights<V: RunVector>(
        self,
        block: &[u8],
        run: usize,
        halves: &Halves,
    ) -> Weights<V> {
        let codes = match self {
            Q8_0 if V::HAS_UNSIGNED_BYTES => V::load(&block[2..]).xor(V::splat(0x8080_8080)),
            Q8_0 => V::load(&block[2..]),
            Q4_0 => V::nibbles(bytes(block, 2)),
            Q4_1 => V::nibbles(bytes(block, 4)),
            Q5_0 => {
                V::nibbles(bytes(block, 6)).xor(V::fifth_bits(u32::from_le_bytes(*bytes(block, 2))))
            }
            Q5_1 => {
                V::nibbles(bytes(block, 8)).xor(V::fifth_bits(u32::from_le_bytes(*bytes(block, 4))))
            }
            Q4K => V::load(&block[16 + run / 2 * RUN..]).field(run % 2 * 4, 4, 0),
            Q5K => {
                let low = V::load(&block[48 + run / 2 * RUN..]).field(run % 2 * 4, 4, 0);
                low.xor(V::load(&block[16..]).field(run, 1, 4))
            }
            Q6K => {
                let low =
                    V::load(&block[run / 4 * 64 + run % 2 * RUN..]).field(run / 2 % 2 * 4, 4, 0);
                low.xor(V::load(&block[128 + run / 4 * RUN..]).field(run % 4 * 2, 2, 4))
            }
            Q2K => V::load(&block[16 + run / 4 * RUN..]).field(run % 4 * 2, 2, 0),
            Q3K => {
                let low = V::load(&block[32 + run / 4 * RUN..]).field(run % 4 * 2, 2, 0);
                low.xor(V::load(block).field(run, 1, 2))
            }
            Iq4Nl | Iq4Xs => {
                let packed = bytes(block, if self == Iq4Nl { 2 } else { 8 + 16 * run });
                let signs = if V::HAS_UNSIGNED_BYTES { 0 } else { 0x8080_8080 };
                V::nibbles(packed).looked_up(IQ4_CODES).xor(V::splat(signs))
            }
            Mxfp4 => V::nibbles(bytes(block, 1)).looked_up(MXFP4_CODES),
            Iq3S | Iq3Xxs | Iq2S | Iq2Xs | Iq2Xxs => V::load(&self.codes_from_grid(block, run)),
        };
        let [scales, offsets] = self.scaling(block, run, halves);
        Weights { codes, scales, offsets }
    }
}
