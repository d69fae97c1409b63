//! Every `collect` into a new kind of ordered map is one more copy of a whole sort, which every visitor of a page would download.

/// The same result with no sort. Of equal keys the last counts.
pub(super) fn gathered<T, C: Default + Extend<T>>(items: impl IntoIterator<Item = T>) -> C {
    let mut all = C::default();
    all.extend(items);
    all
}

/// A key for `sort_by_cached_key` that puts larger numbers first. All sorts by such a `u128` share their code.
pub(super) fn descending(number: f64) -> u128 {
    let bits = number.to_bits();
    u128::from(if number.is_sign_negative() { bits } else { !bits ^ 1 << 63 })
}

#[cfg(test)]
mod tests {
    #[test]
    fn larger_numbers_come_first() {
        let numbers = [f64::INFINITY, 7.5, 1e-300, 0.0, -0.0, -1e-300, -3.0, f64::NEG_INFINITY];
        assert!(numbers.map(super::descending).is_sorted_by(|a, b| a < b));
    }
}
