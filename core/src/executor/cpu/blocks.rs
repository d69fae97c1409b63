//! Computes on quantised blocks where they lie.

use super::{access::Run, region::Region, simd::vectorised};
use crate::{
    BlockFormat,
    base::quantised::{Decoded, RUN, for_format},
};

/// The run that holds an element.
#[inline(always)]
fn run_at(region: Region<'_>, format: BlockFormat, address: usize) -> Decoded {
    let (len, bytes) = (format.block_len(), format.block_bytes());
    let block = region.slice(address / len * bytes, bytes);
    format.decode(block, address % len / RUN, BlockFormat::halves())
}

/// Decodes elements into the bits of f32.
#[inline(never)]
pub(super) fn read(region: Region<'_>, format: BlockFormat, run: Run, out: &mut [u32]) {
    let is_in_runs = run.stride == 1 && run.address.is_multiple_of(RUN);
    let (whole, rest) = out.split_at_mut(if is_in_runs { out.len() / RUN * RUN } else { 0 });
    for_format!(format, |FORMAT| vectorised(
        #[inline(always)]
        || {
            for (number, out) in whole.as_chunks_mut::<RUN>().0.iter_mut().enumerate() {
                let decoded = run_at(region, FORMAT, run.address + number * RUN);
                *out = std::array::from_fn(|at| decoded.value(at).to_bits());
            }
        }
    ));
    for (step, out) in (whole.len()..).zip(rest) {
        *out = run_at(region, format, run.at(step)).value(run.at(step) % RUN).to_bits();
    }
}

/// The products of a vector with lines of whole blocks, one for each of `results`.
pub(super) fn dots(
    left: &[f32],
    (region, format): (Region<'_>, BlockFormat),
    lines: Run,
    results: &mut [f32],
) {
    let halves = BlockFormat::halves();
    for_format!(format, |FORMAT| vectorised(
        #[inline(always)]
        || {
            const RUNS: usize = FORMAT.block_len() / RUN;
            const BYTES: usize = FORMAT.block_bytes();
            let left = left.as_chunks::<RUN>().0.as_chunks::<RUNS>().0;
            for (line, result) in results.iter_mut().enumerate() {
                let blocks =
                    region.slice(lines.at(line) / (RUNS * RUN) * BYTES, left.len() * BYTES);
                let mut sums = [0f32; RUN];
                for (block, left) in blocks.as_chunks::<BYTES>().0.iter().zip(left) {
                    for (run, left) in left.iter().enumerate() {
                        let decoded = FORMAT.decode(block, run, halves);
                        (0..RUN).for_each(|at| sums[at] += decoded.value(at) * left[at]);
                    }
                }
                *result = super::simd::fold_partials(sums, |a, b| a + b);
            }
        }
    ));
}
