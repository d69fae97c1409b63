//! The kernels for graphs and point clouds. The WGSL file of each says how it works.

use super::Fold;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Geometric {
    Neighbours(Neighbours),
    Farthest(Farthest),
    Aggregate(Aggregate),
    /// Operands: two tables [rows, width], and pairs of rows [edges, 2]. It gives each pair's dot
    /// product, or 0 if a row is not held.
    EdgeDots {
        width: usize,
        held: [Held; 2],
    },
}

/// The rows that an operand has of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Held {
    pub first: usize,
    pub rows: usize,
}

impl Held {
    pub fn all(rows: usize) -> Self {
        Self { first: 0, rows }
    }

    /// Where a row of the table is in the operand.
    #[inline(always)]
    pub fn place(self, row: u32) -> Option<usize> {
        Some((row as usize).wrapping_sub(self.first)).filter(|&it| it < self.rows)
    }
}

/// Searches one tree of points. It gives [queries, k, 2]: the bits of each neighbour's squared
/// distance and its index, in the order of those. An empty place has the bound and -1.
///
/// Operands: the queries, their [limits](Self::LIMITS), the points, their indices, the tree's boxes,
/// and perhaps what other trees gave.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Neighbours {
    pub dims: usize,
    pub k: usize,
    pub points: usize,
    pub leaf_size: usize,
    /// A power of two.
    pub leaves: usize,
    /// Point `i` of the tree stands at `start + i * step` among all points.
    pub start: usize,
    pub step: usize,
}

impl Neighbours {
    /// For a query: where its example's points start and end, an index to skip, the largest distance
    /// that counts, the distance and index that all must come after, and the place to look first.
    pub const LIMITS: usize = 7;
    /// The list has to fit in a thread's registers.
    pub const MAX_K: usize = 32;
    /// With more coordinates a kernel loops over them.
    pub const UNROLLED_DIMS: usize = 4;
    /// Shortens the way to a box, so that no rounding makes it longer than that to a point inside.
    pub const MARGIN: f32 = 0.999;
}

/// One stage of farthest point sampling. It gives each point's distance from those picked, as bits,
/// and then the picks.
///
/// Operands: the points, a [plan](Self::PLAN) for each example, and the stage before if there is one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Farthest {
    pub dims: usize,
    pub points: usize,
    pub examples: usize,
    pub stage: usize,
}

impl Farthest {
    /// Where its points start and how many there are, the same for its picks, its first pick, and how
    /// many picks a stage makes.
    pub const PLAN: usize = 6;
    /// The fewest threads that share an example.
    pub const THREADS: usize = 64;
}

/// Folds, for each row of the result, the rows of a table that a range of edges lists.
///
/// Operands: the table [rows, width], the ranges [results, 2], each edge's row, perhaps its weight,
/// and perhaps the fold of each block of edges.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Aggregate {
    pub fold: Fold,
    pub width: usize,
    pub held: Held,
    pub edges: usize,
    pub has_weights: bool,
    /// The edges in a block, if their folds are given.
    pub block: Option<usize>,
}
