//! Cuts a long matrix product into pieces along its depth. They add up in a temporary, and the last
//! of them runs the epilogue.

use super::Lowering;
use crate::{
    DType, Result,
    graph::{Dims, Edge, Layout, Op, TracedNode},
    program::{Access, Epilogue, Kernel, Matmul, Matrix, Unfolding},
};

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
        let columns = node.len / batches / rows;
        let start = self.batch_starts(lhs)?;
        let lhs = Matrix { start, lines: rows, line_stride, depth_stride };
        let [(_, outer_stride), (_, inner_stride)] = matrix_dims(&rhs.layout);
        let patches =
            if let Some(Op::Convolve(patches)) = node.op() { Some(**patches) } else { None };
        let (line_stride, depth_stride) =
            if patches.is_some() { (0, 0) } else { (inner_stride, outer_stride) };
        let rhs =
            Matrix { start: self.batch_starts(rhs)?, lines: columns, line_stride, depth_stride };
        let twin = twin.map(|twin| self.batch_starts(&twin.operands[1])).transpose()?;

        let most = self.target.max_serial_steps;
        let partial = (depth > most).then(|| self.temporary(DType::F32, node.len)).transpose()?;
        for from in (0..depth).step_by(most) {
            let to = depth.min(from + most);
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
                rhs: rhs.skip_depth(from),
                twin: twin.clone(),
                unfolding: patches.map(|patches| {
                    Box::new(Unfolding {
                        patches,
                        image_stride: outer_stride as usize,
                        first_step: from,
                    })
                }),
                batches,
                depth: to - from,
            };
            self.emit(Kernel::Matmul(product), ending);
        }
        Ok(())
    }

    fn batch_starts(&mut self, edge: &Edge) -> Result<Access> {
        let mut access = self.access(edge)?;
        access.view.runs = batch_runs(&edge.layout);
        Ok(access)
    }
}
