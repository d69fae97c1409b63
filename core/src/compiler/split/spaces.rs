//! For each op, the space of its work, and the node that does one tile of it.

use super::{
    Splitter,
    tiles::{Dim, Space, Tile},
};
use crate::{
    base::{IS_NATIVE, SERVES_MODELS},
    ir::{
        graph::{Dims, Edge, Layout, Op, Routine},
        items::Description,
        program::WORD,
    },
};

/// The same elements with a dimension of size 1 at `at`.
fn lacking(layout: &Layout, at: usize) -> Layout {
    let mut layout = layout.clone();
    layout.shape.insert(at, 1);
    layout.strides.insert(at, 0);
    layout
}

pub(super) fn without(layout: &Layout, at: usize) -> Layout {
    let mut layout = layout.clone();
    layout.shape.remove(at);
    layout.strides.remove(at);
    layout
}

/// A dense view in another shape.
pub(super) fn as_dense(edge: &Edge, shape: &[usize]) -> Edge {
    edge.with(Layout { offset: edge.layout.offset, ..Layout::dense(shape) })
}

/// Splits a dimension if need be, so that those from the returned one on hold `len` elements.
fn ending_in(layout: &mut Layout, len: usize) -> usize {
    let (mut at, mut held) = (layout.shape.len(), 1);
    while held < len {
        at -= 1;
        let wanted = len / held;
        if layout.shape[at] > wanted {
            layout.shape.insert(at + 1, wanted);
            layout.strides.insert(at + 1, layout.strides[at]);
            layout.shape[at] /= wanted;
            layout.strides[at] *= wanted as isize;
            return at + 1;
        }
        held *= layout.shape[at];
    }
    at
}

fn kept(sizes: &[usize]) -> Vec<Dim> {
    sizes.iter().copied().map(Dim::kept).collect()
}

impl Space {
    /// `len` is that of the result.
    pub fn of(op: &Op, mut operands: Vec<Edge>, len: usize) -> Self {
        match *op {
            Op::Reduce { len, inner, .. } => {
                let layout = &mut operands[0].layout;
                let summed = ending_in(layout, len * inner)..ending_in(layout, inner);
                let (mut dims, mut shape) = (kept(&layout.shape), layout.shape.clone());
                summed.for_each(|at| (dims[at].is_summed, shape[at]) = (true, 1));
                Self::new(dims, operands, Layout::dense(&shape))
            }
            Op::Norm { len, .. } => {
                let rows = operands.iter_mut().fold(0, |_, it| ending_in(&mut it.layout, len));
                let mut space = Self::elementwise(operands);
                space.dims.truncate(rows);
                space
            }
            Op::Gather { rows, row_stride, .. } => {
                let Self { mut dims, mut operands, result, .. } = Self::elementwise(operands);
                let last = dims.len();
                dims.push(Dim::summed(rows));
                operands.iter_mut().for_each(|it| it.layout = lacking(&it.layout, last));
                (operands[0].layout.shape[last], operands[0].layout.strides[last]) =
                    (rows, row_stride);
                Self::new(dims, operands, lacking(&result, last))
            }
            Op::Matmul(_) => Self::product(&operands[0], &operands[1]),
            Op::GatheredMatmul { .. } if SERVES_MODELS => Self::gathered_product(&operands),
            Op::Attention(_) => Self::attention(operands),
            Op::AttentionBackward(ref pass) if IS_NATIVE => {
                let heads = &operands[0].layout.shape[..2];
                let (dims, result) =
                    (kept(heads), Layout::dense(&[heads, &pass.result()].concat()));
                Self::new(dims, operands, result)
            }
            Op::Convolve(ref patches, _) => Self::convolution(patches, &operands[0], &operands[1]),
            Op::Routine(ref routine) => Self::routine(routine, &operands, len),
            Op::Custom(ref call) => {
                let shape = &operands[0].layout.shape;
                let items = &shape[..call.item_dims(shape.len())];
                let (dims, result) = (kept(items), Layout::dense(&[items, &call.result].concat()));
                Self::new(dims, operands, result)
            }
            _ => Self::elementwise(operands),
        }
    }

    /// Over [batch.., rows, depth, columns].
    fn product(left: &Edge, right: &Edge) -> Self {
        let (mut sizes, depth) = (left.layout.shape.clone(), left.layout.shape.len() - 1);
        sizes.push(right.layout.shape[depth]);
        let mut dims = kept(&sizes);
        (dims[depth].is_summed, sizes[depth]) = (true, 1);
        let operands = [(left, depth + 1), (right, depth - 1)];
        let operands = operands.map(|(it, at)| it.with(lacking(&it.layout, at)));
        Self { is_heavy: true, ..Self::new(dims, operands.into(), Layout::dense(&sizes)) }
    }

    /// Over [batch.., rows, depth, columns, matrices]. Each matrix adds nothing to the batches of the others.
    fn gathered_product(operands: &[Edge]) -> Self {
        let (left, stack, index) = (&operands[0], &operands[1], &operands[2]);
        let batch_dims = index.layout.shape.len();
        let one = (0..batch_dims).fold(without(&stack.layout, 0), |it, _| lacking(&it, 0));
        let Self { mut dims, mut operands, result, .. } = Self::product(left, &stack.with(one));
        let last = dims.len();
        dims.push(Dim::summed(stack.layout.shape[0]));
        operands.push(
            index.with((batch_dims..last).fold(index.layout.clone(), |it, at| lacking(&it, at))),
        );
        operands.iter_mut().for_each(|it| it.layout = lacking(&it.layout, last));
        (operands[1].layout.shape[last], operands[1].layout.strides[last]) =
            (stack.layout.shape[0], stack.layout.strides[0]);
        Self { is_heavy: true, ..Self::new(dims, operands, lacking(&result, last)) }
    }

    /// Over [batch, tokens, key heads].
    fn attention(mut operands: Vec<Edge>) -> Self {
        let key_heads = operands[1].layout.shape[2];
        for (position, Edge { layout, .. }) in operands.iter_mut().enumerate() {
            if matches!(position, 1 | 2) {
                *layout = lacking(layout, 1).permute(&[0, 1, 3, 2, 4]);
                continue;
            }
            let Layout { shape, strides, .. } = layout;
            shape.insert(3, shape[2] / key_heads);
            strides.insert(3, strides[2]);
            (shape[2], strides[2]) = (key_heads, strides[2] * shape[3] as isize);
        }
        let shape = &operands[0].layout.shape;
        let (dims, result) = (kept(&shape[..3]), Layout::dense(shape));
        Self { is_heavy: true, ..Self::new(dims, operands, result) }
    }

    fn routine(routine: &Routine, operands: &[Edge], count: usize) -> Self {
        match *routine {
            Routine::Scan { len, inner, part_size, .. } => {
                let shape = [count / len / inner, len, inner];
                let mut space =
                    Self::elementwise(operands.iter().map(|it| as_dense(it, &shape)).collect());
                space.dims[1].multiple = part_size;
                space
            }
            Routine::Items { kernel, sharing } => {
                let Description { operands: runs, results: (len, _), .. } = kernel.describe();
                let shape = [count / len / sharing, sharing, len];
                let views = operands.iter().zip(runs).map(|(edge, run)| {
                    as_dense(edge, &[shape[0], if run.is_shared { 1 } else { sharing }, run.len])
                });
                Self::new(kept(&shape[..2]), views.collect(), Layout::dense(&shape))
            }
            Routine::Pool { ref window, .. } => Self::pooling(window, false, operands, count),
            Routine::Unpool(ref window) => Self::pooling(window, true, operands, count),
            #[cfg(feature = "geometric")]
            Routine::Geometric(ref it) => Self::geometric(it, operands, count),
        }
    }
}

impl Splitter<'_> {
    /// The op and the operands of the node for one tile.
    pub(super) fn work(
        &mut self,
        space: &Space,
        op: &Op,
        tile: &Tile,
        copies: &mut Vec<(Edge, Edge)>,
    ) -> (Op, Vec<Edge>) {
        let mut op = op.clone();
        if let Op::Convolve(patches, _) = &mut op {
            let operands = self.convolution(space, patches, tile, copies);
            return (op, operands);
        }
        // A kernel that reads a generated node from a buffer has all of that node written out.
        let suits = |this: &Self, edge: &Edge, position: usize| {
            let node = &this.split.graph.nodes[edge.node];
            let has_buffer = !node.is_generated() || node.len <= this.capacity;
            match op {
                Op::Routine(_) => has_buffer && edge.layout.is_dense(),
                Op::Attention(_) if position < 3 => position == 0 || edge.aligned,
                Op::Attention(_) => has_buffer,
                // The rows are read in whole words, and are dense unless they are an extra's.
                Op::AttentionBackward(_) if edge.layout.shape.len() == 4 => {
                    let offset = edge.layout.offset.wrapping_add(this.argument(edge) as usize);
                    has_buffer && edge.layout.is_dense() && offset.is_multiple_of(WORD)
                }
                Op::AttentionBackward(_) => has_buffer,
                Op::Matmul(_) | Op::GatheredMatmul { .. } => has_buffer,
                Op::Norm { .. } => has_buffer || position == 0,
                Op::Gather { .. } => has_buffer || position == 1,
                _ => true,
            }
        };
        let fetch =
            |at| self.fetch(&space.operand_of(at, tile), &|this, it| suits(this, it, at), copies);
        let mut operands: Vec<Edge> = (0..space.operands.len()).map(fetch).collect();
        let (sizes, last): (Dims, _) =
            (tile.iter().map(|it| it.len()).collect(), tile.len().wrapping_sub(1));
        match &mut op {
            Op::Reduce { len, inner, .. } => {
                let sizes = space.dims.iter().zip(sizes).skip_while(|it| !it.0.is_summed);
                (*len, *inner) = (1, 1);
                sizes.for_each(|(dim, size)| {
                    *(if dim.is_summed { &mut *len } else { &mut *inner }) *= size
                });
            }
            Op::Gather { held, row_stride, .. } => {
                (*held, *row_stride) = (tile[last].clone(), operands[0].layout.strides[last]);
                operands.iter_mut().for_each(|it| it.layout = without(&it.layout, last));
            }
            Op::Matmul(_) => {
                operands[0].layout = without(&operands[0].layout, last);
                operands[1].layout = without(&operands[1].layout, last - 2);
            }
            Op::GatheredMatmul { first, .. } if SERVES_MODELS => {
                *first += tile[last].start;
                let kept = [
                    (0..last - 1).collect(),
                    vec![last, last - 2, last - 1],
                    (0..last - 3).collect(),
                ];
                for (Edge { layout, .. }, dims) in operands.iter_mut().zip(kept) {
                    *layout = layout.permute(&dims);
                }
            }
            Op::Attention(form) => {
                form.skipped = tile[1].start;
                for (position, Edge { layout, .. }) in operands.iter_mut().enumerate() {
                    if matches!(position, 1 | 2) {
                        *layout = without(&layout.permute(&[0, 1, 3, 2, 4]), 1);
                        continue;
                    }
                    if layout.shape[3] == 1 {
                        layout.strides[3] = layout.strides[2];
                    }
                    layout.shape[3] *= layout.shape[2];
                    *layout = without(layout, 2);
                }
            }
            Op::Routine(routine) => match &mut **routine {
                Routine::Scan { len, inner, .. } => (*len, *inner) = (sizes[1], sizes[2]),
                Routine::Items { sharing, .. } => *sharing = sizes[1],
                #[cfg(feature = "geometric")]
                Routine::Geometric(it) => super::geometric::narrow(it, tile),
                Routine::Pool { window, .. } | Routine::Unpool(window) => {
                    self.pooling(space, window, tile, &mut operands);
                }
            },
            _ => {}
        }
        (op, operands)
    }
}
