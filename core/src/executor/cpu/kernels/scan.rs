//! Running folds.

use super::{BLOCK, Task, Writer, for_ranges, pieces, totals::Totals};
use crate::{executor::cpu::access::words_of, ir::graph::Fold};

/// A task is one part of one [len, inner] slab, which is a dense range.
pub(super) fn run(task: &Task<'_>, fold: Fold, [len, inner, part_size]: [usize; 3]) {
    let parts = len.div_ceil(part_size);
    for_ranges(task.count / inner / len * parts, 2 * part_size.min(len) * inner, &|tasks| {
        let mut writer = Writer::new(task.machine, task.epilogue);
        let mut totals = Totals::new(fold, task.lane);
        for (outer, first) in tasks.map(|it| (it / parts, it % parts * part_size)) {
            let start = (outer * len + first) * inner;
            let end = start + part_size.min(len - first) * inner;
            totals.restart(inner);
            for rows in pieces(start..end, BLOCK.next_multiple_of(inner)) {
                let restarts = |at: usize| {
                    let at = rows.start + at;
                    at < start + inner || task.second.is_some_and(|it| it[at] != it[at - inner])
                };
                let folded = totals.scan(&task.first[words_of(rows.clone(), task.lane)], &restarts);
                writer.write_words(rows.start, folded, task.lane);
            }
        }
    });
}
