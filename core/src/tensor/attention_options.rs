//! The settings of attention.

use super::Tensor;

/// The settings of [`Tensor::scaled_dot_product_attention`]. By default every query sees every key.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct AttentionOptions {
    pub(super) scale: Option<f32>,
    pub(super) position: Option<usize>,
    /// It takes the place of `position`.
    pub(super) held_position: Option<Tensor>,
    pub(super) window: Option<usize>,
    pub(super) mask: Option<Tensor>,
    pub(super) dropout: f64,
    pub(super) soft_cap: Option<f32>,
    pub(super) sinks: Option<Tensor>,
}

impl AttentionOptions {
    /// Query `t` sees the keys up to `t`, as with PyTorch's `is_causal`.
    pub fn causal() -> Self {
        Self::causal_from(0)
    }

    /// Query `t` sees the keys up to `position + t`, as when decoding with a cache. `position` is
    /// a run-time value, so a new one compiles nothing.
    pub fn causal_from(position: usize) -> Self {
        Self { position: Some(position), ..Self::default() }
    }

    /// Like [`causal_from`](Self::causal_from), for a position that a 0-d tensor of integers holds.
    /// The queries must lie among the keys. If the position is a scalar of a
    /// [compiled](crate::Compiled::call_with) function this is just as fast. Otherwise it is a mask.
    pub fn causal_at(position: &Tensor) -> Self {
        Self { held_position: Some(position.clone()), ..Self::causal() }
    }

    /// Limits a causal query to the last `window` of its keys.
    pub fn window(self, window: impl Into<Option<usize>>) -> Self {
        Self { window: window.into(), ..self }
    }

    /// A bool mask is true where a query may see a key, and a float one is added to the scores. It
    /// broadcasts to [batch.., heads, queries, keys]. A query that sees no key gives zeros.
    pub fn mask(self, mask: &Tensor) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// The probability with which each attention weight is dropped.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Bends each scaled score to `cap * tanh(score / cap)`, before any mask is added.
    pub fn soft_cap(self, cap: impl Into<Option<f32>>) -> Self {
        Self { soft_cap: cap.into(), ..self }
    }

    /// For each head, the score of one more key, which every query sees and whose value is zero.
    pub fn sinks(self, sinks: &Tensor) -> Self {
        Self { sinks: Some(sinks.clone()), ..self }
    }

    /// What scores are multiplied by, in place of `1 / sqrt(head size)`.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}
