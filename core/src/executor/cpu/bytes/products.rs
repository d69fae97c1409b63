//! The two loops, for any instructions. `V` holds a run, and `W` is as wide as the processor allows.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};

use super::{
    Lines, Product, Rounded,
    vector::{RunVector, Vector},
};
use crate::{
    BlockFormat,
    base::quantised::{RUN, for_format},
    executor::cpu::simd::prefetch,
    ir::program::MAX_MATVEC_ROWS,
};

/// The words of a run's codes.
const QUADS: usize = RUN / 4;
/// A panel has a vector for each of those, and then a scale and an offset for each half of the run.
const PANEL_VECTORS: usize = QUADS + 4;
/// A panel of so many runs stays in the first-level cache. They are whole blocks in every format.
const PANEL_RUNS: usize = 16;
/// The sums of so many rows fit in registers.
const TILE_ROWS: usize = 4;
/// The processor's own prefetcher stops at the end of each page of memory.
const BYTES_AHEAD: usize = 4096;

#[inline(always)]
pub(super) fn multiply<V: RunVector, W: Vector>(product: Product<'_>) {
    for_format!(product.right.format, |FORMAT| {
        match product.left.len() <= MAX_MATVEC_ROWS * product.right.runs {
            true => line_by_line::<V>(FORMAT, product),
            false => by_panels::<V, W>(FORMAT, product),
        }
    });
}

/// For a few rows, whose cost is reading the weights. The lanes of a vector are the parts of one sum.
#[inline(always)]
fn line_by_line<V: RunVector>(format: BlockFormat, product: Product<'_>) {
    let Product { left, right, results, .. } = product;
    let (halves, codes, runs) = (BlockFormat::halves(), format.codes(), format.block_len() / RUN);
    for line in 0..right.count {
        let blocks = &right.bytes[line * right.pitch..][..right.runs / runs * format.block_bytes()];
        for (row, left) in left.chunks_exact(right.runs).enumerate() {
            let (mut sums, mut offsets) = (V::zeroed(), 0.0);
            for (block, left) in
                blocks.chunks_exact(format.block_bytes()).zip(left.chunks_exact(runs))
            {
                prefetch(block.as_ptr().wrapping_add(BYTES_AHEAD), block.len());
                for (run, left) in left.iter().enumerate() {
                    let weights = format.weights::<V>(block, run, halves);
                    let products = V::zeroed().add_products(
                        weights.codes,
                        V::load(cast_slice(&left.codes)),
                        codes,
                    );
                    let scales = match format.has_halves() {
                        true => V::halves(weights.scales),
                        false => V::splat_float(weights.scales[0]),
                    };
                    sums = sums
                        .add_product(products.sums(codes), scales.mul(V::splat_float(left.scale)));
                    let [first, second] = weights.offsets;
                    if format.has_halves() {
                        offsets += first.mul_add(left.half_sums[0], second * left.half_sums[1]);
                    } else if format.has_offsets::<V>() {
                        offsets = first.mul_add(left.sum, offsets);
                    }
                }
            }
            let [a, b, c, d, e, f, g, h]: [f32; 8] = bytemuck::cast(sums);
            results[row * right.count + line] = ((a + e) + (c + g)) + ((b + f) + (d + h)) + offsets;
        }
    }
}

/// For many rows. A *panel* is some lines that are unpacked, with one in each lane of a vector.
#[inline(always)]
fn by_panels<V: RunVector, W: Vector>(format: BlockFormat, product: Product<'_>) {
    let Product { left, right, results, scratch } = product;
    let rows = left.len() / right.runs;
    // One more vector leaves room to align them.
    scratch.resize((PANEL_RUNS * PANEL_VECTORS + 1) * W::LANES, 0);
    let panel = bytemuck::pod_align_to_mut::<u32, W>(scratch).1.as_chunks_mut::<PANEL_VECTORS>().0;
    results.fill(0.0);
    for first_line in (0..right.count).step_by(W::LANES) {
        let lines = W::LANES.min(right.count - first_line);
        for first_run in (0..right.runs).step_by(PANEL_RUNS) {
            let runs = first_run..right.runs.min(first_run + PANEL_RUNS);
            let panel = &mut panel[..runs.len()];
            unpack::<V, W>(format, right, first_line, runs.clone(), panel);
            for first_row in (0..rows).step_by(TILE_ROWS) {
                // A tile past the edge repeats the last row.
                let row =
                    |at: usize| &left[(first_row + at).min(rows - 1) * right.runs..][runs.clone()];
                let sums = tile::<V, W>(format, [row(0), row(1), row(2), row(3)], panel);
                for (row, sums) in (first_row..rows).zip(sums) {
                    let results = &mut results[row * right.count + first_line..][..lines];
                    let sums: &[f32] = cast_slice(std::slice::from_ref(&sums));
                    results.iter_mut().zip(sums).for_each(|(result, sum)| *result += sum);
                }
            }
        }
    }
}

#[inline(always)]
fn unpack<V: RunVector, W: Vector>(
    format: BlockFormat,
    right: Lines<'_>,
    first_line: usize,
    runs: Range<usize>,
    panel: &mut [[W; PANEL_VECTORS]],
) {
    let (halves, in_block) = (BlockFormat::halves(), format.block_len() / RUN);
    for group in 0..W::LANES / V::LANES {
        for (run, vectors) in runs.clone().zip(&mut *panel) {
            let (quads, scaling) = vectors.split_at_mut(QUADS);
            let (scaling, mut codes) = (cast_slice_mut::<W, f32>(scaling), [V::zeroed(); 8]);
            for (lane, codes) in (group * V::LANES..).zip(&mut codes) {
                // A panel past the edge repeats the last line.
                let line = (first_line + lane).min(right.count - 1);
                let start = line * right.pitch + run / in_block * format.block_bytes();
                let block = &right.bytes[start..start + format.block_bytes()];
                prefetch(
                    block.as_ptr().wrapping_add(W::LANES * right.pitch + run % in_block * RUN),
                    1,
                );
                let weights = format.weights::<V>(block, run % in_block, halves);
                *codes = weights.codes;
                for half in 0..1 + usize::from(format.has_halves()) {
                    scaling[2 * half * W::LANES + lane] = weights.scales[half];
                    scaling[(2 * half + 1) * W::LANES + lane] = weights.offsets[half];
                }
            }
            for (quad, codes) in quads.iter_mut().zip(V::transposed(codes)) {
                cast_slice_mut::<W, V>(std::slice::from_mut(quad))[group] = codes;
            }
        }
    }
}

#[inline(always)]
fn tile<V: RunVector, W: Vector>(
    format: BlockFormat,
    rows: [&[Rounded]; TILE_ROWS],
    panel: &[[W; PANEL_VECTORS]],
) -> [W; TILE_ROWS] {
    let (codes, parts) = (format.codes(), 1 + usize::from(format.has_halves()));
    let mut sums = [W::zeroed(); TILE_ROWS];
    for (run, vectors) in panel.iter().enumerate() {
        let left = [&rows[0][run], &rows[1][run], &rows[2][run], &rows[3][run]];
        for part in 0..parts {
            let mut products = [W::zeroed(); TILE_ROWS];
            for step in 0..QUADS / parts {
                let quad = part * QUADS / parts + step;
                for (products, left) in products.iter_mut().zip(left) {
                    *products =
                        products.add_products(vectors[quad], W::splat(left.codes[quad]), codes);
                }
            }
            let (scales, offsets) = (vectors[QUADS + 2 * part], vectors[QUADS + 2 * part + 1]);
            for ((sums, products), left) in sums.iter_mut().zip(products).zip(left) {
                *sums =
                    sums.add_product(products.sums(codes), scales.mul(W::splat_float(left.scale)));
                if format.has_offsets::<V>() {
                    let sum = if format.has_halves() { left.half_sums[part] } else { left.sum };
                    *sums = sums.add_product(offsets, W::splat_float(sum));
                }
            }
        }
    }
    sums
}
