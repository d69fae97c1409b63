//! What one query of attention sees, and how it weighs that. `parts/attention_extras.wgsl` is the same for a GPU.

use std::ops::Range;

use super::{
    Machine,
    attention::{LOWEST, Running},
};
use crate::{
    DType,
    base::{
        IS_NATIVE, SERVES_MODELS,
        function::math::{maximum, tanh},
    },
    executor::cpu::{
        access::{Run, read_run},
        region::Region,
    },
    ir::{
        graph::{DROPOUT_FACTORS, Extras},
        program::{Attention, Rows},
    },
};

/// A mask that is finite lowers no score past this.
const LOWEST_SEEN: f32 = -1.0e38;
/// A mask is read in pieces of so many keys.
const PIECE: usize = 64;

#[derive(Clone, Copy)]
struct Row<'a> {
    region: Region<'a>,
    dtype: DType,
    run: Run,
}

impl Row<'_> {
    #[inline(always)]
    fn read(self, first: usize, out: &mut [u32]) {
        read_run(self.region, self.dtype, Run { address: self.run.at(first), ..self.run }, out);
    }

    /// For 32-bit elements.
    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        self.region.slice(self.run.at(at), 1)[0]
    }
}

pub(super) struct Query<'a> {
    pub index: usize,
    /// The keys of its part that it sees, unless they are masked. It may be empty.
    pub visible: Range<usize>,
    pub running: Running,
    attention: &'a Attention,
    machine: &'a Machine<'a>,
    extras: Extras<Row<'a>>,
}

impl<'a> Query<'a> {
    pub fn new(
        attention: &'a Attention,
        machine: &'a Machine<'a>,
        index: usize,
        token: usize,
        part: usize,
    ) -> Self {
        let row = |Rows { start, stride }: &Rows| {
            let run = Run { address: machine.address(&start.view, index), stride: *stride };
            Row { region: machine.region(start.buffer), dtype: start.dtype, run }
        };
        let extras = if SERVES_MODELS {
            attention.extras.filled(attention.extras.iter().map(row))
        } else {
            Extras::NONE
        };
        let position =
            machine.word(attention.position) + extras.positions.map_or(0, |it| it.word(0));
        let end = attention.keys.min(position as usize + token + 1);
        let first = end.saturating_sub(machine.word(attention.window) as usize);
        let visible =
            first.max(part * attention.part_size)..end.min((part + 1) * attention.part_size);
        Self {
            index,
            visible,
            running: Running { highest: LOWEST, total: 0.0 },
            attention,
            machine,
            extras,
        }
    }

    /// Where a key is stored.
    #[inline(always)]
    pub fn slot_of(&self, key: usize) -> usize {
        let len = self.attention.page_len;
        let pages = self.extras.pages.filter(|_| SERVES_MODELS);
        pages.map_or(key, |pages| pages.word(key / len) as usize * len + key % len)
    }

    /// Turns its scores for some keys into weights, and returns the factor for its sums so far.
    #[inline(always)]
    pub fn weigh(&mut self, keys: Range<usize>, all: &mut [f32]) -> f32 {
        let first = self.visible.start.clamp(keys.start, keys.end);
        let (before, rest) = all.split_at_mut(first - keys.start);
        let (scores, after) = rest.split_at_mut(self.visible.end.clamp(first, keys.end) - first);
        before.fill(0.0);
        after.fill(0.0);
        if IS_NATIVE {
            self.adjust(first, scores);
        }
        let decay = self.running.weigh(scores);
        if let Some(seeds) = self.extras.seeds.filter(|_| IS_NATIVE) {
            let (seeds, threshold) = (
                [seeds.word(0), seeds.word(1)],
                self.machine.word(self.attention.adjustments.threshold),
            );
            for (key, weight) in (first as u32..).zip(scores) {
                *weight = if draw(seeds, key) < threshold { 0.0 } else { *weight };
            }
        }
        decay
    }

    #[inline(always)]
    fn adjust(&self, first: usize, scores: &mut [f32]) {
        if let Some(cap) = self.attention.adjustments.cap {
            let cap = f32::from_bits(self.machine.word(cap));
            scores.iter_mut().for_each(|score| *score = cap * tanh(*score / cap));
        }
        let Some(mask) = self.extras.mask else { return };
        for (first, scores) in (first..).step_by(PIECE).zip(scores.chunks_mut(PIECE)) {
            let words = &mut [0; PIECE][..scores.len()];
            mask.read(first, words);
            let (hidden, added) = if mask.dtype == DType::Bool {
                (0, 0)
            } else {
                (f32::NEG_INFINITY.to_bits(), u32::MAX)
            };
            for (score, &word) in scores.iter_mut().zip(&*words) {
                let seen = maximum(*score + f32::from_bits(word & added), LOWEST_SEEN);
                *score = if word == hidden { f32::NEG_INFINITY } else { seen };
            }
        }
    }

    /// Counts its sink, and returns the factor for its sums.
    pub fn finish(&mut self, part: usize) -> f32 {
        let gain = f32::from_bits(self.machine.word(self.attention.adjustments.gain));
        match self.extras.sinks.filter(|_| IS_NATIVE && part == 0) {
            Some(sinks) => gain * self.running.weigh(&mut [f32::from_bits(sinks.word(0))]),
            None => gain,
        }
    }
}

#[inline(always)]
fn draw(seeds: [u32; 2], key: u32) -> u32 {
    let first = key.wrapping_add(seeds[0]).wrapping_mul(DROPOUT_FACTORS[0]);
    let second = (first ^ (first >> 16)).wrapping_add(seeds[1]).wrapping_mul(DROPOUT_FACTORS[1]);
    (second ^ (second >> 15)).wrapping_mul(DROPOUT_FACTORS[2]) >> 8
}
