//! Cuts a long matrix product into pieces along its depth. If it has too few results to fill a GPU,
//! they run side by side and a reduction adds them up. If it is only too long for one launch, they add
//! up in a temporary, and the last of them runs the epilogue.

use super::Lowering;
use crate::{
    DType, MatmulPrecision, Result,
    graph::{Edge, Fold, Layout, Op, TracedNode},
    program::{Access, Epilogue, Expr, Kernel, MAX_MATVEC_ROWS, Matmul, Matrix, Reduce, Unfolding},
};

/// With shorter pieces, the reduction costs more than splitting gains.
const MIN_PART: usize = 512;
/// From this stride on, each step of depth lies in another page of memory.
const LONG_ROW: isize = 2048;

/// The last two dimensions of a layout, as (size, stride).
fn matrix_dims(layout: &Layout) -> [(usize, isize); 2] {
    [2, 1].map(|back| layout.shape.len() - back).map(|dim| (layout.shape[dim], layout.strides[dim]))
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

        let precision = match node.op() {
            Some(&Op::Matmul(precision)) => precision,
            _ => MatmulPrecision::Highest,
        };
        let whole = Matmul { lhs, rhs, twin, unfolding: None, batches, depth, precision };
        if let Some(parts) = self.parts_side_by_side(&whole).filter(|_| patches.is_none()) {
            return self.side_by_side(whole, parts, node.len, epilogue);
        }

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
                lhs: whole.lhs.skip_depth(from),
                rhs: whole.rhs.skip_depth(from),
                twin: whole.twin.clone(),
                unfolding: patches.map(|patches| {
                    Box::new(Unfolding {
                        patches,
                        image_stride: outer_stride as usize,
                        first_step: from,
                    })
                }),
                depth: to - from,
                ..whole
            };
            self.emit(Kernel::Matmul(product), ending);
        }
        Ok(())
    }

    /// They are of equal length, and as aligned as the whole.
    fn parts_side_by_side(&self, product: &Matmul) -> Option<usize> {
        let (rows, depth) = (product.lhs.lines, product.depth);
        let side = if rows <= MAX_MATVEC_ROWS { 4 } else { 32 };
        let tiles = product.batches * rows.div_ceil(side) * product.rhs.lines.div_ceil(side);
        let mut wanted = (self.target.parallelism / 4 / tiles).min(depth / MIN_PART);
        if rows <= MAX_MATVEC_ROWS && product.rhs.depth_stride >= LONG_ROW {
            wanted = wanted.max(depth / self.target.max_streams);
        }
        let units = depth >> depth.trailing_zeros().min(5);
        let parts = (2..=wanted).rev().find(|&parts| units.is_multiple_of(parts))?;
        let applies = product.twin.is_none() && !self.target.has_strong_threads;
        (applies && depth / parts <= self.target.max_serial_steps).then_some(parts)
    }

    fn side_by_side(
        &mut self,
        mut product: Matmul,
        parts: usize,
        len: usize,
        epilogue: Epilogue,
    ) -> Result<()> {
        (product.batches, product.depth) = (product.batches * parts, product.depth / parts);
        for matrix in [&mut product.lhs, &mut product.rhs] {
            matrix.start.view.runs.insert(0, (parts, product.depth as isize * matrix.depth_stride));
        }
        let partial = self.temporary(DType::F32, parts * len)?;
        self.emit(Kernel::Matmul(product), Epilogue::plain(partial.clone()));
        let (input, fold) = (Expr::load(partial), Fold::Sum);
        let sum = Reduce { input, fold, outer: 1, len: parts, inner: len, part_size: parts };
        self.emit(Kernel::Reduce(sum), epilogue);
        Ok(())
    }

    fn batch_starts(&mut self, edge: &Edge) -> Result<Access> {
        self.starts(edge, edge.layout.shape.len() - 2)
    }
}
