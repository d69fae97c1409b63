//! Products in which each row takes one matrix of a stack, as the tokens of a mixture take their experts.

use super::{Tensor, autocast::of_product, promote::promote, scatter::Bins};
use crate::{
    DType, Result,
    base::{Site, require},
    ir::graph::{Fold, Op},
};

/// A tile has at most so many rows. Up to the second number it has all that a matrix usually gets, and past that half.
const MAX_TILE: usize = 256;
const SHORT_TILE: usize = 32;

/// The rows of a gathered product, in tiles whose rows all take one matrix. So many rows read a matrix once.
pub(crate) struct Groups {
    /// The matrix of each tile. Spare tiles name one past the last.
    matrices: Tensor,
    count: usize,
    /// Without these each row is a tile. They have the row in each slot of each tile, and the slot of each row.
    places: Option<[Tensor; 2]>,
}

impl Groups {
    /// `index` is [sources, choices] of i32 below `count`, and a row is one choice of one source.
    pub fn new(index: &Tensor, count: usize) -> Result<Self> {
        let (rows, device) = (index.numel(), index.device());
        let tile = match rows / count {
            0..2 => return Ok(Self { matrices: index.clone(), count, places: None }),
            usual @ 2..SHORT_TILE => 1 << usual.ilog2(),
            usual => (1 << (usual / 2).ilog2()).clamp(SHORT_TILE, MAX_TILE),
        };
        let (index, tiles) = (index.reshaped(&[rows])?, (rows + count * (tile - 1)) / tile);
        let order = index.contiguous()?.order_of_rows(false, count as u32)?;
        // Where each matrix's rows start in that order, and where its tiles end.
        let starts =
            index.pick(0, &order)?.searchsorted(&Tensor::arange(count + 1, device)?, false)?;
        let sizes = starts.sliced(0, 1, count, 1).sub(starts.sliced(0, 0, count, 1))?;
        let lengths = sizes.add(tile as i32 - 1)?.floor_divide(tile as i32)?;
        let ends = lengths.scan(Fold::Sum, 0, None)?;
        // What a matrix's slots are ahead of its rows' places in the order.
        let shifts = ends.sub(&lengths)?.mul(tile as i32)?.sub(starts.sliced(0, 0, count, 1))?;

        let matrices = ends.searchsorted(&Tensor::arange(tiles, device)?, true)?;
        let slots = Tensor::arange(tiles * tile, device)?.reshaped(&[tiles, tile])?;
        // A spare slot repeats some row, and its result is not used.
        let ranks =
            slots.sub(shifts.pick(0, &matrices.minimum(count as i32 - 1)?)?.unsqueeze(1)?)?;
        let in_slots = order.pick(0, &ranks.minimum(rows as i32 - 1)?.flatten(0, 1)?)?;
        let of_rows = order.order_of_rows(false, rows as u32)?.add(shifts.pick(0, &index)?)?;
        Ok(Self { matrices, count, places: Some([in_slots.reshaped(&[tiles, tile])?, of_rows]) })
    }

    /// From [sources, width] to [tiles.., rows, width].
    pub fn gather(&self, x: &Tensor) -> Result<Tensor> {
        let (sources, width) = (x.shape()[0], x.shape()[1]);
        let Some([in_slots, of_rows]) = &self.places else {
            return x.reshaped(&[sources, 1, 1, width])?.expand([
                sources,
                self.matrices.shape()[1],
                1,
                width,
            ]);
        };
        let taken = in_slots.floor_divide((of_rows.numel() / sources) as i32)?;
        x.pick(0, &taken.along(0, 2)?)?.reshaped(&[in_slots.shape(), &[width]].concat())
    }

    /// From the tiles back to [rows, width].
    pub fn scatter(&self, tiles: &Tensor) -> Result<Tensor> {
        let slots = tiles.flatten(0, -2)?;
        self.places
            .as_ref()
            .map_or(Ok(slots.clone()), |[_, of_rows]| slots.pick(0, &of_rows.along(0, 2)?))
    }

    /// Each tile by its matrix of `weights` [count, outputs, inputs], plus its row of `bias`.
    pub fn linear(
        &self,
        tiles: &Tensor,
        weights: &Tensor,
        bias: Option<&Tensor>,
    ) -> Result<Tensor> {
        let product = tiles.gathered_product(&weights.transpose(1, 2)?, &self.matrices)?;
        let Some(bias) = bias else { return Ok(product) };
        let rows = bias
            .as_factor()?
            .pick(0, &self.matrices.minimum(self.count as i32 - 1)?.along(0, 2)?)?;
        product.add(rows.reshaped(&product.shape_with(product.ndim() - 2, 1))?)
    }
}

#[coracle_derive::ops]
impl Tensor {
    /// Like [`linear`](Self::linear), but each row of this [.., inputs] meets several matrices of `weights` [count, outputs, inputs]:
    /// those that its row of `index` [.., choices] names. The result is [.., choices, outputs].
    ///
    /// The index stays on the device. Many rows are grouped by their matrices there, so each is read about once.
    #[track_caller]
    pub fn gathered_linear(&self, weights: &Self, index: &Self) -> Result<Self> {
        const OP: &str = "gathered_linear";
        let _site = Site::enter(OP);
        [self, weights].iter().try_for_each(|it| it.require_float(OP))?;
        let fits = match (self.shape(), weights.shape(), index.shape()) {
            ([rows @ .., inputs], [_, _, depth], [same @ .., _]) => rows == same && inputs == depth,
            _ => false,
        };
        require!(
            fits,
            OP,
            "input {:?}, weights {:?} and index {:?} must be [.., inputs], [count, outputs, inputs] and [.., choices]",
            self.shape(),
            weights.shape(),
            index.shape()
        );
        let (count, shape) = (weights.shape()[0], [index.shape(), &weights.shape()[1..2]].concat());
        let index = index.valid_indices(OP, count, None)?;
        if index.numel() == 0 || weights.numel() == 0 {
            let dtype = of_product(promote(self.dtype(), weights.dtype()));
            return Ok(Self::zeros(shape, dtype, self.device())?.ignoring(&[self, weights]));
        }
        let groups = Groups::new(&index.unsqueeze(0)?.flatten(0, -2)?, count)?;
        let tiles = groups.gather(&self.unsqueeze(0)?.flatten(0, -2)?)?;
        groups.scatter(&groups.linear(&tiles, weights, None)?)?.reshaped(&shape)
    }

    /// [batch.., m, k] by the matrices of `stack` [count, k, n] that `index` [batch..] names. Past the last it gives zeros.
    fn gathered_product(&self, stack: &Self, index: &Self) -> Result<Self> {
        let dtype = of_product(promote(self.dtype(), stack.dtype()));
        let (left, stack, index) =
            (self.as_factor()?, stack.as_factor()?, index.to_dtype(DType::I32)?);
        let precision = self.device().matmul_precision().of([left.dtype(), stack.dtype()]);
        let (op, shape) = (
            Op::GatheredMatmul { precision, first: 0 },
            left.shape_with(left.ndim() - 1, stack.shape()[2]),
        );
        let product =
            Self::compute("gathered matmul", op, &[&left, &stack, &index], &[], &shape, dtype)?;
        if !(left.requires_grad() || stack.requires_grad()) {
            return Ok(product);
        }
        // Each operand is saved only for the other's gradient.
        let saved = [(&stack, &left), (&left, &stack)]
            .map(|(it, of)| of.requires_grad().then(|| it.clone()));
        let count = stack.shape()[0];
        Ok(product.record(&[&left, &stack], move |grad, operand| {
            let other = saved[operand].as_ref().expect("this gradient is wanted");
            if operand == 0 {
                return grad.gathered_product(&other.transpose(1, 2)?, &index);
            }
            // Spare tiles have no gradient, so they may add to any matrix. It is laid out as weights are.
            let each = grad.transpose(-2, -1)?.matmul(other)?.flatten(0, -3)?;
            let bins = Bins::new(&index.minimum(count as i32 - 1)?.along(0, 3)?, 0, count)?;
            bins.fold(Fold::Sum, &each)?.transpose(1, 2)
        }))
    }
}
