//! Keys and values in a pool of pages, which a batch of sequences shares.

use super::{AttentionOptions, HostCheck, Tensor, attention::Sight, attention_blocks::Definition};
use crate::{
    Error, Result,
    base::{SERVES_MODELS, Site, require},
    ir::graph::{Extras, Layout, Op},
};

#[coracle_derive::ops]
impl Tensor {
    /// This tensor with the rows of `source` at the positions of its first dimension that a 1-d `index` lists, each at most once.
    ///
    /// If the host has the index, and nothing else refers to this tensor by the time the result is evaluated, only those
    /// rows are written, in place.
    #[track_caller]
    pub fn with_rows(&self, index: &Self, source: &Self) -> Result<Self> {
        const OP: &str = "with_rows";
        let _site = Site::enter(OP);
        require!(
            self.ndim() > 0
                && index.ndim() == 1
                && source.shape() == &self.shape_with(0, index.numel())[..],
            OP,
            "shape {:?} is not that of {:?} rows of {:?}",
            source.shape(),
            index.shape(),
            self.shape()
        );
        let index = index.valid_indices(OP, self.shape()[0], None)?;
        let are_distinct = index.checked_on_host(HostCheck::new(|mut rows| {
            let mut seen = rustc_hash::FxHashSet::default();
            let twice = Iterator::find(&mut rows, |&row| !seen.insert(row));
            twice
                .map_or(Ok(()), |row| Err(Error::invalid(OP, format!("row {row} is listed twice"))))
        }))?;
        let (source, width) =
            (source.to_dtype(self.dtype().computed())?, source.numel() / index.numel().max(1));
        if !(SERVES_MODELS && are_distinct && width > 1)
            || self.requires_grad()
            || source.requires_grad()
        {
            return self.scatter(
                0,
                &index.along(0, self.ndim())?.broadcast(source.shape()),
                &source,
            );
        }
        let shape = [index.numel(), width];
        let window = self.contiguous()?.with_layout(Layout::dense(&[width]).broadcast(&shape));
        let operands = [&window, &source.reshaped(&shape)?, &index.along(0, 2)?.broadcast(&shape)];
        Self::compute(OP, Op::Update, &operands, &[], self.shape(), self.dtype())
    }

    /// Causal [attention](Self::scaled_dot_product_attention) of queries [batch, heads, tokens, size], for sequences of
    /// different lengths.
    ///
    /// The keys and values are [pages, page length, key heads, size]. Each row of `table` lists the pages of a sequence, and
    /// then any pages as padding. `positions` has for each sequence the position of its first query. `options` may have
    /// neither a position nor a mask.
    #[track_caller]
    pub fn paged_attention(
        &self,
        key: &Self,
        value: &Self,
        table: &Self,
        positions: &Self,
        options: &AttentionOptions,
    ) -> Result<Self> {
        const OP: &str = "paged_attention";
        let _site = Site::enter(OP);
        [self, key, value].iter().try_for_each(|it| it.require_float(OP))?;
        let fits = match (self.shape(), key.shape(), table.shape()) {
            (
                &[batch, heads, tokens, size],
                &[_, page_len, key_heads, key_size],
                &[rows, pages],
            ) => {
                (rows == batch && positions.shape() == [batch] && tokens <= pages * page_len)
                    && (size == key_size
                        && heads.is_multiple_of(key_heads)
                        && key.shape() == value.shape())
            }
            _ => false,
        };
        require!(
            fits,
            OP,
            "query {:?}, key {:?}, value {:?}, table {:?} and positions {:?} must be [B, H, T, D], twice [P, L, G, D], \
             [B, N] and [B], where G divides H and T is at most N * L",
            self.shape(),
            key.shape(),
            value.shape(),
            table.shape(),
            positions.shape()
        );
        require!(
            (options.position.is_none() && options.mask.is_none()) && options.window != Some(0),
            OP,
            "its options take no position or mask, and a window must be positive"
        );
        let ([batch, _, tokens, size], [pages, page_len, key_heads, _]) =
            (self.dims4(), key.dims4());
        let keys = table.shape()[1] * page_len;
        let table = table.valid_indices(OP, pages, None)?;
        let positions = positions.valid_indices(OP, keys - tokens + 1, None)?.along(0, 4)?;
        let sight = Sight { position: 0, window: options.window.unwrap_or(keys).min(keys) };

        let as_heads = |pool: &Self, batch, keys| {
            pool.reshaped(&[batch, keys, key_heads, size])?.transpose(1, 2)
        };
        let pools = [as_heads(key, 1, pages * page_len)?, as_heads(value, 1, pages * page_len)?];
        let has_gradient =
            [self, key, value].into_iter().chain(&options.sinks).any(Self::requires_grad);
        if SERVES_MODELS
            && !has_gradient
            && self.has_attention_kernel(&pools[0], &pools[1], options)
        {
            let pages = Some(table.reshaped(&[batch, 1, 1, table.shape()[1]])?);
            let extras =
                Extras { pages, positions: Some(positions), ..self.attention_extras(options)? };
            let all: Vec<_> =
                [self].into_iter().chain(&pools).chain(extras.iter()).cloned().collect();
            return Self::attend_fused(
                &all,
                Definition::new(self, options, size, sight, &extras),
                page_len,
            );
        }
        // What lies past a sequence's end may be anything, and even a weight of zero would pass a NaN on.
        let is_own =
            Self::arange(keys, self.device())?.along(2, 4)?.lt(positions.add(tokens as i64)?)?;
        let listed = table.reshaped(&[table.numel(), 1, 1, 1])?;
        let gathered =
            |pool: &Self| is_own.where_cond(as_heads(&pool.pick(0, &listed)?, batch, keys)?, 0);
        let (_, mask) = sight.as_mask(&positions, [tokens, keys], None)?;
        let options = AttentionOptions { mask, window: None, ..options.clone() };
        self.scaled_dot_product_attention(&gathered(key)?, &gathered(value)?, &options)
    }
}
