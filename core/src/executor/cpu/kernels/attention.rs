//! Attention with a running softmax over tiles of keys.

use super::{Machine, Writer, for_ranges, pieces};
use crate::{
    base::function::math::exp,
    executor::cpu::{
        access::Run,
        hooks::Reader,
        products::{add_scaled, dot},
        simd::{Float, fold, for_float, vectorised},
    },
    ir::program::{Attention, AttentionMerge, Epilogue, Heads},
};

const TILE_KEYS: usize = 128;
/// Stands in for minus infinity, as in the GPU's kernels, so that differences are never NaN.
const LOWEST: f32 = -3.0e38;

pub(super) fn run(attention: &Attention, epilogue: &Epilogue, machine: &Machine<'_>) {
    for_float!(attention.key.start.dtype, attend(attention, epilogue, machine));
}

fn attend<T: Float>(attention: &Attention, epilogue: &Epilogue, machine: &Machine<'_>) {
    let &Attention { tokens, key_heads, heads_per_key, head_size, part_size, .. } = attention;
    let scale = f32::from_bits(machine.word(attention.scale));
    let [position, window] =
        [attention.position, attention.window].map(|it| machine.word(it) as usize);
    let (parts, width) = (attention.parts(), attention.result_width());
    let cost = part_size.min(position + tokens) * head_size;

    for_ranges(attention.queries() * parts, cost, &|tasks| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &attention.query), Writer::new(machine, epilogue));
        let (mut query, mut result) = (vec![0f32; head_size], vec![0f32; width]);
        let mut scores = [0f32; TILE_KEYS];
        for task in tasks {
            let (index, part) = (task / parts, task % parts);
            let (token, key_head) =
                (index / heads_per_key / key_heads, index / heads_per_key % key_heads);
            let rows = |heads: &Heads| {
                let address =
                    machine.address(&heads.start.view, token / tokens * key_heads + key_head);
                (machine.region(heads.start.buffer), Run { address, stride: heads.stride })
            };
            let ((keys, key_rows), (values, value_rows)) =
                (rows(&attention.key), rows(&attention.value));
            let end = attention.keys.min(position + token % tokens + 1);
            let visible =
                end.saturating_sub(window).max(part * part_size)..end.min((part + 1) * part_size);

            reader.read(index * head_size, &mut query);
            let (sums, log_total) = result.split_at_mut(head_size);
            sums.fill(0.0);
            vectorised(
                #[inline(always)]
                || {
                    let (mut highest, mut total) = (LOWEST, 0f32);
                    for tile in pieces(visible, TILE_KEYS) {
                        let scores = &mut scores[..tile.len()];
                        for (score, key) in scores.iter_mut().zip(tile.clone()) {
                            *score =
                                scale * dot(&query, keys.slice::<T>(key_rows.at(key), head_size));
                        }
                        let before = highest;
                        highest = fold(scores, highest, f32::max);
                        let decay = exp(before - highest);
                        scores.iter_mut().for_each(|score| *score = exp(*score - highest));
                        total = total * decay + fold(scores, 0.0, |a, b| a + b);
                        sums.iter_mut().for_each(|sum| *sum *= decay);
                        for (&weight, key) in scores.iter().zip(tile) {
                            add_scaled(
                                sums,
                                weight,
                                values.slice::<T>(value_rows.at(key), head_size),
                            );
                        }
                    }
                    // The total is at least 1 if any key was seen, and otherwise the sums are 0.
                    let total = total.max(1.0);
                    sums.iter_mut().for_each(|sum| *sum /= total);
                    log_total.fill(highest + total.ln());
                },
            );
            writer.write(task * width, &result);
        }
    });
}

pub(super) fn merge(merge: &AttentionMerge, epilogue: &Epilogue, machine: &Machine<'_>) {
    let (head_size, width) = (merge.head_size, merge.head_size + 1);
    for_ranges(merge.count / head_size, merge.parts * width, &|queries| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &merge.input), Writer::new(machine, epilogue));
        let (mut parts, mut sums) = (vec![0f32; merge.parts * width], vec![0f32; head_size]);
        for query in queries {
            reader.read(query * parts.len(), &mut parts);
            let highest = parts.chunks(width).map(|part| part[head_size]).fold(LOWEST, f32::max);
            let weight = |part: &[f32]| exp(part[head_size] - highest);
            let total: f32 = parts.chunks(width).map(weight).sum();
            sums.fill(0.0);
            parts.chunks(width).for_each(|part| add_scaled(&mut sums, weight(part) / total, part));
            writer.write(query * head_size, &sums);
        }
    });
}
