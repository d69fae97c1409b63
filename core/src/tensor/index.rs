//! Reading by index. An index that is out of range is an error: at the call if the indices came
//! from the host, and otherwise from the eval, or from a read after a compiled call.

use super::{HostCheck, Tensor, dims::broadcast_shapes, scatter::Bins, scope};
use crate::{
    DType, ErrorKind, Result, Shareable,
    base::{Site, Violation, require},
    ir::graph::{Fold, Op},
};

#[coracle_derive::ops]
impl Tensor {
    /// The positions of one dimension that a 1-d `index` lists.
    #[track_caller]
    pub fn index_select(&self, dim: isize, index: &Self) -> Result<Self> {
        let _site = Site::enter("index_select");
        let (x, axis) = self.with_axis("index_select", dim)?;
        require!(
            index.ndim() <= 1 && (self.ndim() > 0 || index.numel() == 1),
            "index_select",
            "the index has shape {:?}, and must be 1-d; a 0-d tensor takes just one",
            index.shape()
        );
        let picked = x.checked_pick("index_select", axis, &index.along(axis, x.ndim())?)?;
        if self.ndim() == 0 { picked.reshaped(&[]) } else { Ok(picked) }
    }

    /// For each of these indices, that row of `weight`. Only those rows are paged in.
    #[track_caller]
    pub fn embedding(&self, weight: &Self) -> Result<Self> {
        let _site = Site::enter("embedding");
        let shape = weight.shape();
        require!(shape.len() == 2, "embedding", "the weight has shape {shape:?}, and must be 2-d");
        let picked = weight.checked_pick("embedding", 0, &self.along(0, 2)?)?;
        picked.reshaped(&[self.shape(), &shape[1..]].concat())
    }

    /// Each element comes from its own position, but with `index` in place of that along `dim`. The
    /// result has the shape of `index`.
    #[track_caller]
    pub fn gather(&self, dim: isize, index: &Self) -> Result<Self> {
        let _site = Site::enter("gather");
        let (x, axis) = self.with_axis("gather", dim)?;
        if index.numel() == 0 {
            return Ok(Self::zeros(index.shape(), self.dtype().computed(), &self.0.device)?
                .ignoring(&[self]));
        }
        let (rows, _) = index.with_axis("gather", 0)?;
        let table = x.corner("gather", rows.shape(), Some(axis))?;
        table.checked_pick("gather", axis, &rows)?.reshaped(index.shape())
    }

    /// Like [`gather`](Self::gather), but the other dimensions broadcast, and negative indices
    /// count from the end. With no `dim`, both tensors are flattened.
    #[track_caller]
    pub fn take_along_dim(&self, indices: &Self, dim: impl Into<Option<isize>>) -> Result<Self> {
        let _site = Site::enter("take_along_dim");
        const OP: &str = "take_along_dim";
        let Some(dim) = dim.into() else {
            return self.flatten(0, -1)?.take_along_dim(&indices.flatten(0, -1)?, 0);
        };
        let (shape, given) = (self.shape(), indices.shape());
        require!(
            shape.len() == given.len(),
            OP,
            "shapes {shape:?} and {given:?} differ in dimensions"
        );
        let axis = self.axis(OP, dim)?;
        let mut common =
            broadcast_shapes(OP, &self.shape_with(axis, 1), &indices.shape_with(axis, 1))?;
        common[axis] = shape[axis];
        self.broadcast(&common).pick(axis, &indices.wrapped(OP, shape[axis])?)
    }

    /// A 1 at each of these indices, in a new last dimension of zeros. The result is `i32`.
    #[track_caller]
    pub fn one_hot(&self, num_classes: usize) -> Result<Self> {
        let _site = Site::enter("one_hot");
        let classes = self.valid_indices("one_hot", num_classes, None)?;
        classes.unsqueeze(-1)?.eq(Self::arange(num_classes, &self.0.device)?)?.to_dtype(DType::I32)
    }

    /// Its first `sizes` positions, and all those of the dimension `whole`.
    pub(super) fn corner(
        &self,
        op: &'static str,
        sizes: &[usize],
        whole: Option<usize>,
    ) -> Result<Self> {
        let cut = (0..sizes.len()).filter(|&axis| Some(axis) != whole);
        require!(
            sizes.len() == self.ndim() && cut.clone().all(|axis| sizes[axis] <= self.shape()[axis]),
            op,
            "an index of shape {sizes:?} does not fit within shape {:?}",
            self.shape()
        );
        let cut = cut.filter(|&axis| sizes[axis] < self.shape()[axis]);
        Ok(cut.fold(self.clone(), |tensor, axis| tensor.sliced(axis, 0, sizes[axis], 1)))
    }

    fn checked_pick(&self, op: &'static str, axis: usize, index: &Self) -> Result<Self> {
        let (index, checked) = index.check_on_host(op, self.shape()[axis], |it| it)?;
        let shape = self.shape_with(axis, index.shape()[axis]);
        require!(
            self.numel() > 0 || shape.contains(&0),
            op,
            "dimension {axis} of shape {:?} is empty",
            self.shape()
        );
        self.pick_as(op, axis, &index, checked)
    }

    /// Reads along `axis` at indices that are known to be in range. In the other dimensions `index`
    /// has this tensor's sizes, or 1.
    pub(crate) fn pick(&self, axis: usize, index: &Self) -> Result<Self> {
        self.pick_as("gather", axis, index, true)
    }

    fn pick_as(&self, op: &'static str, axis: usize, index: &Self, checked: bool) -> Result<Self> {
        let (rows, row_stride) = (self.shape()[axis], self.0.view.layout.strides[axis]);
        let site = (!checked).then(|| Site::current(op));
        if let Some(site) = site
            && let Some(harmless) = scope::check_late(index, rows, site)?
        {
            return self.pick_as(op, axis, &harmless, true);
        }
        let shape = self.shape_with(axis, index.shape()[axis]);
        super::dims::intermediate_count(op, &shape)?;
        let table = self.with_layout(self.0.view.layout.slice(axis, 0, 1, 1).broadcast(&shape));
        let operands = [&table, &index.broadcast(&shape).to_dtype(DType::I32)?];
        let picked = Self::compute(
            op,
            Op::Gather { rows, held: 0..rows, row_stride, checked },
            &operands,
            &[],
            &shape,
            self.dtype(),
        )?;
        site.into_iter().for_each(|site| _ = picked.node().site.set(site));
        let index = index.clone();
        Ok(picked.record(&[self], move |grad, _| {
            // The gradient may be read though the result never is.
            let index =
                if checked { index.clone() } else { index.valid_indices(op, rows, None)? };
            Bins::new(&index, axis, rows)?.fold(Fold::Sum, grad)
        }))
    }

    /// These indices as `i32`, with a check that they are below `size`. `ignored` becomes 0.
    pub(super) fn valid_indices(
        &self,
        op: &'static str,
        size: usize,
        ignored: Option<i64>,
    ) -> Result<Self> {
        let (indices, checked) =
            self.check_on_host(op, size, move |it| if Some(it) == ignored { 0 } else { it })?;
        let indices =
            ignored.map_or(Ok(indices.clone()), |it| indices.eq(it)?.where_cond(0, &indices))?;
        if checked { Ok(indices) } else { indices.checked_on_device(op, size) }
    }

    /// This 0-d index as `i32`, with a check that it is at most `last`.
    pub(super) fn valid_position(&self, op: &'static str, last: usize) -> Result<Self> {
        require!(
            self.ndim() == 0,
            op,
            "the position has shape {:?}, and must be 0-d",
            self.shape()
        );
        self.valid_indices(op, last + 1, None)
    }

    /// These indices as `i32`, checked, with negative ones counted from `size`.
    pub(super) fn wrapped(&self, op: &'static str, size: usize) -> Result<Self> {
        let (indices, checked) =
            self.check_on_host(op, size, move |it| if it < 0 { it + size as i64 } else { it })?;
        let is_negative = indices.lt(0)?.logical_and(&indices.ge(-(size as i64))?)?;
        let indices = is_negative.where_cond(indices.add(size as i64)?, &indices)?;
        if checked { Ok(indices) } else { indices.checked_on_device(op, size) }
    }

    /// This 0-d integer, whose eval fails unless it is zero. It may be the index of a [`Violation`].
    pub(crate) fn checked_zero(&self) -> Result<Self> {
        Self::arange(1, self.device())?.index_select(0, &self.reshape(1)?)?.reshape(())
    }

    /// This tensor, whose eval fails if any of `is_bad` is true.
    pub(crate) fn unless(&self, is_bad: &Self, violation: Violation) -> Result<Self> {
        let code = is_bad.any((), false)?.where_cond(violation.index(), 0)?;
        // Zeros then, so that nothing runs on bad data even where a check is put off.
        code.checked_zero()?.bitwise_or(code)?.eq(0)?.where_cond(self, false)
    }

    fn checked_on_device(&self, op: &'static str, size: usize) -> Result<Self> {
        Self::arange(size, &self.0.device)?
            .checked_pick(op, 0, &self.along(0, 1)?)?
            .reshaped(self.shape())
    }

    /// These indices as `i32`, and whether the host has them. If so it checks that, once adjusted,
    /// they are below `size`.
    fn check_on_host(
        &self,
        op: &'static str,
        size: usize,
        adjust: impl Fn(i64) -> i64 + Shareable + 'static,
    ) -> Result<(Self, bool)> {
        require!(self.dtype().is_integer(), op, "indices must be integers, not {}", self.dtype());
        let indices = self.as_indices(op)?;
        // What is being compiled can be checked only as it is given.
        let given = if self.dtype() == DType::I64 { self } else { &indices };
        let checked = given.checked_on_host(HostCheck::new(move |indices| {
            let bad = indices.map(i64::from).find(|&it| !(0..size as i64).contains(&adjust(it)));
            bad.map_or(Ok(()), |index| Err(ErrorKind::Index { index, size }.into()))
        }))?;
        Ok((indices, checked))
    }
}
