//! Products with quantised weights, in bytes. Activations are rounded to signed bytes, with a scale
//! for each run, so that one instruction multiplies many pairs.

#[cfg(target_arch = "aarch64")]
#[path = "neon.rs"]
mod instructions;
#[cfg(target_arch = "x86_64")]
#[path = "x86.rs"]
mod instructions;
mod products;
mod rounded;
#[cfg(test)]
mod tests;
mod vector;
mod weights;

use std::sync::LazyLock;

pub(super) use self::{rounded::Rounded, weights::Lines};

/// Rows of rounded activations by some lines of weights.
pub(super) struct Product<'a> {
    /// [rows, runs]
    pub left: &'a [Rounded],
    pub right: Lines<'a>,
    /// [rows, lines]
    pub results: &'a mut [f32],
    pub scratch: &'a mut Vec<u32>,
}

/// Computes a product. There is one for each set of instructions, and only if the processor has it.
pub(super) type Multiplier = fn(Product<'_>);

/// The fastest on this processor.
pub(super) fn multiplier() -> Option<Multiplier> {
    static FASTEST: LazyLock<Option<Multiplier>> =
        LazyLock::new(|| instructions::multipliers().first().copied());
    *FASTEST
}
