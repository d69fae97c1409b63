//! Running folds.

use bytemuck::{Pod, cast_slice};

use super::{Task, Writer, for_ranges};

/// A task is one part of one [len, inner] slab, which is a dense range.
pub(super) fn run<T: Pod + Sync>(
    task: &Task<'_>,
    [len, inner, part_size]: [usize; 3],
    combine: impl Fn(T, T) -> T + Sync,
) {
    let (values, parts) = (cast_slice::<u32, T>(task.first), len.div_ceil(part_size));
    for_ranges(task.count / inner / len * parts, 2 * part_size.min(len) * inner, &|tasks| {
        let (mut writer, mut folded) = (Writer::new(task.machine, task.epilogue), Vec::new());
        for (outer, first) in tasks.map(|it| (it / parts, it % parts * part_size)) {
            let start = (outer * len + first) * inner;
            folded.clear();
            folded.extend_from_slice(&values[start..][..part_size.min(len - first) * inner]);
            for at in inner..folded.len() {
                if task.second.is_none_or(|keys| keys[start + at] == keys[start + at - inner]) {
                    folded[at] = combine(folded[at - inner], folded[at]);
                }
            }
            writer.write(start, &folded);
        }
    });
}
