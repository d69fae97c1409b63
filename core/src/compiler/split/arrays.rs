//! Arrays that are cut into shards, and the copies between them.

use super::{Splitter, tiles::Space};
use crate::{
    DType,
    base::{function::Function, sort_distinct},
    ir::graph::{Dims, Edge, Layout, NodeId, Op},
    storage::Cuts,
};

/// A window of an array's dense layout, and the view that goes there.
pub(super) type Piece = (Layout, Edge);

#[derive(Clone)]
pub(super) struct Array {
    pub dtype: DType,
    pub cuts: Cuts,
    /// Nodes of the new graph. One that is `None` has not been written to.
    pub shards: Vec<Option<NodeId>>,
    /// The updates of a blank so far. Once they fill it, they decide how it is cut.
    pieces: Vec<Piece>,
}

impl Array {
    pub fn whole(dtype: DType, len: usize, node: Option<NodeId>) -> Self {
        Self { dtype, cuts: Cuts::at(&[len]), shards: vec![node], pieces: Vec::new() }
    }

    pub fn blank(dtype: DType, cuts: Cuts) -> Self {
        Self { dtype, shards: vec![None; cuts.count()], cuts, pieces: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.cuts.range(self.cuts.count() - 1).end
    }

    /// `None` if a view lies in one shard. Otherwise its outermost dimension, and how many
    /// positions of that to take first.
    pub fn boundary(&self, view: &Layout) -> Option<(usize, usize)> {
        let (low, high) = view.reach();
        if high < self.cuts.range(self.cuts.shard_of(low)).end {
            return None;
        }
        let moving = (0..view.shape.len()).filter(|&dim| view.shape[dim] > 1);
        let dim = moving.max_by_key(|&dim| view.strides[dim].unsigned_abs())?;
        let (low, high) = view.slice(dim, 0, 1, 1).reach();
        let shard = self.cuts.range(self.cuts.shard_of(low));
        let room = match view.strides[dim] > 0 {
            _ if high >= shard.end => 0,
            true => shard.end - 1 - high,
            false => low - shard.start,
        };
        Some((dim, room / view.strides[dim].unsigned_abs() + 1))
    }
}

impl Splitter<'_> {
    pub(super) fn add(&mut self, array: Array) -> usize {
        self.arrays.push(array);
        self.arrays.len() - 1
    }

    pub(super) fn shard(&mut self, array: usize, shard: usize) -> NodeId {
        let Array { dtype, cuts, shards, .. } = &self.arrays[array];
        let (dtype, len) = (*dtype, cuts.range(shard).len());
        let node = shards[shard].unwrap_or_else(|| self.computed(Op::Blank, vec![], dtype, len));
        *self.arrays[array].shards[shard].insert(node)
    }

    /// The edge of the new graph for a view that lies in one shard.
    fn direct(&mut self, view: &Edge) -> Edge {
        let (low, high) = view.layout.reach();
        let shard = self.arrays[view.node].cuts.shard_of(low);
        let (range, argument) = (self.arrays[view.node].cuts.range(shard), self.argument(view));
        if let Some(index) = view.offset_argument {
            let [below, above] = [low - range.start, range.end - 1 - high].map(|it| it as u32);
            self.split.guards.push((index, argument.saturating_sub(below)..=argument + above));
        }
        let offset = view.layout.offset - range.start;
        Edge {
            node: self.shard(view.node, shard),
            layout: Layout {
                offset: offset.wrapping_sub(argument as usize),
                ..view.layout.clone()
            },
            offset_argument: view.offset_argument,
            aligned: offset.is_multiple_of(4) && (view.aligned || view.offset_argument.is_none()),
        }
    }

    /// The edge of the new graph for any view. It is copied if it crosses shards, or if `suits`
    /// refuses it. `copies` has the views that were copied before, with their copies.
    pub(super) fn fetch(
        &mut self,
        view: &Edge,
        suits: &dyn Fn(&Self, &Edge) -> bool,
        copies: &mut Vec<(Edge, Edge)>,
    ) -> Edge {
        if self.arrays[view.node].boundary(&view.layout).is_none() {
            let edge = self.direct(view);
            if suits(self, &edge) {
                return edge;
            }
        }
        // Looking further back would keep copies alive for long, and take quadratic time.
        if let Some((_, copy)) = copies.iter().rev().take(16).find(|(other, _)| other == view) {
            return copy.clone();
        }
        // What is broadcast is copied once, unless that is what was refused.
        let (mut once, dtype) = (view.clone(), self.arrays[view.node].dtype);
        let repeated = (0..once.layout.shape.len()).filter(|&dim| view.layout.strides[dim] == 0);
        repeated.for_each(|dim| once.layout.shape[dim] = 1);
        let layout = Layout::dense(&once.layout.shape).broadcast(&view.layout.shape);
        let mut copy = Edge::to(self.copy(&once), layout);
        if !suits(self, &copy) {
            let node = self.map(Function::Identity, &[copy], dtype.computed());
            copy = Edge::to(node, Layout::dense(&view.layout.shape));
        }
        copies.push((view.clone(), copy.clone()));
        copy
    }

    fn copy(&mut self, view: &Edge) -> NodeId {
        let dtype = self.arrays[view.node].dtype.computed();
        let copy = self.add(Array::whole(dtype, view.layout.len(), None));
        self.write(&Edge::to(copy, Layout::dense(&view.layout.shape)), view);
        self.shard(copy, 0)
    }

    /// Copies a view into a window of the same shape, in parts that lie in one shard of each.
    fn write(&mut self, window: &Edge, source: &Edge) {
        let mut rest = vec![[window.clone(), source.clone()]];
        while let Some(views) = rest.pop() {
            let boundary = views.iter().find_map(|it| self.arrays[it.node].boundary(&it.layout));
            if let Some((dim, count)) = boundary {
                for (start, count) in [(count, views[0].layout.shape[dim] - count), (0, count)] {
                    rest.push(
                        views.each_ref().map(|it| it.with(it.layout.slice(dim, start, count, 1))),
                    );
                }
                continue;
            }
            let [window, source] = &views;
            let Array { dtype, cuts, .. } = &self.arrays[window.node];
            let shard = cuts.shard_of(window.layout.offset);
            let (dtype, len) = (*dtype, cuts.range(shard).len());
            let from = self.direct(source);
            let node = if window.layout.covers(len) {
                self.fix_offset(window);
                let whole = &self.split.graph.nodes[from.node];
                match from.layout.covers(whole.len) && !whole.is_generated() && whole.dtype == dtype
                {
                    true => from.node,
                    false => self.map(Function::Identity, &[from], dtype),
                }
            } else {
                let to = self.direct(window);
                self.computed(Op::Update, vec![to, from], dtype, len)
            };
            self.arrays[window.node].shards[shard] = Some(node);
        }
    }

    fn fix_offset(&mut self, view: &Edge) {
        let value = self.argument(view);
        self.split.guards.extend(view.offset_argument.map(|index| (index, value..=value)));
    }

    pub(super) fn update(&mut self, window: &Edge, source: &Edge) -> Array {
        let base = &mut self.arrays[window.node];
        let (dtype, len) = (base.dtype, base.len());
        let is_large_blank = base.shards == [None];
        if !is_large_blank {
            let updated = base.clone();
            let node = self.add(updated);
            self.write(&Edge { node, ..window.clone() }, source);
            return self.arrays[node].clone();
        }
        let mut pieces = std::mem::take(&mut base.pieces);
        let mut space = Space::elementwise(vec![source.clone()]);
        space.result = window.layout.clone();
        for tile in self.tiles(&space, space.whole(), false) {
            pieces.push((space.result_of(&tile), space.operand_of(0, &tile)));
        }
        self.fix_offset(window);
        if pieces.iter().map(|it| it.0.len()).sum::<usize>() < len {
            return Array { pieces, ..Array::whole(dtype, len, None) };
        }
        self.assemble(&pieces, dtype, len, self.capacity / 8)
    }

    /// An update whose data say where its rows go. Every shard is offered all of them.
    pub(super) fn update_rows(&mut self, operands: &[Edge]) -> Array {
        let mut space = Space::elementwise(operands[1..].into());
        space.dims.truncate(1);
        let updated = self.add(self.arrays[operands[0].node].clone());
        let Array { dtype, cuts, .. } = self.arrays[updated].clone();
        for tile in self.tiles(&space, space.whole(), false) {
            let [source, rows] = [0, 1]
                .map(|at| self.fetch(&space.operand_of(at, &tile), &|_, _| true, &mut Vec::new()));
            for shard in 0..cuts.count() {
                let (range, mut window) = (cuts.range(shard), operands[0].layout.clone());
                (window.shape[0], window.offset) = (tile[0].len(), range.start.wrapping_neg());
                let operands = vec![
                    Edge::to(self.shard(updated, shard), window),
                    source.clone(),
                    rows.clone(),
                ];
                self.arrays[updated].shards[shard] =
                    Some(self.computed(Op::Update, operands, dtype, range.len()));
            }
        }
        self.arrays[updated].clone()
    }

    /// The array that these pieces fill. Their runs become its shards, which saves copies, unless
    /// they are on average less than `shortest_run` long: each shard costs dispatches in later ops.
    pub(super) fn assemble(
        &mut self,
        pieces: &[Piece],
        dtype: DType,
        len: usize,
        shortest_run: usize,
    ) -> Array {
        let run_of =
            |window: &Layout| window.runs().pop().filter(|it| it.1 == 1).map_or(1, |it| it.0);
        let runs: usize = pieces.iter().map(|(window, _)| window.len() / run_of(window)).sum();
        let cuts = if len / runs >= shortest_run {
            let mut ends = Vec::new();
            for (window, _) in pieces {
                let (mut runs, run) = (window.runs(), run_of(window));
                runs.truncate(runs.len() - usize::from(run > 1));
                let (shape, strides): (Dims, _) = runs.into_iter().unzip();
                ends.extend(Layout { shape, strides, offset: window.offset + run }.addresses());
            }
            sort_distinct(&mut ends);
            Cuts::at(&ends)
        } else {
            let strides: Vec<_> = pieces.iter().flat_map(|it| it.0.strides.clone()).collect();
            Cuts::at(&[len]).within(self.capacity, &strides, 1)
        };
        let array = self.add(Array::blank(dtype, cuts));
        for (window, source) in pieces {
            self.write(&Edge::to(array, window.clone()), source);
        }
        self.arrays[array].clone()
    }
}
