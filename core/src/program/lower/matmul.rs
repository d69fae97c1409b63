//! Cuts a matrix product into pieces that each read one shard of the right operand.
//!
//! Pieces that differ in their columns write different results. Pieces that differ in depth add
//! up in a temporary, and the last of them runs the epilogue.

use std::ops::Range;

use super::Lowering;
use crate::{
    DType, Result,
    graph::{Dims, Edge, Layout, Op, TracedNode},
    program::{Access, Epilogue, Kernel, Matmul, Matrix, Unfolding, View},
};

/// A part of the right operand.
struct Piece {
    depth: Range<usize>,
    first_column: usize,
    matrix: Matrix,
}

/// The last two dimensions of a layout, as (size, stride).
fn matrix_dims(layout: &Layout) -> [(usize, isize); 2] {
    [2, 1].map(|back| layout.shape.len() - back).map(|dim| (layout.shape[dim], layout.strides[dim]))
}

fn batch_runs(layout: &Layout) -> Dims<(usize, isize)> {
    layout.permute(&(0..layout.shape.len() - 2).collect::<Vec<_>>()).runs()
}

impl Matrix {
    fn skip_depth(&self, steps: usize) -> Self {
        let mut matrix = self.clone();
        let (view, skipped) = (&mut matrix.start.view, steps as isize * self.depth_stride);
        view.offset.fixed = view.offset.fixed.wrapping_add_signed(skipped as i32);
        view.aligned &= skipped % 4 == 0;
        matrix
    }
}

impl Lowering<'_> {
    pub(super) fn matmul(
        &mut self,
        node: &TracedNode,
        twin: Option<&TracedNode>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let [lhs, rhs] = &node.operands[..] else { unreachable!("a matmul has two operands") };
        let [(rows, line_stride), (depth, depth_stride)] = matrix_dims(&lhs.layout);
        let batches: usize = lhs.layout.shape.iter().rev().skip(2).product();
        let result_width = node.len / batches / rows;
        let start = self.batch_starts(lhs)?;
        let lhs = Matrix { start, lines: rows, line_stride, depth_stride };
        let (pieces, patches) = if let Some(Op::Convolve(patches)) = node.op() {
            let start = self.batch_starts(rhs)?;
            let matrix = Matrix { start, lines: result_width, line_stride: 0, depth_stride: 0 };
            (vec![Piece { depth: 0..depth, first_column: 0, matrix }], Some(**patches))
        } else {
            (self.pieces(rhs)?, None)
        };
        let image_stride = matrix_dims(&rhs.layout)[0].1 as usize;

        let twin = twin.map(|twin| self.batch_starts(&twin.operands[1])).transpose()?;

        let mut partial = None;
        for piece in pieces {
            for from in piece.depth.clone().step_by(self.target.max_serial_steps) {
                let to = piece.depth.end.min(from + self.target.max_serial_steps);
                if to < depth && partial.is_none() {
                    partial = Some(self.temporary(DType::F32, node.len)?);
                }
                let ending = match &partial {
                    Some(partial) if to < depth => Epilogue::plain(partial.clone()),
                    _ => epilogue.clone(),
                };
                let ending = match &partial {
                    Some(partial) if from > 0 => ending.after_adding(partial.clone()),
                    _ => ending,
                };
                let product = Matmul {
                    lhs: lhs.skip_depth(from),
                    rhs: piece.matrix.skip_depth(from - piece.depth.start),
                    twin: twin.clone(),
                    unfolding: patches.map(|patches| {
                        Box::new(Unfolding { patches, image_stride, first_step: from })
                    }),
                    batches,
                    depth: to - from,
                    first_column: piece.first_column,
                    result_width,
                };
                self.emit(Kernel::Matmul(product), ending);
            }
        }
        Ok(())
    }

    fn batch_starts(&mut self, edge: &Edge) -> Result<Access> {
        let mut access = self.access(edge)?;
        access.view.runs = batch_runs(&edge.layout);
        Ok(access)
    }

    fn pieces(&mut self, rhs: &Edge) -> Result<Vec<Piece>> {
        let [(depth, depth_stride), (lines, line_stride)] = matrix_dims(&rhs.layout);
        let piece = |start, depth, columns: Range<usize>| Piece {
            depth,
            first_column: columns.start,
            matrix: Matrix { start, lines: columns.len(), line_stride, depth_stride },
        };

        // One dimension must step through the stored rows, and the other stay within a row.
        let unbatched = batch_runs(&rhs.layout).iter().all(|&(_, stride)| stride == 0);
        let cut = self.graph.nodes[rhs.node].shards().filter(|_| unbatched).and_then(|sharding| {
            let row_len = sharding.row_len;
            let within_row = |size: usize, stride: isize| {
                stride >= 0
                    && rhs.layout.offset % row_len + (size - 1) * (stride as usize) < row_len
            };
            let by_columns = line_stride == row_len as isize && within_row(depth, depth_stride);
            let by_depth = depth_stride == row_len as isize && within_row(lines, line_stride);
            (by_columns || by_depth).then_some((sharding, by_columns))
        });
        let Some((sharding, by_columns)) = cut else {
            return Ok(vec![piece(self.batch_starts(rhs)?, 0..depth, 0..lines)]);
        };

        let (total, dtype) =
            (if by_columns { lines } else { depth }, self.graph.nodes[rhs.node].dtype);
        let mut pieces = Vec::new();
        let mut done = 0;
        while done < total {
            let first = rhs.layout.offset + done * sharding.row_len;
            let (shard, offset) = (first / sharding.shard_len, first % sharding.shard_len);
            let end = total.min(done + (sharding.shard_len - offset).div_ceil(sharding.row_len));
            let view = View {
                runs: batch_runs(&rhs.layout),
                offset: offset.into(),
                aligned: offset.is_multiple_of(4),
            };
            let start = Access { buffer: self.shard(rhs.node, shard)?, dtype, view };
            pieces.push(match by_columns {
                true => piece(start, 0..depth, done..end),
                false => piece(start, done..end, 0..lines),
            });
            done = end;
        }
        Ok(pieces)
    }
}
