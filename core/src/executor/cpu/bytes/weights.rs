//! Reads the codes of blocks into registers. The files in `shaders/wgsl/blocks` describe the layouts.

use super::vector::{Codes, RunVector};
use crate::{
    BlockFormat::{self, *},
    base::quantised::{Halves, RUN, bytes},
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
        match self {
            Q4_0 | Q4_1 | Q4K => Codes::Below16,
            Q5_0 | Q5_1 | Q5K | Q6K => Codes::Below64,
            Q8_0 => Codes::Whole,
        }
    }

    /// Whether the halves of a run are scaled apart.
    pub(super) const fn has_halves(self) -> bool {
        matches!(self, Q6K)
    }

    pub(super) const fn has_offsets<V: RunVector>(self) -> bool {
        V::HAS_UNSIGNED_BYTES || !matches!(self, Q8_0)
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
        };
        let [scales, offsets] = self.scaling(block, run, halves);
        Weights { codes, scales, offsets }
    }
}
