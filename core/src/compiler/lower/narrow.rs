//! Casts a factor to f16 for the matrix units, once for all the products that take it.

use super::Lowering;
use crate::{
    DType, Result,
    ir::{
        graph::{Edge, Layout},
        program::{Access, Epilogue, Expr, Kernel, Matrix, Narrow, Narrowed, View, WORD},
    },
};

impl Lowering<'_> {
    /// `input` is so many lines of `len` elements.
    pub(super) fn narrow(
        &mut self,
        input: Expr,
        [lines, len]: [usize; 2],
    ) -> Result<(Access, Narrowed)> {
        let pitch = len.next_multiple_of(WORD);
        let to = self.temporary(DType::F16, lines * (pitch + WORD))?;
        self.emit(Kernel::Narrow(Narrow { input, lines, len }), Epilogue::plain(to.clone()));
        Ok((to, Narrowed { pitch, powers: lines * pitch }))
    }

    /// Whether the copy of so many lines fits in one buffer. That of 16-bit ones is larger than they are.
    pub(super) fn can_narrow(&self, [lines, len]: [usize; 2]) -> bool {
        let count = lines.saturating_mul(len.next_multiple_of(WORD) + WORD);
        count <= DType::F16.elements_in(self.target.max_buffer_bytes).min(i32::MAX as usize)
    }

    /// The left operand of a product. Batches that share it share its copy.
    pub(super) fn narrow_matrix(&mut self, edge: &Edge) -> Result<(Matrix, Narrowed)> {
        let (layout, batch_dims) = (&edge.layout, edge.layout.shape.len() - 2);
        let mut distinct = edge.clone();
        for dim in (0..batch_dims).filter(|&dim| layout.strides[dim] == 0) {
            distinct.layout.shape[dim] = 1;
        }
        let (rows, depth) = (layout.shape[batch_dims], layout.shape[batch_dims + 1]);
        // Only the latest is kept, since one that lasted from the forward pass to the backward would take room.
        let (mut start, narrowed) = match self.last_narrowed.take().filter(|it| it.0 == distinct) {
            Some((_, known)) => known,
            None => {
                let input = Expr::load(self.access(&distinct)?);
                self.narrow(input, [distinct.layout.len() / depth, depth])?
            }
        };
        let mut batches = Layout::dense(&distinct.layout.shape[..batch_dims]);
        batches.strides.iter_mut().for_each(|it| *it *= (rows * narrowed.pitch) as isize);
        self.last_narrowed = Some((distinct, (start.clone(), narrowed)));
        start.view = View::fixed(&batches.broadcast(&layout.shape[..batch_dims]));
        Ok((
            Matrix { start, lines: rows, line_stride: narrowed.pitch as isize, depth_stride: 1 },
            narrowed,
        ))
    }
}
