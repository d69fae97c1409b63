//! The kernels of attention.

use super::{Access, Expr, Narrowed};
use crate::ir::graph::{Adjustments, AttentionPass, Extras, Word};

/// The result for a part of the keys ends in its highest score, and the total of the weights relative to that.
/// One log for both would lose the total beside a huge score, as additive masks make.
pub(crate) const PART_NOTES: usize = 2;

/// Token `t` sees the last `window` keys up to key `position + t`.
///
/// Results are [batches, tokens, heads, parts, head_size]. With several parts, each row has [`PART_NOTES`] more.
#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub query: Expr,
    /// Present if the queries were narrowed, for the matrix units.
    pub narrowed: Option<Narrowed>,
    /// These two have a row for each of [batches, key_heads]. Its elements are heads: dense runs that start at a multiple of four.
    pub key: Rows,
    pub value: Rows,
    pub extras: Extras<Rows>,
    pub batches: usize,
    pub tokens: usize,
    pub keys: usize,
    pub key_heads: usize,
    pub heads_per_key: usize,
    pub head_size: usize,
    pub part_size: usize,
    pub page_len: usize,
    pub scale: Word,
    pub position: Word,
    pub window: Word,
    pub adjustments: Adjustments<Word>,
}

#[derive(Clone, Debug)]
pub(crate) struct Rows {
    /// Maps a row to its first element.
    pub start: Access,
    pub stride: isize,
}

/// Joins the parts that [`Attention`] made into `count` results.
#[derive(Clone, Debug)]
pub(crate) struct AttentionMerge {
    pub input: Expr,
    pub count: usize,
    pub parts: usize,
    pub head_size: usize,
}

#[derive(Clone, Debug)]
#[cfg_attr(
    any(target_arch = "wasm32", not(feature = "gpu")),
    expect(dead_code, reason = "it is for native GPUs")
)]
pub(crate) struct AttentionBackward {
    pub pass: AttentionPass,
    /// The key heads of all batches.
    pub heads: usize,
    /// They are dense.
    pub operands: Vec<Access>,
    pub extras: Extras<Rows>,
    pub adjustments: Adjustments<Word>,
}

impl Attention {
    pub fn parts(&self) -> usize {
        self.keys.div_ceil(self.part_size)
    }

    pub fn is_in_parts(&self) -> bool {
        self.parts() > 1
    }

    pub fn queries(&self) -> usize {
        self.batches * self.tokens * self.key_heads * self.heads_per_key
    }

    pub fn result_width(&self) -> usize {
        self.head_size + if self.is_in_parts() { PART_NOTES } else { 0 }
    }
}
