//! Items sorted into groups once, for any number of folds. There is no atomic, so every run gives the
//! same bits.

use std::sync::Arc;

use super::{Aggregation, launch, parts, rows_that_fit};
use crate::{
    DType, Result, Tensor,
    base::require,
    ir::graph::{Aggregate, Fold, Geometric, Held},
};

const OP: &str = "aggregate";
/// The fewest items in a block.
const MIN_BLOCK: usize = 256;

/// Cloning it shares the sort. Rows are f32 [rows, width] here, unless a method takes an op's name.
#[derive(Clone, Debug)]
pub(super) struct Grouping {
    /// Each item's group. With -1 it is padding, and in none.
    pub index: Tensor,
    pub groups: usize,
    has_padding: bool,
    parts: Arc<[Part]>,
}

/// As many items as can be sorted within the budget.
#[derive(Debug)]
struct Part {
    order: Tensor,
    /// The other end of each edge, in that order.
    others: Option<Tensor>,
    /// Where each group starts and ends in that order.
    ranges: Tensor,
    /// The length of a block, and the range of each. It is empty unless all of it is in one group.
    blocks: Option<(usize, Tensor)>,
}

impl Part {
    fn new(keys: Tensor, order: Tensor, others: Option<&Tensor>, groups: usize) -> Result<Self> {
        let (numbers, len) = (Tensor::arange(groups, keys.device())?, keys.numel());
        let ranges = [keys.searchsorted(&numbers, false)?, keys.searchsorted(&numbers, true)?];
        let block = MIN_BLOCK.max(len / (1 << 14));
        let blocks = (len > 2 * block).then(|| {
            let whole = keys.narrow(0, 0, len / block * block)?.reshape((-1, block))?;
            let is_in_one = whole.select(1, 0)?.eq(whole.select(1, -1)?)?;
            let starts = Tensor::arange(len / block, keys.device())?.mul(block as i64)?;
            let ends = starts.add(is_in_one.where_cond(block as i64, 0)?)?;
            Tensor::stack(&[starts, ends], 1).map(|it| (block, it))
        });
        let others = others.map(|it| it.pick(0, &order)).transpose()?;
        Ok(Self { order, others, ranges: Tensor::stack(&ranges, 1)?, blocks: blocks.transpose()? })
    }

    fn fold(
        &self,
        fold: Fold,
        table: &Tensor,
        rows: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let weights = weights.map(|it| it.pick(0, &self.order)).transpose()?;
        let (width, held) = (table.shape()[1], Held::all(table.shape()[0]));
        let over = |ranges: &Tensor, blocks: Option<(usize, &Tensor)>| {
            let (edges, has_weights, block) =
                (rows.numel(), weights.is_some(), blocks.map(|it| it.0));
            let kernel =
                Geometric::Aggregate(Aggregate { fold, width, held, edges, has_weights, block });
            let mut operands = vec![table, ranges, rows];
            operands.extend(weights.iter().chain(blocks.map(|it| it.1)));
            launch(OP, kernel, &operands, &[ranges.shape()[0], width], DType::F32)
        };
        match &self.blocks {
            Some((block, ranges)) => over(&self.ranges, Some((*block, &over(ranges, None)?))),
            None => over(&self.ranges, None),
        }
    }
}

/// Runs `work` on a tensor's rows, flattened and in f32, and gives its result their shape and dtype.
pub(super) fn by_rows(
    op: &'static str,
    x: &Tensor,
    rows: usize,
    work: impl FnOnce(Tensor) -> Result<Tensor>,
) -> Result<Tensor> {
    x.require_float(op)?;
    require!(x.shape().first() == Some(&rows), op, "{x:?} must have {rows} rows");
    let result = work(x.widened()?.reshape([rows, x.shape()[1..].iter().product()])?)?;
    result.reshape([&result.shape()[..1], &x.shape()[1..]].concat())?.to_dtype(x.dtype().computed())
}

impl Grouping {
    /// For edges, `others` are their other ends. An edge may be padding.
    pub fn new(
        index: &Tensor,
        groups: usize,
        others: Option<&Tensor>,
        is_sorted: bool,
    ) -> Result<Self> {
        let part = |(start, len)| {
            let keys = index.narrow(0, start, len)?;
            let (keys, order) = match is_sorted {
                true => (keys, Tensor::arange(len, index.device())?),
                false => keys.sort(0, false)?,
            };
            Part::new(keys, order.add(start as i64)?, others, groups)
        };
        let parts =
            parts(index.numel(), rows_that_fit(index, 1)).map(part).collect::<Result<_>>()?;
        Ok(Self { index: index.clone(), groups, has_padding: others.is_some(), parts })
    }

    /// How many items each group has, as a column.
    pub fn sizes(&self) -> Result<Tensor> {
        let none = Tensor::zeros([self.groups, 1], DType::I32, self.index.device())?;
        self.parts.iter().try_fold(none, |sum, Part { ranges, .. }| {
            sum.add(ranges.narrow(1, 1, 1)?.sub(ranges.narrow(1, 0, 1)?)?)
        })
    }

    /// With no gradient. An item's row is its own, or with `reads_others` that of its other end.
    fn fold(
        &self,
        fold: Fold,
        table: &Tensor,
        reads_others: bool,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (table, weights) = (table.detach().contiguous()?, weights.map(Tensor::detach));
        let mut folded = None::<Tensor>;
        for part in self.parts.iter().filter(|_| table.numel() > 0) {
            let rows = part.others.as_ref().filter(|_| reads_others).unwrap_or(&part.order);
            let own = part.fold(fold, &table, rows, weights.as_ref())?;
            folded = Some(match folded {
                Some(before) if fold == Fold::Max => before.maximum(own)?,
                Some(before) => before.add(own)?,
                None => own,
            });
        }
        folded.map_or_else(
            || Tensor::zeros([self.groups, table.shape()[1]], DType::F32, table.device()),
            Ok,
        )
    }

    pub fn sum(&self, items: &Tensor) -> Result<Tensor> {
        let this = self.clone();
        Ok(self
            .fold(Fold::Sum, items, false, None)?
            .record(&[items], move |grad, _| this.spread(grad)))
    }

    /// For each item, the row of its group.
    pub fn spread(&self, rows: &Tensor) -> Result<Tensor> {
        let (this, index) = (self.clone(), self.index.unsqueeze(1)?);
        let spread = match self.groups {
            0 => Tensor::zeros([index.numel(), rows.shape()[1]], DType::F32, rows.device())?,
            _ if self.has_padding => {
                self.unless_padding(&rows.detach().pick(0, &index.relu()?)?, 0.0)?
            }
            _ => rows.detach().pick(0, &index)?,
        };
        Ok(spread.record(&[rows], move |grad, _| this.sum(grad)))
    }

    pub fn unless_padding(&self, items: &Tensor, filler: f32) -> Result<Tensor> {
        match self.has_padding {
            true => self.index.unsqueeze(1)?.lt(0)?.where_cond(filler, items),
            false => Ok(items.clone()),
        }
    }

    fn max(&self, items: &Tensor) -> Result<Tensor> {
        let largest =
            self.sizes()?.gt(0)?.where_cond(self.fold(Fold::Max, items, false, None)?, 0)?;
        let (this, saved) = (self.clone(), [items.detach(), largest.clone()]);
        Ok(largest.record(&[items], move |grad, _| {
            let wins = saved[0].eq(this.spread(&saved[1])?)?;
            let winners = this.sum(&wins.to_dtype(DType::F32)?)?.maximum(1)?;
            wins.where_cond(this.spread(&grad.div(winners)?)?, 0)
        }))
    }

    /// Makes means of sums, if that is what is asked for.
    pub fn averaged(&self, sums: Tensor, how: Aggregation) -> Result<Tensor> {
        if how == Aggregation::Mean { sums.div(self.sizes()?.maximum(1)?) } else { Ok(sums) }
    }

    pub fn reduce(&self, op: &'static str, items: &Tensor, how: Aggregation) -> Result<Tensor> {
        by_rows(op, items, self.index.numel(), |items| match how {
            Aggregation::Max => self.max(&items),
            _ => self.averaged(self.sum(&items)?, how),
        })
    }

    pub fn softmax(&self, op: &'static str, items: &Tensor) -> Result<Tensor> {
        by_rows(op, items, self.index.numel(), |items| {
            let below = items.sub(self.spread(&self.max(&items.detach())?)?)?;
            let powers = self.unless_padding(&below, f32::NEG_INFINITY)?.exp()?;
            powers.div(self.unless_padding(&self.spread(&self.sum(&powers)?)?, 1.0)?)
        })
    }

    /// A sparse matrix times `x`. These are its edges by row, and `transposed` the same by column.
    pub fn product(
        &self,
        transposed: &Self,
        x: &Tensor,
        weights: Option<&Tensor>,
    ) -> Result<Tensor> {
        let operands: Vec<_> = [x].into_iter().chain(weights).collect();
        let (this, transposed, weights) = (self.clone(), transposed.clone(), weights.cloned());
        let product = self.fold(Fold::Sum, x, true, weights.as_ref())?;
        // Only the weights' gradient needs it.
        let x = weights.as_ref().is_some_and(Tensor::requires_grad).then(|| x.clone());
        Ok(product.record(&operands, move |grad, operand| match &x {
            Some(x) if operand == 1 => this.dots(&transposed, grad, x),
            _ => transposed.product(&this, grad, weights.as_ref()),
        }))
    }

    /// For each edge, its group's row of `left` times that of `right` in `other`.
    fn dots(&self, other: &Self, left: &Tensor, right: &Tensor) -> Result<Tensor> {
        let (pairs, edges) = (Tensor::stack(&[&self.index, &other.index], 1)?, self.index.numel());
        let (held, device) = ([self.groups, other.groups].map(Held::all), left.device());
        let columns = if self.groups.min(other.groups) == 0 { 0 } else { left.shape()[1] };
        let mut dots = Tensor::zeros(edges, DType::F32, device)?;
        for (start, width) in parts(columns, device.target().max_serial_steps) {
            let operands =
                [&left.narrow(1, start, width)?, &right.narrow(1, start, width)?, &pairs];
            let kernel = Geometric::EdgeDots { width, held };
            dots = dots.add(launch(OP, kernel, &operands, &[edges], DType::F32)?)?;
        }
        let (sides, tables) = ([self.clone(), other.clone()], [left.clone(), right.clone()]);
        Ok(dots.record(&[left, right], move |grad, side| {
            sides[side].product(&sides[1 - side], &tables[1 - side], Some(grad))
        }))
    }
}
