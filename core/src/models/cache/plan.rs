//! Which tensors a model's cache has.

use std::ops::Range;

use crate::{Result, models::Remembered, require};

/// The three kinds of tensor in a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// The keys and values of all tokens.
    Whole,
    /// Those of the latest.
    Window,
    /// What a recurrent block has made of all tokens.
    State,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Whole, Self::Window, Self::State];
}

/// One tensor.
#[derive(Debug, PartialEq, Eq)]
pub struct Part {
    pub block: usize,
    pub lane: Lane,
    /// That of one key, or of one sequence's state.
    pub shape: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub blocks: Vec<Remembered>,
    /// In the order of their blocks.
    pub parts: Vec<Part>,
    /// The longest of any block, which all with a window keep.
    pub window: Option<usize>,
    /// In a sequence that is longer than this, all keys are other ones.
    pub switch: Option<usize>,
}

impl Plan {
    pub fn new(blocks: Vec<Remembered>, switch: Option<usize>) -> Result<Self> {
        let (mut parts, mut longest) = (Vec::new(), None);
        for (block, remembered) in blocks.iter().enumerate() {
            match remembered {
                &Remembered::Keys { heads, size, window } => {
                    require!(window != Some(0), "config.json", "a sliding_window must be positive");
                    let lane = if window.is_some() { Lane::Window } else { Lane::Whole };
                    parts.push(Part { block, lane, shape: vec![heads, size] });
                    longest = longest.max(window);
                }
                &Remembered::KeysOf(other) => {
                    let has_keys =
                        matches!(blocks[..block].get(other), Some(Remembered::Keys { .. }));
                    require!(
                        has_keys,
                        "load",
                        "block {block} takes the keys of {other}, which is no earlier block that has any"
                    );
                }
                Remembered::State(shapes) => {
                    parts.extend(shapes.iter().map(|it| Part {
                        block,
                        lane: Lane::State,
                        shape: it.clone(),
                    }));
                }
            }
        }
        Ok(Self { blocks, parts, window: longest, switch })
    }

    pub fn parts_of(&self, block: usize) -> Range<usize> {
        self.parts.partition_point(|it| it.block < block)
            ..self.parts.partition_point(|it| it.block <= block)
    }

    pub fn has(&self, lane: Lane) -> bool {
        self.parts.iter().any(|it| it.lane == lane)
    }

    /// The lanes that it has.
    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        Lane::ALL.into_iter().filter(|&it| self.has(it))
    }

    /// Whether a cache may be unable to go back to an earlier token.
    pub fn is_forgetful(&self) -> bool {
        self.window.is_some() || self.switch.is_some() || self.has(Lane::State)
    }

    /// The first token that a window still needs, after so many.
    pub fn window_start(&self, len: usize) -> usize {
        self.window.map_or(0, |it| len.saturating_sub(it - 1))
    }

    pub fn is_long(&self, len: usize) -> bool {
        self.switch.is_some_and(|it| len > it)
    }
}
