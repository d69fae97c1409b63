//! Cuts the space of an op's work into tiles.

use std::ops::Range;

use super::{Splitter, windows::Sliding};
use crate::ir::graph::{Edge, Layout};

/// A range of each dimension of a space.
pub(super) type Tile = Vec<Range<usize>>;

#[derive(Clone, Copy)]
pub(super) struct Dim {
    pub size: usize,
    /// The result does not have it: tiles that differ only here make parts of one sum.
    pub is_summed: bool,
    /// Whether to cut it where an operand's shard ends, rather than copy shards together.
    pub follows_shards: bool,
    /// It is cut only at multiples of this.
    pub multiple: usize,
    /// How the last operands' positions follow from the space's, if a window slides along it.
    pub sliding: Option<Sliding>,
}

/// Layouts have the space's dimensions first, with size 1 for those that they lack. Any that they
/// have beyond those are never cut.
pub(super) struct Space {
    pub dims: Vec<Dim>,
    pub operands: Vec<Edge>,
    /// The first operand that windows slide over.
    pub first_windowed: usize,
    pub result: Layout,
    /// A view that is not read, at whose shards the space is cut too.
    pub guide: Option<Edge>,
    /// It works long on each element, so copying small shards together costs little.
    pub is_heavy: bool,
    /// What is too large is cut along the first dimension that helps, and not along its outermost.
    pub is_ranked: bool,
}

impl Dim {
    pub fn kept(size: usize) -> Self {
        Self { size, is_summed: false, follows_shards: true, multiple: 1, sliding: None }
    }

    pub fn summed(size: usize) -> Self {
        Self { is_summed: true, ..Self::kept(size) }
    }

    pub fn across_shards(self) -> Self {
        Self { follows_shards: false, ..self }
    }
}

/// How many different elements a view shows, at most.
pub(super) fn extent(view: &Layout) -> usize {
    view.shape.iter().zip(&view.strides).filter(|it| *it.1 != 0).map(|it| it.0).product()
}

impl Space {
    pub fn new(dims: Vec<Dim>, operands: Vec<Edge>, result: Layout) -> Self {
        let first_windowed = operands.len();
        Self {
            dims,
            operands,
            first_windowed,
            result,
            guide: None,
            is_heavy: false,
            is_ranked: false,
        }
    }

    pub fn elementwise(operands: Vec<Edge>) -> Self {
        let shape = operands[0].layout.shape.clone();
        Self::new(shape.iter().copied().map(Dim::kept).collect(), operands, Layout::dense(&shape))
    }

    pub fn whole(&self) -> Tile {
        self.dims.iter().map(|dim| 0..dim.size).collect()
    }

    fn narrowed(&self, layout: &Layout, tile: &Tile, is_windowed: bool) -> Layout {
        let mut view = layout.clone();
        for (at, (dim, range)) in self.dims.iter().zip(tile).enumerate() {
            let range = match dim.sliding.filter(|_| is_windowed) {
                Some(sliding) => sliding.part(range).0,
                None if view.shape[at] == 1 => continue,
                None => range.clone(),
            };
            view.offset = view.offset.wrapping_add_signed(range.start as isize * view.strides[at]);
            view.shape[at] = range.len();
        }
        view
    }

    pub fn result_of(&self, tile: &Tile) -> Layout {
        self.narrowed(&self.result, tile, false)
    }

    pub fn operand_of(&self, operand: usize, tile: &Tile) -> Edge {
        let edge = &self.operands[operand];
        edge.with(self.narrowed(&edge.layout, tile, operand >= self.first_windowed))
    }
}

/// A dimension, the length of the first tile along it, and that of the others.
type Cut = (usize, usize, usize);

impl Splitter<'_> {
    /// Cuts either the result's dimensions or the summed ones, in order.
    pub(super) fn tiles(&self, space: &Space, whole: Tile, cuts_sums: bool) -> Vec<Tile> {
        let (mut tiles, mut rest) = (Vec::new(), vec![whole]);
        while let Some(tile) = rest.pop() {
            let Some((dim, first, others)) = self.next_cut(space, &tile, cuts_sums) else {
                tiles.push(tile);
                continue;
            };
            let Range { start, mut end } = tile[dim];
            for start in std::iter::once(start).chain((start + first..end).step_by(others)).rev() {
                let mut part = tile.clone();
                part[dim] = start..std::mem::replace(&mut end, start);
                rest.push(part);
            }
        }
        tiles
    }

    fn next_cut(&self, space: &Space, tile: &Tile, cuts_sums: bool) -> Option<Cut> {
        let (result, mut views) = (space.result_of(tile), Vec::new());
        let by_size =
            |view: &Layout, most: usize| self.cut_to_size(space, tile, cuts_sums, view, most);
        views.extend(space.guide.iter().map(|guide| guide.with(result.clone())));
        views.extend((0..space.operands.len()).map(|operand| space.operand_of(operand, tile)));
        // A product fills a few shards of its result at a time, which then stay on the device.
        if space.is_heavy
            && !space.is_ranked
            && let Some(cut) = by_size(&result, self.capacity.saturating_mul(4))
        {
            return Some(cut);
        }
        // A view within one shard is read in place, however large it is. A generated one may not be.
        views.retain(|view| {
            self.is_generated(view) || self.arrays[view.node].boundary(&view.layout).is_some()
        });
        (views.iter().find_map(|view| self.cut_at_shard(space, tile, cuts_sums, view)))
            .or_else(|| by_size(&result, self.capacity))
            .or_else(|| views.iter().find_map(|view| by_size(&view.layout, self.capacity)))
    }

    fn is_generated(&self, view: &Edge) -> bool {
        self.arrays[view.node].shards[0].is_some_and(|it| self.split.graph.nodes[it].is_generated())
    }

    fn cut_at_shard(
        &self,
        space: &Space,
        tile: &Tile,
        cuts_sums: bool,
        view: &Edge,
    ) -> Option<Cut> {
        let array = &self.arrays[view.node];
        let (at, count) = array.boundary(&view.layout)?;
        let dim = space.dims.get(at).filter(|it| it.follows_shards && it.is_summed == cuts_sums)?;
        let shard = array.cuts.range(array.cuts.shard_of(view.layout.offset));
        let is_read_once = !space.is_heavy && extent(&view.layout) == view.layout.len();
        let count = (count / dim.multiple).max(1) * dim.multiple;
        let pays = is_read_once || shard.len() >= self.capacity / 16;
        (pays && count < tile[at].len()).then_some((at, count, usize::MAX))
    }

    fn cut_to_size(
        &self,
        space: &Space,
        tile: &Tile,
        cuts_sums: bool,
        view: &Layout,
        most: usize,
    ) -> Option<Cut> {
        let elements = Some(extent(view)).filter(|&it| it > most)?;
        let helps = |&at: &usize| {
            let dim = &space.dims[at];
            (view.shape[at] > 1 && view.strides[at] != 0)
                && (tile[at].len() > dim.multiple && (dim.is_summed || !cuts_sums))
        };
        let rank =
            |&at: &usize| if space.is_ranked { !at } else { view.strides[at].unsigned_abs() };
        let at = (0..tile.len()).filter(helps).max_by_key(rank)?;
        let Dim { is_summed, multiple, .. } = space.dims[at];
        let fitting = (tile[at].len() / multiple) as u64 * most as u64 / elements as u64;
        let step = multiple << fitting.max(1).ilog2();
        (is_summed == cuts_sums).then_some((at, step, step))
    }
}
