//! The spaces of the kernels for graphs and point clouds.
//!
//! Tables of features are summed over, shard by shard. Trees and lists of edges are not cut here: the
//! ops keep them small.

use super::{
    spaces::as_dense,
    tiles::{Dim, Space, Tile},
};
use crate::ir::graph::{Edge, Geometric, Held, Layout};

impl Space {
    pub(super) fn geometric(kernel: &Geometric, operands: &[Edge], count: usize) -> Self {
        // Each operand is cut along at most one dimension, and the result along the first.
        let space = |dims: Vec<Dim>, cut_along: &[Option<usize>]| {
            let shape = |len: usize, along: Option<usize>| {
                let mut shape = vec![1; dims.len()];
                along.inspect(|&at| shape[at] = dims[at].size);
                shape.push(len / shape.iter().product::<usize>());
                shape
            };
            let views = operands.iter().zip(cut_along);
            let views = views.map(|(it, &along)| as_dense(it, &shape(it.layout.len(), along)));
            Self::new(dims.clone(), views.collect(), Layout::dense(&shape(count, Some(0))))
        };
        match *kernel {
            Geometric::Neighbours(it) => space(
                vec![Dim::kept(count / (2 * it.k))],
                &[Some(0), Some(0), None, None, None, Some(0)],
            ),
            Geometric::Farthest(_) => space(vec![Dim::kept(1)], &[None; 3]),
            Geometric::Aggregate(it) => space(
                vec![Dim::kept(count / it.width), Dim::summed(it.held.rows)],
                &[Some(1), Some(0), None, None, None],
            ),
            Geometric::EdgeDots { held, .. } => space(
                vec![Dim::kept(count), Dim::summed(held[0].rows), Dim::summed(held[1].rows)],
                &[Some(1), Some(2), Some(0)],
            ),
        }
    }
}

/// Fits a kernel to one tile of its space.
pub(super) fn narrow(kernel: &mut Geometric, tile: &Tile) {
    let held_along = |dim: usize| Held { first: tile[dim].start, rows: tile[dim].len() };
    match kernel {
        Geometric::Neighbours(_) | Geometric::Farthest(_) => {}
        Geometric::Aggregate(it) => it.held = held_along(1),
        Geometric::EdgeDots { held, .. } => *held = [1, 2].map(held_along),
    }
}
