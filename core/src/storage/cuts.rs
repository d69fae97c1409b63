//! How an array is cut into shards.

use std::{ops::Range, sync::Arc};

/// The element at which each shard ends.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cuts(Arc<[usize]>);

impl Cuts {
    /// The ends rise, and the last is the array's length.
    pub fn at(ends: &[usize]) -> Self {
        Self(ends.into())
    }

    pub fn ends(&self) -> &[usize] {
        &self.0
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn range(&self, shard: usize) -> Range<usize> {
        shard.checked_sub(1).map_or(0, |before| self.0[before])..self.0[shard]
    }

    pub fn shard_of(&self, element: usize) -> usize {
        self.0.partition_point(|&end| end <= element)
    }

    pub fn longest(&self) -> usize {
        (0..self.count()).map(|shard| self.range(shard).len()).max().unwrap_or(0)
    }

    /// Cuts further until no shard has more than `capacity` elements, between the rows that
    /// `strides` step over. Shards take a power of two of rows, so that the cuts which different
    /// capacities make in one shape nest.
    /// Every cut is at a multiple of `unit`.
    pub fn within(&self, capacity: usize, strides: &[isize], unit: usize) -> Self {
        let capacity = capacity.max(unit);
        let strides = strides.iter().map(|it| it.unsigned_abs()).filter(|it| it % unit == 0);
        let row = strides.clone().filter(|&it| it <= capacity).fold(unit, usize::max);
        let block = strides.filter(|&it| it > capacity).fold(usize::MAX, usize::min);
        let step = row << (capacity / row).ilog2();
        let mut ends = Vec::new();
        for Range { mut start, end } in (0..self.count()).map(|shard| self.range(shard)) {
            let is_small = end - start <= capacity;
            while start < end {
                let room = (step - start % block % step).min(block - start % block);
                start = if is_small { end } else { end.min(start + room) };
                ends.push(start);
            }
        }
        Self::at(&ends)
    }
}

#[cfg(test)]
mod tests {
    use super::Cuts;

    #[test]
    fn shards_hold_whole_rows_of_one_block() {
        assert_eq!(Cuts::at(&[70]).within(35, &[10, 1], 1).ends(), [20, 40, 60, 70]);
        assert_eq!(Cuts::at(&[60]).within(25, &[30, 10, 1], 1).ends(), [20, 30, 50, 60]);
        assert_eq!(Cuts::at(&[5, 40]).within(20, &[1], 1).ends(), [5, 16, 32, 40]);
        assert_eq!(Cuts::at(&[96]).within(50, &[48, 1], 32).ends(), [32, 64, 96]);
    }
}
