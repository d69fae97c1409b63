//! Cuts a long matrix product into pieces along its depth. If it has too few results to fill a GPU,
//! they run side by side and a reduction adds them up. So they do if a few sums of f32 are long, which
//! keeps those accurate. If there are many, or it is too long for one launch, they add up in a temporary,
//! and the last of them runs the epilogue.

use super::{LONG_SUM, Lowering};
use crate::{
    DType, Result,
    base::SERVES_MODELS,
    ir::{
        graph::{Edge, Fold, Layout, Op, TracedNode},
        program::{
            Access, Epilogue, Expr, Gathering, Kernel, MAX_MATVEC_ROWS, Matmul, Matrix, Unfolding,
            View, WORD,
        },
    },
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

impl Matmul {
    /// Narrower factors have larger errors of their own.
    fn has_long_sums(&self) -> bool {
        self.depth > LONG_SUM
            && [&self.lhs, &self.rhs].iter().all(|it| it.start.dtype == DType::F32)
    }
}

impl Lowering<'_> {
    pub(super) fn matmul(
        &mut self,
        node: &TracedNode,
        twin: Option<&TracedNode>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let [left, rhs, index @ ..] = &node.operands[..] else {
            unreachable!("a matmul has two factors")
        };
        let gathering = match (node.op(), index) {
            (Some(&Op::GatheredMatmul { first, .. }), [index]) if SERVES_MODELS => {
                Some(Box::new(Gathering {
                    index: self.access(index)?,
                    held: first..first + rhs.layout.shape[0],
                }))
            }
            _ => None,
        };
        let [(rows, line_stride), (depth, depth_stride)] = matrix_dims(&left.layout);
        let batches: usize = left.layout.shape.iter().rev().skip(2).product();
        let columns = node.len / batches / rows;
        let start = self.batch_starts(left)?;
        let lhs = Matrix { start, lines: rows, line_stride, depth_stride };
        let [(_, outer_stride), (_, inner_stride)] = matrix_dims(&rhs.layout);
        let patches =
            if let Some(Op::Convolve(patches, _)) = node.op() { Some(**patches) } else { None };
        let is_matvec = if patches.is_some() {
            rows <= MAX_MATVEC_ROWS
        } else {
            !node.dtype.is_computed_f64()
                && self.target.is_matvec(&left.layout, &rhs.layout, gathering.is_some())
        };
        let (line_stride, depth_stride) =
            if patches.is_some() { (0, 0) } else { (inner_stride, outer_stride) };
        let rhs =
            Matrix { start: self.batch_starts(rhs)?, lines: columns, line_stride, depth_stride };
        let second = twin.map(|twin| self.batch_starts(&twin.operands[1])).transpose()?;

        let Some(
            &(Op::Matmul(precision)
            | Op::GatheredMatmul { precision, .. }
            | Op::Convolve(_, precision)),
        ) = node.op()
        else {
            unreachable!("it is a product")
        };
        let (narrowed, norm, unfolding) = (None, None, None);
        let mut whole = Matmul {
            lhs,
            narrowed,
            rhs,
            twin: second,
            is_matvec,
            norm,
            unfolding,
            gathering,
            batches,
            depth,
            precision,
        };
        // Its depth is short enough for one launch already.
        if node.dtype.is_computed_f64() {
            self.emit(Kernel::Matmul(whole), epilogue);
            return Ok(());
        }
        if (self.target.uses_matrix_units()
            && whole.suits_matrix_units()
            && !whole.has_left_in_words())
            && (self.can_narrow([batches * rows, depth])
                && !epilogue.needs_atomics(whole.has_whole_quads()))
        {
            let (lhs, narrowed) = self.narrow_matrix(left)?;
            (whole.lhs, whole.narrowed) = (lhs, Some(narrowed));
        }
        if patches.is_none() && twin.is_none() && index.is_empty() {
            let for_speed = self.parts_for_speed(&whole).map(|parts| depth / parts);
            // With few results, those of the parts take less room than the factors.
            let has_few_results = for_speed.is_some() || rows.min(columns) <= MIN_PART / 4;
            let for_accuracy = (has_few_results && whole.has_long_sums()).then_some(MIN_PART);
            if let Some(part_size) = for_speed.into_iter().chain(for_accuracy).min() {
                return self.side_by_side(whole, part_size, node.len, epilogue);
            }
        }

        // The CPU's products sum in blocks of their own.
        let is_cut_short =
            whole.has_long_sums() && twin.is_none() && !self.target.has_strong_threads;
        let most = if is_cut_short { LONG_SUM / 2 } else { self.target.max_serial_steps };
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
                norm: None,
                gathering: whole.gathering.clone(),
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
    fn parts_for_speed(&self, product: &Matmul) -> Option<usize> {
        let (rows, depth) = (product.lhs.lines, product.depth);
        let side = match self.target.uses_matrix_units() && product.suits_matrix_units() {
            _ if product.is_matvec => 4,
            true => 64,
            false => 32,
        };
        let tiles = product.batches * rows.div_ceil(side) * product.rhs.lines.div_ceil(side);
        // The teams of a matvec share out a weight's depth already.
        let has_teams =
            self.target.has_fast_workgroups && product.is_matvec && product.rhs.depth_stride == 1;
        let shortest = if has_teams { 8 * MIN_PART } else { MIN_PART };
        let mut wanted = (self.target.parallelism / 4 / tiles).min(depth / shortest);
        if rows <= MAX_MATVEC_ROWS && product.rhs.depth_stride >= LONG_ROW {
            wanted = wanted.max(depth / self.target.max_streams);
        }
        // The parts of a narrowed line must be whole words.
        if product.narrowed.is_some() && !depth.is_multiple_of(WORD) {
            return None;
        }
        let units = depth >> depth.trailing_zeros().min(6);
        let parts = (2..=wanted).rev().find(|&parts| units.is_multiple_of(parts))?;
        (!self.target.has_strong_threads && depth / parts <= self.target.max_serial_steps)
            .then_some(parts)
    }

    fn side_by_side(
        &mut self,
        whole: Matmul,
        part_size: usize,
        len: usize,
        epilogue: Epilogue,
    ) -> Result<()> {
        let (full, rest) = (whole.depth / part_size, whole.depth % part_size);
        let parts = whole.depth.div_ceil(part_size);
        let partial = self.temporary(DType::F32, parts * len)?;
        for (first, count, depth) in [(0, full, part_size), (full, 1, rest)] {
            if depth == 0 {
                continue;
            }
            let [lhs, rhs] = [&whole.lhs, &whole.rhs].map(|it| {
                let mut matrix = it.skip_depth(first * part_size);
                matrix.start.view.runs.insert(0, (count, part_size as isize * it.depth_stride));
                matrix
            });
            let product =
                Matmul { lhs, rhs, batches: whole.batches * count, depth, ..whole.clone() };
            let view =
                View::fixed(&Layout { offset: first * len, ..Layout::dense(&[count * len]) });
            self.emit(Kernel::Matmul(product), Epilogue::plain(Access { view, ..partial }));
        }
        self.reduce(Expr::load(partial), Fold::Sum, [1, parts, len], epilogue)
    }

    fn batch_starts(&mut self, edge: &Edge) -> Result<Access> {
        self.starts(edge, edge.layout.shape.len() - 2)
    }
}
