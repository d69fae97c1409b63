//! Sorting with little code. Each call of `sort` or `sort_by_key` with a new type is a copy of the whole algorithm, which every
//! visitor of a page would download.

use std::collections::BTreeMap;

use super::IS_NATIVE;

/// A stable sort. In a browser all its callers share one copy, which sorts their numbers.
pub(crate) fn sort_by_number<T>(items: &mut [T], number: impl Fn(&T) -> u128) {
    if IS_NATIVE { items.sort_by_key(number) } else { items.sort_by_cached_key(number) }
}

/// Collecting into a map would sort first.
pub(crate) fn map_of<K: Ord, V>(pairs: impl IntoIterator<Item = (K, V)>) -> BTreeMap<K, V> {
    let mut map = BTreeMap::new();
    map.extend(pairs);
    map
}

/// Sorts them, and keeps each once.
pub(crate) fn sort_distinct(numbers: &mut Vec<usize>) {
    sort_by_number(numbers, |&it| it as u128);
    numbers.dedup();
}
