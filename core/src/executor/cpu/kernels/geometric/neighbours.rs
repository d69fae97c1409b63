//! Searches the tree that `neighbours.wgsl` describes.

use std::ops::Range;

use bytemuck::cast_slice;

use super::{Task, ordered};
use crate::ir::graph::Neighbours;

/// A distance and an index, as one number that orders like the pair.
fn entry(distance: u32, index: u32) -> i64 {
    i64::from(distance.cast_signed()) << 32 | i64::from(index)
}

/// `DIMS` is 0 unless the number of coordinates is known.
struct Search<'a, const DIMS: usize> {
    tree: Neighbours,
    points: &'a [f32],
    indices: &'a [u32],
    boxes: &'a [f32],
    query: &'a [f32],
    /// The points that belong to the query's example.
    span: Range<usize>,
    home: usize,
    skipped: u32,
    floor: i64,
    list: &'a mut [i64],
}

pub(super) fn run<const DIMS: usize>(tree: Neighbours, task: &Task<'_>, operands: &[&[u32]]) {
    let (Neighbours { dims, k, points, start, step, .. }, floats) = (tree, cast_slice::<u32, f32>);
    task.for_runs(2 * k, 16 * dims, |query, found: &mut [u32]| {
        let limits = &operands[1][query * Neighbours::LIMITS..];
        let mut list = [entry(limits[3], u32::MAX); Neighbours::MAX_K];
        if let Some(earlier) = operands.get(5) {
            let pairs = earlier[query * 2 * k..][..2 * k].chunks(2);
            list.iter_mut().zip(pairs).for_each(|(slot, pair)| *slot = entry(pair[0], pair[1]));
        }
        let before = |place: u32| (place as usize).saturating_sub(start).div_ceil(step).min(points);
        let mut search = Search::<DIMS> {
            tree,
            points: floats(operands[2]),
            indices: operands[3],
            boxes: floats(operands[4]),
            query: floats(&operands[0][query * dims..][..dims]),
            span: before(limits[0])..before(limits[1]),
            home: before(limits[6]),
            skipped: limits[2],
            floor: entry(limits[4], limits[5]),
            list: &mut list[..k],
        };
        search.visit(1, search.distance_to_node(1));
        for (pair, slot) in found.chunks_mut(2).zip(list) {
            pair.copy_from_slice(&[(slot >> 32) as u32, slot as u32]);
        }
    });
}

impl<const DIMS: usize> Search<'_, DIMS> {
    #[inline(always)]
    fn dims(&self) -> usize {
        if DIMS > 0 { DIMS } else { self.tree.dims }
    }

    #[inline(always)]
    fn points_of(&self, node: usize) -> Range<usize> {
        let Neighbours { leaves, leaf_size, .. } = self.tree;
        let edge = |it: usize| ((it << (leaves.ilog2() - node.ilog2())) - leaves) * leaf_size;
        edge(node).max(self.span.start)..edge(node + 1).min(self.span.end)
    }

    #[inline(always)]
    fn distance_to_node(&self, node: usize) -> i32 {
        if self.points_of(node).is_empty() {
            return i32::MAX;
        }
        let (dims, mut sum) = (self.dims(), 0.0);
        let corners = &self.boxes[2 * node * dims..][..2 * dims];
        for (dim, &coordinate) in self.query[..dims].iter().enumerate() {
            let apart = (corners[dim] - coordinate).max(coordinate + corners[dims + dim]).max(0.0);
            sum += apart * apart;
        }
        ordered(sum * Neighbours::MARGIN)
    }

    fn visit(&mut self, node: usize, gap: i32) {
        if i64::from(gap) > self.list[self.list.len() - 1] >> 32 {
            return;
        }
        if node >= self.tree.leaves {
            return self.points_of(node).for_each(|at| self.consider(at));
        }
        let [left, right] = [2 * node, 2 * node + 1].map(|it| (it, self.distance_to_node(it)));
        let is_right_nearer =
            right.1 < left.1 || (right.1 == left.1 && self.home >= self.points_of(right.0).start);
        for (child, gap) in if is_right_nearer { [right, left] } else { [left, right] } {
            self.visit(child, gap);
        }
    }

    #[inline(always)]
    fn consider(&mut self, at: usize) {
        let (dims, index) = (self.dims(), self.indices[at]);
        let pairs = self.points[at * dims..][..dims].iter().zip(&self.query[..dims]);
        let square = pairs.fold(0.0, |sum, (a, b)| sum + (a - b) * (a - b));
        let (new, mut slot) = (entry(ordered(square).cast_unsigned(), index), self.list.len() - 1);
        if new < self.list[slot] && new > self.floor && index != self.skipped {
            while slot > 0 && new < self.list[slot - 1] {
                self.list[slot] = self.list[slot - 1];
                slot -= 1;
            }
            self.list[slot] = new;
        }
    }
}
