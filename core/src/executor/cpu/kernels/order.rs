//! Sorting and searching.

use super::Task;
use crate::base::function::sort_key;

pub(super) fn sort(task: &Task<'_>, len: usize, descending: bool) {
    let flip = if descending { u32::MAX } else { 0 };
    task.for_runs(len, 32, |row, order: &mut [u32]| {
        // The position in the low bits breaks ties, so an unstable sort will do.
        let keys = task.first[row * len..][..len].iter().map(|&it| sort_key(task.lane, it) ^ flip);
        let mut pairs: Vec<u64> =
            keys.zip(0..).map(|(key, at)| u64::from(key) << 32 | at).collect();
        pairs.sort_unstable();
        order.iter_mut().zip(pairs).for_each(|(place, pair)| *place = pair as u32);
    });
}

pub(super) fn search(task: &Task<'_>, len: usize, values: usize, right: bool) {
    let (sought, key) =
        (task.second.expect("a search has values"), |bits| sort_key(task.lane, bits));
    task.for_runs(1, 32, |index, place: &mut [u32]| {
        let end = u64::from(key(sought[index])) + u64::from(right);
        let row = &task.first[index / values * len..][..len];
        place[0] = row.partition_point(|&other| u64::from(key(other)) < end) as u32;
    });
}
