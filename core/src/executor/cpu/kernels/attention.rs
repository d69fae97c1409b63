//! Flash attention. A task owns a block of the queries that share a key head, and walks one part of the keys
//! in tiles, with a running softmax.

use std::ops::Range;

use super::{Machine, Writer, attention_extras::Query, for_ranges, pieces};
use crate::{
    base::function::math::exp,
    executor::cpu::{
        access::{Run, read_run},
        hooks::Reader,
        products::{add_scaled, mix, score},
        simd::{fold, highest, prefetch, vectorised},
    },
    ir::program::{Attention, AttentionMerge, Epilogue, PART_NOTES, Rows},
};

/// A block has at most about so many queries. Its scores for a tile stay in the second-level cache.
const BLOCK_QUERIES: usize = 128;
const TILE_KEYS: usize = 256;
/// With few queries, the keys are what must stay in the cache: the first-level one.
const SHORT_TILE_KEYS: usize = 32;
/// Stands in for minus infinity, as in the GPU's kernels, so that differences are never NaN.
pub(super) const LOWEST: f32 = -3.0e38;

/// A running softmax: the highest score so far, and the total of the weights relative to that.
#[derive(Clone, Copy)]
pub(super) struct Running {
    pub highest: f32,
    pub total: f32,
}

impl Running {
    /// Turns scores into weights, and returns the factor for the sums so far.
    #[inline(always)]
    pub fn weigh(&mut self, scores: &mut [f32]) -> f32 {
        let highest = highest(scores, self.highest);
        let decay = exp(self.highest - highest);
        scores.iter_mut().for_each(|score| *score = exp(*score - highest));
        *self = Self { highest, total: self.total * decay + fold(scores, 0.0, |a, b| a + b) };
        decay
    }
}

/// A thread's memory. All but `stored` have a row for each query of a block.
#[derive(Default)]
struct Scratch {
    heads: Vec<f32>,
    /// A tile of keys or values.
    stored: Vec<f32>,
    scores: Vec<f32>,
    sums: Vec<f32>,
}

pub(super) fn run(attention: &Attention, epilogue: &Epilogue, machine: &Machine<'_>) {
    let &Attention { batches, tokens, key_heads, heads_per_key, head_size, part_size, .. } =
        attention;
    let block_tokens = tokens.div_ceil(tokens.div_ceil(BLOCK_QUERIES.div_ceil(heads_per_key)));
    let (blocks, parts) = (tokens.div_ceil(block_tokens), attention.parts());
    let cost = block_tokens * heads_per_key * head_size * part_size.min(attention.keys);
    let scale = f32::from_bits(machine.word(attention.scale));

    for_ranges(batches * blocks * parts * key_heads, cost, &|tasks| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &attention.query), Writer::new(machine, epilogue));
        let (mut scratch, mut queries, mut result) = (Scratch::default(), Vec::new(), Vec::new());
        for task in tasks {
            let (key_head, part, block) =
                (task % key_heads, task / key_heads % parts, task / key_heads / parts);
            // Early blocks see few keys and late ones many, so they alternate.
            let (batch, turn) = (block / blocks, block % blocks);
            let first_token =
                block_tokens * if turn % 2 == 0 { turn / 2 } else { blocks - 1 - turn / 2 };
            queries.clear();
            scratch.heads.clear();
            for token in first_token..tokens.min(first_token + block_tokens) {
                let first = ((batch * tokens + token) * key_heads + key_head) * heads_per_key;
                queries.extend(
                    (first..first + heads_per_key)
                        .map(|it| Query::new(attention, machine, it, token, part)),
                );
                let before = scratch.heads.len();
                scratch.heads.resize(before + heads_per_key * head_size, 0.0);
                reader.read(first * head_size, &mut scratch.heads[before..]);
            }
            vectorised(
                #[inline(always)]
                || scratch.heads.iter_mut().for_each(|it| *it *= scale),
            );
            attend(attention, machine, batch * key_heads + key_head, &mut queries, &mut scratch);
            for (query, sums) in queries.iter_mut().zip(scratch.sums.chunks(head_size)) {
                let factor = query.finish(part);
                // The total is at least 1 if any key was seen, and otherwise the sums are 0.
                let Running { highest, total } = query.running;
                result.clear();
                result.extend(sums.iter().map(|sum| sum * factor / total.max(1.0)));
                result.extend([highest, total]);
                let width = attention.result_width();
                writer.write((query.index * parts + part) * width, &result[..width]);
            }
        }
    });
}

/// Leaves the weighted sums in `scratch`. `key_head` counts through the batches too.
fn attend(
    attention: &Attention,
    machine: &Machine<'_>,
    key_head: usize,
    queries: &mut [Query<'_>],
    scratch: &mut Scratch,
) {
    let (Scratch { heads, stored, scores, sums }, size) = (scratch, attention.head_size);
    let seen = queries[0].visible.start..queries[queries.len() - 1].visible.end;
    sums.clear();
    sums.resize(heads.len(), 0.0);
    let tile_keys = if queries.len() < 16 { SHORT_TILE_KEYS } else { TILE_KEYS };
    for tile in pieces(seen, tile_keys) {
        stored.resize(tile.len() * size, 0.0);
        scores.resize(queries.len() * tile.len(), 0.0);
        load(&attention.key, machine, key_head, &queries[0], tile.clone(), stored);
        score(heads, stored, size, scores);
        vectorised(
            #[inline(always)]
            || {
                let rows = scores.chunks_mut(tile.len()).zip(sums.chunks_mut(size));
                for (query, (scores, sums)) in queries.iter_mut().zip(rows) {
                    let decay = query.weigh(tile.clone(), scores);
                    sums.iter_mut().for_each(|sum| *sum *= decay);
                }
            },
        );
        load(&attention.value, machine, key_head, &queries[0], tile.clone(), stored);
        mix(scores, stored, size, sums);
    }
}

/// Widens some keys or values of the sequence that a query belongs to.
fn load(
    rows: &Rows,
    machine: &Machine<'_>,
    key_head: usize,
    query: &Query<'_>,
    keys: Range<usize>,
    out: &mut [f32],
) {
    let (region, dtype) = (machine.region(rows.start.buffer), rows.start.dtype);
    let heads = Run { address: machine.address(&rows.start.view, key_head), stride: rows.stride };
    let size = out.len() / keys.len();
    vectorised(
        #[inline(always)]
        || {
            for (key, out) in keys.zip(bytemuck::cast_slice_mut(out).chunks_exact_mut(size)) {
                let slot = query.slot_of(key);
                let ahead =
                    region.address_of(heads.at(slot + SHORT_TILE_KEYS).wrapping_mul(dtype.size()));
                prefetch(ahead, size * dtype.size());
                read_run(region, dtype, Run { address: heads.at(slot), stride: 1 }, out);
            }
        },
    );
}

pub(super) fn merge(merge: &AttentionMerge, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (head_size, width) = (merge.head_size, merge.head_size + PART_NOTES);
    for_ranges(merge.count / head_size, merge.parts * width, &|queries| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &merge.input), Writer::new(machine, epilogue));
        let (mut parts, mut sums) = (vec![0f32; merge.parts * width], vec![0f32; head_size]);
        for query in queries {
            reader.read(query * parts.len(), &mut parts);
            let highest = parts.chunks(width).map(|part| part[head_size]).fold(LOWEST, f32::max);
            let weight = |part: &[f32]| exp(part[head_size] - highest) * part[head_size + 1];
            let total = parts.chunks(width).map(weight).sum::<f32>().max(1.0);
            sums.fill(0.0);
            parts.chunks(width).for_each(|part| add_scaled(&mut sums, weight(part) / total, part));
            writer.write(query * head_size, &sums);
        }
    });
}
