//! The forms that attention takes.

use crate::MatmulPrecision;

/// What the score of a key is mixed with, to decide whether dropout keeps it. `parts/attention_extras.wgsl` has the steps.
pub(crate) const DROPOUT_FACTORS: [u32; 3] = [0x9e37_79b1, 0x85eb_ca6b, 0xc2b2_ae35];

/// The optional operands of attention, which follow the others in this order. Each has a row for every query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Extras<T> {
    /// For each key, whether it is seen, or a float to add to its score.
    pub mask: Option<T>,
    /// Two words, from which dropout draws.
    pub seeds: Option<T>,
    /// The score of one more key, whose value is zero.
    pub sinks: Option<T>,
    /// The page that holds each run of keys. All rows of a batch are the same, as they are for `positions`.
    pub pages: Option<T>,
    /// It is added to the position of the first token.
    pub positions: Option<T>,
}

impl<T> Extras<T> {
    pub const NONE: Self =
        Self { mask: None, seeds: None, sinks: None, pages: None, positions: None };

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        [&self.mask, &self.seeds, &self.sinks, &self.pages, &self.positions].into_iter().flatten()
    }

    /// The same ones, with these values in their order.
    pub fn filled<U>(&self, values: impl IntoIterator<Item = U>) -> Extras<U> {
        let mut values = values.into_iter();
        let mut next = |it: &Option<T>| it.as_ref().and_then(|_| values.next());
        Extras {
            mask: next(&self.mask),
            seeds: next(&self.seeds),
            sinks: next(&self.sinks),
            pages: next(&self.pages),
            positions: next(&self.positions),
        }
    }

    pub fn kinds(&self) -> Extras<()> {
        self.filled(std::iter::repeat(()))
    }
}

/// Queries [batch, tokens, heads, size] on keys and values [batch, keys, key heads, size], and extras
/// [batch, tokens, heads, any]. Keys in pages have one batch for all.
///
/// Arguments: the scale, the position of the first token, the window, and then those of [`Adjustments`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionForm {
    /// A part of the queries starts so many tokens past the position.
    pub skipped: usize,
    pub precision: MatmulPrecision,
    pub extras: Extras<()>,
    pub is_capped: bool,
    pub page_len: usize,
}

/// The run-time values of a soft cap and of dropout.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Adjustments<T> {
    pub cap: Option<T>,
    /// A draw of 24 bits that is below this drops its weight.
    pub threshold: T,
    /// What the other weights are multiplied by.
    pub gain: T,
}

/// One of the four passes of attention's gradient. `parts/attention_backward.wgsl` describes the operands, which
/// start with the dimensions [batch, key heads]. Extras go on with [heads for each, tokens, any].
///
/// Arguments: those of [`Adjustments`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionPass {
    pub number: usize,
    /// These sizes are those of one key head.
    pub queries: usize,
    pub tokens: usize,
    pub keys: usize,
    pub head_size: usize,
    pub position: usize,
    pub window: usize,
    /// The rows are f16, and padded for the matrix units.
    pub is_narrowed: bool,
    pub extras: Extras<()>,
    pub is_capped: bool,
}

impl AttentionPass {
    /// The rows that hold so many queries or keys.
    pub fn padded(&self, rows: usize) -> usize {
        if self.is_narrowed { rows.next_multiple_of(64) } else { rows }
    }

    /// The rows and the width of one key head's result.
    pub fn result(&self) -> [usize; 2] {
        match self.number {
            0 => [self.queries, 2],
            1 => [self.queries, self.head_size],
            _ => [self.keys, self.head_size],
        }
    }
}
