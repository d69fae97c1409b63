//! The faults that ops on graphs and point clouds find in their data.

/// Bad data that is found on the device. It is reported as an index that no table has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Violation {
    Batch,
    Segment,
    Edge,
    OutsideGrid,
    GridOverflow,
}

impl Violation {
    const ALL: [Self; 5] =
        [Self::Batch, Self::Segment, Self::Edge, Self::OutsideGrid, Self::GridOverflow];

    /// Into a table of one row.
    pub fn index(self) -> i32 {
        i32::MIN + 0x5eed + self as i32
    }

    pub fn behind(index: i32, size: usize) -> Option<Self> {
        Self::ALL.into_iter().find(|it| size == 1 && it.index() == index)
    }

    pub fn message(self) -> &'static str {
        match self {
            Self::Batch => "a batch vector is not sorted, or names an example that is out of range",
            Self::Segment => "a segment's index is out of range",
            Self::Edge => "an edge names a node that is missing",
            Self::OutsideGrid => "grid_cluster: a point is not finite, or lies outside the grid",
            Self::GridOverflow => {
                "grid_cluster: the grid has so many cells that their ids overflow i32; use larger cells"
            }
        }
    }
}
