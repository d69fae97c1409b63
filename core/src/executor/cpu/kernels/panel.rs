//! The operands of matrix products, a part at a time.

use std::ops::Range;

use smallvec::SmallVec;

use super::{Machine, patches::unfold};
use crate::{
    BlockFormat, DType,
    executor::cpu::{
        access::{Run, read_run},
        region::Region,
        simd::{Floats, vectorised},
    },
    ir::program::{Gathering, Matmul, Matrix, Unfolding},
};

/// The right operand, and its twin if it has one.
pub(super) fn right_sides(matmul: &Matmul) -> SmallVec<[Matrix; 2]> {
    let twin = matmul.twin.clone().map(|start| Matrix { start, ..matmul.rhs });
    [matmul.rhs.clone()].into_iter().chain(twin).collect()
}

/// Which matrix on the right a batch takes, if any.
pub(super) fn matrix_of(matmul: &Matmul, batch: usize, machine: &Machine<'_>) -> Option<usize> {
    let Some(Gathering { index, held }) = matmul.gathering() else { return Some(batch) };
    let number = machine.region(index.buffer).slice::<u32>(machine.address(&index.view, batch), 1)
        [0] as usize;
    held.contains(&number).then(|| number - held.start)
}

/// Some lines of one batch of an operand.
#[derive(Clone, Copy)]
pub(super) struct Panel<'a> {
    pub region: Region<'a>,
    pub dtype: DType,
    /// Steps through the lines.
    pub starts: Run,
    pub lines: usize,
    pub depth: usize,
    pub depth_stride: isize,
}

impl<'a> Panel<'a> {
    pub fn new(
        machine: &Machine<'a>,
        matrix: &Matrix,
        batch: usize,
        lines: Range<usize>,
        depth: usize,
    ) -> Self {
        let all =
            Run { address: machine.address(&matrix.start.view, batch), stride: matrix.line_stride };
        Self {
            region: machine.region(matrix.start.buffer),
            dtype: matrix.start.dtype,
            starts: Run { address: all.at(lines.start), ..all },
            lines: lines.len(),
            depth,
            depth_stride: matrix.depth_stride,
        }
    }

    /// Its format, if each line is a row of whole blocks.
    pub fn whole_blocks(self) -> Option<BlockFormat> {
        let sizes = self.starts.address | self.starts.stride.unsigned_abs() | self.depth;
        self.dtype
            .blocks()
            .filter(|it| self.depth_stride == 1 && sizes.is_multiple_of(it.block_len()))
    }

    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    pub fn some_lines(self, first: usize, lines: usize) -> Self {
        Self { starts: Run { address: self.starts.at(first), ..self.starts }, lines, ..self }
    }

    pub fn transposed(self) -> Self {
        let starts = Run { stride: self.depth_stride, ..self.starts };
        Self {
            starts,
            lines: self.depth,
            depth: self.lines,
            depth_stride: self.starts.stride,
            ..self
        }
    }

    /// Decodes it as dense [lines, depth].
    pub fn decode(self, out: &mut Vec<f32>) {
        out.resize(self.lines * self.depth, 0.0);
        vectorised(
            #[inline(always)]
            || {
                for (line, out) in bytemuck::cast_slice_mut(out).chunks_mut(self.depth).enumerate()
                {
                    let run = Run { address: self.starts.at(line), stride: self.depth_stride };
                    read_run(self.region, self.dtype, run, out);
                }
            },
        );
    }

    /// Some lines of the patches of the images that it points to.
    pub fn patches<'b>(
        self,
        unfolding: &Unfolding,
        lines: Range<usize>,
        scratch: &'b mut Vec<f32>,
    ) -> Floats<'b> {
        let steps = unfolding.first_step..unfolding.first_step + self.depth;
        let (sides, line_stride, depth_stride) = match unfolding.patches.sums_positions {
            true => ([lines, steps], self.depth as isize, 1),
            false => ([steps, lines], 1, self.lines as isize),
        };
        unfold(unfolding, (self.region, self.starts.address), sides, scratch);
        Floats { values: scratch, line_stride, depth_stride }
    }

    pub fn floats<'b>(self, scratch: &'b mut Vec<f32>) -> Floats<'b>
    where
        'a: 'b,
    {
        let (line_stride, depth_stride) = (self.starts.stride, self.depth_stride);
        if self.dtype == DType::F32 && line_stride >= 0 && depth_stride >= 0 {
            let span =
                (self.lines - 1) * line_stride as usize + (self.depth - 1) * depth_stride as usize;
            let values = self.region.slice(self.starts.address, span + 1);
            return Floats { values, line_stride, depth_stride };
        }
        if line_stride == 1 {
            self.transposed().decode(scratch);
            return Floats { values: scratch, line_stride: 1, depth_stride: self.lines as isize };
        }
        self.decode(scratch);
        Floats { values: scratch, line_stride: self.depth as isize, depth_stride: 1 }
    }
}
