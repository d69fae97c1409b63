//! Sorting for bookkeeping. The standard sort is compiled anew for each type and key, at 2 kB of
//! wasm apiece, so all of these share one.

/// Sorts by a number, and keeps the order of equal items.
pub(crate) fn sort_by_number<T>(items: &mut [T], number: impl Fn(&T) -> u64) {
    for (place, (_, from)) in swaps(items.len(), &|at| number(&items[at])).into_iter().enumerate() {
        items.swap(place, from);
    }
}

/// For each place in turn, its number and the place to swap with.
fn swaps(len: usize, number: &dyn Fn(usize) -> u64) -> Vec<(u64, usize)> {
    let mut order: Vec<_> = (0..len).map(|at| (number(at), at)).collect();
    order.sort_unstable();
    for place in 0..len {
        // An item that stood before this place has been swapped away, perhaps several times.
        while order[place].1 < place {
            order[place].1 = order[order[place].1].1;
        }
    }
    order
}

#[cfg(test)]
mod tests {
    #[test]
    fn it_agrees_with_the_stable_sort() {
        for len in 0..200u64 {
            let mut items: Vec<_> = (0..len).map(|at| ((at * at * 7 + len) % 23, at)).collect();
            let mut want = items.clone();
            want.sort_by_key(|it| it.0);
            super::sort_by_number(&mut items, |it| it.0);
            assert_eq!(items, want);
        }
    }
}
