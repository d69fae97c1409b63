//! Spatial tiles of convolution and pooling, whose operands overlap by a halo.

use std::ops::Range;

use super::{
    Splitter,
    spaces::as_dense,
    tiles::{Dim, Space, Tile},
};
use crate::{
    DType,
    base::function::Function,
    ir::graph::{Axis, Dims, Edge, Layout, NodeId, Op, Patches, Routine, Window},
};

/// A dimension that runs over a window's positions, or if it is transposed over its input.
#[derive(Clone, Copy)]
pub(super) struct Sliding {
    axis: Axis,
    transposed: bool,
}

impl Sliding {
    /// Its own size, and that of the side which it reads.
    fn sizes(self) -> (usize, usize) {
        let Axis { input, output, .. } = self.axis;
        if self.transposed { (input, output) } else { (output, input) }
    }

    fn dim(self, is_summed: bool) -> Dim {
        Dim { is_summed, sliding: Some(self), ..Dim::kept(self.sizes().0).across_shards() }
    }

    /// What a range reads of the other side, which is never nothing, and the axis between the two.
    pub fn part(self, range: &Range<usize>) -> (Range<usize>, Axis) {
        let (axis, (size, other_size)) = (self.axis, self.sizes());
        if range.len() == size {
            return (0..other_size, axis);
        }
        if self.transposed {
            let (first, last) = (range.start + axis.padding, range.end - 1 + axis.padding);
            let start = (first + 1).saturating_sub(axis.span()).div_ceil(axis.stride);
            let start = start.min(first / axis.stride).min(other_size - 1);
            let read = start..(last / axis.stride + 1).min(other_size);
            let padding = first - start * axis.stride;
            return (
                read.clone(),
                Axis { input: range.len(), output: read.len(), padding, ..axis },
            );
        }
        let (first, reach) =
            (axis.place(range.start, 0), (range.len() - 1) * axis.stride + axis.span());
        let start = first.clamp(0, other_size as isize - 1);
        let read =
            start as usize..(first + reach as isize).clamp(start + 1, other_size as isize) as usize;
        // Positions past the end see nothing, just as if they were all in the padding before it.
        let padding = usize::try_from(start - first).unwrap_or(reach);
        (read.clone(), Axis { input: read.len(), output: range.len(), padding, ..axis })
    }
}

/// The dimensions of a convolution's space are batch, group, image, z, y, filter, channel and x. So
/// spatial tiles come before tiles of filters, each of which would read the whole image.
const PLANE: [usize; 3] = [3, 4, 7];
const IMAGE: usize = 2;
const FILTER: usize = 5;
const CHANNEL: usize = 6;
/// The kernel's taps, which are never cut.
const TAP: usize = 8;

/// The dimensions within each of the four of the left operand, the images and the result.
fn orders(sums_positions: bool) -> [[&'static [usize]; 4]; 3] {
    let (taps, positions): (&[usize], &[usize]) = (&[CHANNEL, TAP], &[IMAGE, 3, 4, 7]);
    let (depth, columns) = if sums_positions { (positions, taps) } else { (taps, positions) };
    [
        [&[0], &[1], &[FILTER], depth],
        [&[0], &[1], &[IMAGE], &[CHANNEL, 3, 4, 7]],
        [&[0], &[1], &[FILTER], columns],
    ]
}

fn unfolded(layout: &Layout, order: [&[usize]; 4], sizes: &[usize; 9]) -> Layout {
    let mut unfolded = Layout { offset: layout.offset, ..Layout::dense(&[1; 9]) };
    unfolded.strides.fill(0);
    for (dims, &(mut stride)) in order.iter().zip(&layout.strides) {
        for &dim in dims.iter().rev() {
            (unfolded.shape[dim], unfolded.strides[dim]) = (sizes[dim], stride);
            stride *= sizes[dim] as isize;
        }
    }
    unfolded
}

impl Space {
    pub fn convolution(patches: &Patches, left: &Edge, images: &Edge) -> Self {
        let &Patches { window, transposed, sums_positions } = patches;
        let slidings = window.0.map(|axis| Sliding { axis, transposed });
        let [(z, image_z), (y, image_y), (x, image_x)] = slidings.map(Sliding::sizes);
        let [batch, groups, count, image_len] = images.layout.shape[..] else {
            unreachable!("its operands have four dimensions")
        };
        let (filters, channels) = (left.layout.shape[2], image_len / (image_z * image_y * image_x));
        let sizes = [batch, groups, count, z, y, filters, channels, x, window.taps()];
        let mut image_sizes = sizes;
        [image_sizes[3], image_sizes[4], image_sizes[7]] = [image_z, image_y, image_x];

        let mut dims: Vec<_> = sizes[..TAP].iter().copied().map(Dim::kept).collect();
        dims[IMAGE].is_summed = sums_positions;
        dims[FILTER] = Dim::kept(filters).across_shards();
        dims[CHANNEL] = Dim { is_summed: !sums_positions, ..Dim::kept(channels).across_shards() };
        PLANE.iter().zip(slidings).for_each(|(&at, it)| dims[at] = it.dim(sums_positions));
        let [of_left, of_images, of_result] = orders(sums_positions);
        let result =
            Layout::dense(&of_result.map(|dims| dims.iter().map(|&it| sizes[it]).product()));
        let operands = vec![
            left.with(unfolded(&left.layout, of_left, &sizes)),
            images.with(unfolded(&images.layout, of_images, &image_sizes)),
        ];
        let space = Self::new(dims, operands, unfolded(&result, of_result, &sizes));
        Self { first_windowed: 1, is_heavy: true, is_ranked: true, ..space }
    }

    /// Over the planes and their outermost axis, so that a place in a tile is only an offset away
    /// from the place in its plane.
    pub fn pooling(window: &Window, transposed: bool, operands: &[Edge], count: usize) -> Self {
        let slidings = window.0.map(|axis| Sliding { axis, transposed });
        let (outer, inner) = slidings[outermost(window)..].split_first().expect("it is an axis");
        let (row, read_row) =
            inner.iter().map(|it| it.sizes()).fold((1, 1), |a, b| (a.0 * b.0, a.1 * b.1));
        let (rows, read_rows) = outer.sizes();
        let planes = count / rows / row;
        let operands = operands.iter().map(|it| as_dense(it, &[planes, read_rows, read_row]));
        let dims = vec![Dim::kept(planes), outer.dim(false)];
        Self {
            first_windowed: 0,
            ..Self::new(dims, operands.collect(), Layout::dense(&[planes, rows, row]))
        }
    }
}

fn outermost(window: &Window) -> usize {
    window.0.iter().position(|axis| axis.input > 1 || axis.output > 1).unwrap_or(2)
}

/// Where a tile of a pooling starts in its input's plane.
fn first_place(space: &Space, tile: &Tile) -> usize {
    let sliding = space.dims[1].sliding.expect("a window slides along it");
    match sliding.transposed {
        true => tile[1].start * space.result.shape[2],
        false => sliding.part(&tile[1]).0.start * space.operands[0].layout.shape[2],
    }
}

impl Splitter<'_> {
    /// Narrows the patches to a tile, and returns its operands.
    pub(super) fn convolution(
        &mut self,
        space: &Space,
        patches: &mut Patches,
        tile: &Tile,
        copies: &mut Vec<(Edge, Edge)>,
    ) -> Vec<Edge> {
        for (axis, at) in patches.window.0.iter_mut().zip(PLANE) {
            *axis = space.dims[at].sliding.expect("a window slides along it").part(&tile[at]).1;
        }
        let fetch = |(operand, order): (usize, &[&[usize]; 4])| {
            let view = space.operand_of(operand, tile);
            let shape: Dims = order
                .iter()
                .map(|dims| dims.iter().map(|&it| view.layout.shape[it]).product())
                .collect();
            // The kernel steps through an image by itself.
            let folded = |edge: &Edge| {
                edge.layout
                    .reshape(&shape)
                    .filter(|it| operand == 0 || shape[3] == 1 || it.strides[3] == 1)
            };
            let view = view.with(view.layout.permute(&order.concat()));
            let edge = self.fetch(&view, &|_, edge| folded(edge).is_some(), copies);
            edge.with(folded(&edge).expect("a copy is dense"))
        };
        orders(patches.sums_positions)[..2].iter().enumerate().map(fetch).collect()
    }

    /// Narrows the window, and the places that it spreads to, to a tile.
    pub(super) fn pooling(
        &mut self,
        space: &Space,
        window: &mut Window,
        tile: &Tile,
        operands: &mut [Edge],
    ) {
        window.0[outermost(window)] =
            space.dims[1].sliding.expect("a window slides along it").part(&tile[1]).1;
        if let ([_, places], start @ 1..) = (operands, first_place(space, tile)) {
            *places =
                Edge::whole(self.offset(Function::Sub, places.clone(), start), places.layout.len());
        }
    }

    /// Turns the places that a tile of a pooling found into places in the whole plane.
    pub(super) fn in_whole_plane(
        &mut self,
        space: &Space,
        op: &Op,
        tile: &Tile,
        found: NodeId,
    ) -> NodeId {
        match op {
            Op::Routine(it) if matches!(**it, Routine::Pool { finds_largest: true, .. }) => {
                let places = Edge::whole(found, self.split.graph.nodes[found].len);
                self.offset(Function::Add, places, first_place(space, tile))
            }
            _ => found,
        }
    }

    /// Constants are run-time arguments, so the number is one element of an iota instead.
    fn offset(&mut self, function: Function, places: Edge, number: usize) -> NodeId {
        let iota = self.computed(Op::Iota, Vec::new(), DType::I32, number + 1);
        let number =
            Layout { offset: number, ..Layout::dense(&[]) }.broadcast(&places.layout.shape);
        self.map(function, &[places, Edge::to(iota, number)], DType::I32)
    }
}
