//! Attention for many queries: a block of them at a time, as two matrix products.

use super::{Machine, Writer, for_ranges};
use crate::{
    DType,
    executor::cpu::{
        access::Run,
        hooks::Reader,
        products::multiply,
        simd::{Floats, vectorised},
    },
    ir::program::{Attention, Epilogue, Heads},
};

/// The scores of a block stay in the second-level cache, for a few thousand keys.
const BLOCK_TOKENS: usize = 32;

pub(super) fn suits(attention: &Attention) -> bool {
    let is_plain = |it: &Heads| it.start.dtype == DType::F32 && it.stride >= 0;
    (attention.tokens >= BLOCK_TOKENS / 2 && attention.parts() == 1)
        && (is_plain(&attention.key) && is_plain(&attention.value))
}

pub(super) fn run(attention: &Attention, epilogue: &Epilogue, machine: &Machine<'_>) {
    let &Attention { tokens, keys, key_heads, heads_per_key, head_size, .. } = attention;
    let scale = f32::from_bits(machine.word(attention.scale));
    let [position, window] =
        [attention.position, attention.window].map(|it| machine.word(it) as usize);
    let visible = |token: usize| {
        let end = keys.min(position + token + 1);
        end.saturating_sub(window)..end
    };
    // The heads of one token that share a key head are neighbours.
    let (blocks, width) = (tokens.div_ceil(BLOCK_TOKENS), heads_per_key * head_size);

    for_ranges(attention.batches * key_heads * blocks, BLOCK_TOKENS * width * keys, &|tasks| {
        let (mut reader, mut writer) =
            (Reader::new(machine, &attention.query), Writer::new(machine, epilogue));
        let [mut heads, mut scores] = [const { Vec::<f32>::new() }; 2];
        for (key_head, first) in tasks.map(|task| (task / blocks, task % blocks * BLOCK_TOKENS)) {
            let block = first..tokens.min(first + BLOCK_TOKENS);
            let seen = visible(block.start).start..visible(block.end - 1).end;
            let start_of = |token| {
                ((key_head / key_heads * tokens + token) * key_heads + key_head % key_heads) * width
            };
            let stored = |it: &Heads| {
                let rows =
                    Run { address: machine.address(&it.start.view, key_head), stride: it.stride };
                let span = (seen.len() - 1) * it.stride as usize + head_size;
                machine.region(it.start.buffer).slice(rows.at(seen.start), span)
            };
            let rows = block.len() * heads_per_key;
            heads.resize(rows * head_size, 0.0);
            scores.resize(rows * seen.len(), 0.0);
            block
                .clone()
                .zip(heads.chunks_mut(width))
                .for_each(|(token, out)| reader.read(start_of(token), out));

            let queries =
                Floats { values: &heads, line_stride: head_size as isize, depth_stride: 1 };
            let keys = Floats {
                values: stored(&attention.key),
                line_stride: attention.key.stride,
                depth_stride: 1,
            };
            multiply(&queries, &keys, [rows, head_size, seen.len()], &mut scores);
            for (row, scores) in scores.chunks_mut(seen.len()).enumerate() {
                let own = visible(first + row / heads_per_key);
                scores[..own.start - seen.start].fill(0.0);
                scores[own.end - seen.start..].fill(0.0);
                softmax(&mut scores[own.start - seen.start..own.end - seen.start], scale);
            }
            let weights =
                Floats { values: &scores, line_stride: seen.len() as isize, depth_stride: 1 };
            let values = Floats {
                values: stored(&attention.value),
                line_stride: 1,
                depth_stride: attention.value.stride,
            };
            multiply(&weights, &values, [rows, seen.len(), head_size], &mut heads);
            block
                .zip(heads.chunks(width))
                .for_each(|(token, mixed)| writer.write(start_of(token), mixed));
        }
    });
}

fn softmax(scores: &mut [f32], scale: f32) {
    vectorised(
        #[inline(always)]
        || {
            scores.iter_mut().for_each(|score| *score *= scale);
            super::norm::softmax(scores);
        },
    );
}
