//! Computes each tile of a result, adding up the parts of its sums.

use super::{
    Splitter,
    arrays::{Array, Piece},
    tiles::{Space, Tile, extent},
};
use crate::{
    base::{function::Function, sort_by_number},
    ir::graph::{Edge, Layout, NodeId, Op, Origin, TracedNode},
};

/// The tiles of a reduction add up in levels of so many, as its elements do in `cascade.wgsl`.
const LEVEL: usize = 16;

/// The node that is being split.
struct Whole<'a> {
    space: &'a Space,
    node: &'a TracedNode,
    op: &'a Op,
    first_argument: u32,
}

impl Splitter<'_> {
    pub(super) fn by_tiles(
        &mut self,
        space: &Space,
        op: &Op,
        first_argument: u32,
        node: &TracedNode,
    ) -> Array {
        let whole = Whole { space, node, op, first_argument };
        let (mut pieces, mut copies) = (Vec::new(), Vec::new());
        let all = self.tiles(space, space.whole(), false);
        let mut tiles = &all[..];
        // Several tiles of a product grow together, so that each shard of its larger operand serves
        // them all while it is on the device.
        let most = if matches!(op, Op::Matmul(_)) { self.capacity.saturating_mul(4) } else { 0 };
        while !tiles.is_empty() {
            let mut held = 0;
            let fits = |tile: &&Tile| {
                held += space.result_of(tile).len();
                held <= most
            };
            let group;
            (group, tiles) = tiles.split_at(tiles.iter().take_while(fits).count().max(1));
            self.group(&whole, group, &mut pieces, &mut copies);
        }
        let shortest_run = match op {
            // It fuses with its neighbours only if it is cut like them.
            Op::Map { .. } if pieces.iter().all(|(window, _)| window.is_dense()) => 1,
            _ if node.len <= self.capacity => node.len,
            // Otherwise a spatial tile would write to the shards of more channels than stay on the device.
            Op::Convolve(..)
                if pieces.iter().any(|(window, _)| {
                    (window.reach().1 - window.reach().0) / 4 > self.capacity
                }) =>
            {
                self.capacity / 256
            }
            _ => self.capacity / 8,
        };
        self.assemble(&pieces, node.dtype, node.len, shortest_run)
    }

    fn group(
        &mut self,
        whole: &Whole<'_>,
        tiles: &[Tile],
        pieces: &mut Vec<Piece>,
        copies: &mut Vec<(Edge, Edge)>,
    ) {
        let Whole { space, node, op, .. } = *whole;
        let mut parts = Vec::new();
        for (at, tile) in tiles.iter().enumerate() {
            let own = self.tiles(space, tile.clone(), true);
            let is_summed = own.len() > 1;
            parts.extend(own.into_iter().map(|part| (at, part, is_summed)));
        }
        if tiles.len() > 1 {
            let larger =
                usize::from(extent(&space.operands[1].layout) > extent(&space.operands[0].layout));
            parts.sort_by_cached_key(|(_, part, _)| {
                space.operand_of(larger, part).layout.offset as u128
            });
        }
        let mut sums = vec![None; tiles.len()];
        if let (Op::Reduce { .. }, true) = (op, parts.len() > LEVEL) {
            let parts: Vec<_> = parts.into_iter().map(|(_, part, _)| part).collect();
            sums[0] = Some(self.add_in_levels(whole, &parts, copies));
        } else {
            for (at, part, is_summed) in &parts {
                sums[*at] =
                    Some(self.add_part(whole, part, is_summed.then_some(sums[*at]), copies));
            }
        }
        for (tile, mut sum) in tiles.iter().zip(sums.into_iter().flatten()) {
            // A tile's elements come in the result's order, which need not be that of the space.
            let window = space.result_of(tile);
            let (len, mut order) = (window.len(), (0..window.shape.len()).collect::<Vec<_>>());
            sort_by_number(&mut order, |&dim| window.strides[dim].abs_diff(isize::MAX) as u128);
            let window = window.permute(&order);
            if self.split.graph.nodes[sum].dtype != node.dtype {
                sum = self.map(Function::Identity, &[Edge::whole(sum, len)], node.dtype);
            }
            sum = self.in_whole_plane(space, op, tile, sum);
            let array = self.add(Array::whole(node.dtype, len, Some(sum)));
            let dense = Edge::to(array, Layout::dense(&window.shape));
            pieces.push((window, dense));
        }
    }

    fn add_in_levels(
        &mut self,
        whole: &Whole<'_>,
        parts: &[Tile],
        copies: &mut Vec<(Edge, Edge)>,
    ) -> NodeId {
        if let [only] = parts {
            return self.add_part(whole, only, Some(None), copies);
        }
        let mut sum = None;
        for parts in parts.chunks(parts.len().div_ceil(LEVEL)) {
            let value = self.add_in_levels(whole, parts, copies);
            sum = Some(sum.map_or(value, |before| self.combine(whole.op, before, value)));
        }
        sum.expect("there are parts")
    }

    /// `sum` is `None` for a tile of one part, and otherwise holds the sum of the parts before.
    fn add_part(
        &mut self,
        whole: &Whole<'_>,
        part: &Tile,
        sum: Option<Option<NodeId>>,
        copies: &mut Vec<(Edge, Edge)>,
    ) -> NodeId {
        let Whole { space, node, op, first_argument } = *whole;
        let dtype = if sum.is_some() { node.dtype.lane().dtype() } else { node.dtype };
        let ((op, mut operands), len) =
            (self.work(space, op, part, copies), space.result_of(part).len());
        let mut before = sum.flatten();
        if let (Op::Gather { .. }, Some(_)) = (&op, sum) {
            let base =
                before.take().unwrap_or_else(|| self.computed(Op::Blank, vec![], dtype, len));
            operands.push(Edge::whole(base, len));
        }
        let value = self.push(Origin::Computed { op, first_argument }, operands, dtype, len);
        before.map_or(value, |before| self.combine(whole.op, before, value))
    }

    fn combine(&mut self, op: &Op, before: NodeId, value: NodeId) -> NodeId {
        let TracedNode { dtype, len, .. } = self.split.graph.nodes[value];
        let operands = [before, value].map(|it| Edge::whole(it, len));
        let sum = self.map(op.fold().function(), &operands, dtype);
        // Fused into one addition, all the parts would have to exist at once.
        self.split.graph.nodes[before].stands_alone = true;
        self.split.graph.nodes[sum].stands_alone = true;
        sum
    }
}
