//! Splits attention over the keys when there are many of them and few queries.

use super::{LONG_SUM, Lowering};
use crate::{
    DType, MatmulPrecision, Result,
    base::SERVES_MODELS,
    ir::{
        Target,
        graph::{Adjustments, AttentionForm, AttentionPass, Edge, Extras, NodeId, Word},
        program::{
            Access, Attention, AttentionBackward, AttentionMerge, Epilogue, Expr, Kernel,
            MIN_WORK_FOR_MATRIX_UNITS, Rows, View,
        },
    },
};

/// Below this many keys, merging costs more than splitting gains.
const MIN_PART: usize = 512;
/// A hardware GPU leaves most of its cores idle for a few queries, and gains from parts as short as this.
const SHORT_PART: usize = 128;
/// The matrix units take heads in steps of so many elements, and at least so many queries for each key head.
const FRAGMENT_SIDE: usize = 16;

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        id: NodeId,
        form: &AttentionForm,
        epilogue: Epilogue,
    ) -> Result<()> {
        let (node, &AttentionForm { skipped, precision, page_len, .. }) =
            (&self.graph.nodes[id], form);
        let [query, key, value, extras @ ..] = &node.operands[..] else {
            unreachable!("attention has three operands")
        };
        let (&[batches, tokens, heads, head_size], &[_, stored_keys, key_heads, _]) =
            (&query.layout.shape[..], &key.layout.shape[..])
        else {
            unreachable!("its operands have four dimensions")
        };
        let pages = form.extras.filled(extras).pages;
        let keys = pages.map_or(stored_keys, |it| it.layout.shape[3] * page_len);
        let (queries, sharers) = (batches * tokens * heads, tokens * (heads / key_heads));
        let is_narrowed = (self.target.uses_matrix_units()
            && precision != MatmulPrecision::Highest)
            && (sharers >= FRAGMENT_SIDE && head_size.is_multiple_of(FRAGMENT_SIDE))
            && (2 * keys as u64 * node.len as u64 >= MIN_WORK_FOR_MATRIX_UNITS)
            && (self.can_narrow([queries, head_size]) && !epilogue.needs_atomics(true));
        let (mut query, mut narrowed) = (self.prologue(query)?, None);
        if is_narrowed {
            let (copy, places) = self.narrow(query, [queries, head_size])?;
            query = Expr::load(Access { view: View::dense(node.len), ..copy });
            narrowed = Some(places);
        }
        let part_size = self.part_size(keys, [queries, sharers], is_narrowed);
        let attention = Box::new(Attention {
            query,
            narrowed,
            key: self.heads(key, batches)?,
            value: self.heads(value, batches)?,
            extras: self.extras(form.extras, extras)?,
            page_len,
            adjustments: self.adjustments(id, 3, form.is_capped),
            batches,
            tokens,
            keys,
            key_heads,
            heads_per_key: heads / key_heads,
            head_size,
            part_size,
            scale: self.argument(id, 0),
            position: Word { fixed: skipped as u32, ..self.argument(id, 1) },
            window: self.argument(id, 2),
        });
        let parts = attention.parts();
        if parts == 1 {
            self.emit(Kernel::Attention(attention), epilogue);
            return Ok(());
        }
        let partial =
            self.temporary(DType::F32, attention.queries() * parts * attention.result_width())?;
        self.emit(Kernel::Attention(attention), Epilogue::plain(partial.clone()));
        let merge =
            AttentionMerge { input: Expr::load(partial), count: node.len, parts, head_size };
        self.emit(Kernel::AttentionMerge(merge), epilogue);
        Ok(())
    }

    /// `sharers` is the number of queries for each key head.
    fn part_size(&self, keys: usize, [queries, sharers]: [usize; 2], is_narrowed: bool) -> usize {
        let Target { parallelism, has_fast_workgroups, has_strong_threads, .. } = self.target;
        if has_strong_threads && sharers < FRAGMENT_SIDE {
            // A part stays in the processor's cache while its key heads take turns.
            return MIN_PART;
        }
        let pieces = if is_narrowed { queries.div_ceil(2 * FRAGMENT_SIDE) } else { queries };
        let mut size = keys.div_ceil(parallelism.div_ceil(pieces));
        if keys > LONG_SUM && !has_strong_threads && !is_narrowed {
            // As short as they can be while the parts' results take no more room than the keys.
            size = size.min(sharers.max(MIN_PART));
        }
        let is_short = has_fast_workgroups && sharers < FRAGMENT_SIDE && keys > 2 * SHORT_PART;
        let size = if is_short { size.next_multiple_of(SHORT_PART) } else { size.max(MIN_PART) };
        size.min(self.target.max_serial_steps)
    }

    pub(super) fn attention_backward(
        &mut self,
        id: NodeId,
        pass: &AttentionPass,
        epilogue: Epilogue,
    ) -> Result<()> {
        let operands = &self.graph.nodes[id].operands;
        let (dense, extras) = operands.split_at(operands.len() - pass.extras.iter().count());
        let backward = AttentionBackward {
            pass: *pass,
            heads: dense[0].layout.shape[..2].iter().product(),
            operands: dense.iter().map(|it| self.access(it)).collect::<Result<_>>()?,
            extras: self.extras(pass.extras, extras)?,
            adjustments: self.adjustments(id, 0, pass.is_capped),
        };
        self.emit(Kernel::AttentionBackward(Box::new(backward)), epilogue);
        Ok(())
    }

    fn heads(&mut self, edge: &Edge, batches: usize) -> Result<Rows> {
        let (mut start, heads) = (self.access(edge)?, edge.layout.permute(&[0, 2]));
        start.view.runs = heads.broadcast(&[batches, heads.shape[1]]).runs();
        Ok(Rows { start, stride: edge.layout.strides[1] })
    }

    fn extras(&mut self, kinds: Extras<()>, edges: &[Edge]) -> Result<Extras<Rows>> {
        if !SERVES_MODELS {
            return Ok(Extras::NONE);
        }
        let mut all = Vec::new();
        for edge in edges {
            let last = edge.layout.shape.len() - 1;
            all.push(Rows { start: self.starts(edge, last)?, stride: edge.layout.strides[last] });
        }
        Ok(kinds.filled(all))
    }

    fn adjustments(&self, id: NodeId, first: u32, is_capped: bool) -> Adjustments<Word> {
        let argument = |at| self.argument(id, first + at);
        Adjustments {
            cap: is_capped.then(|| argument(0)),
            threshold: argument(1),
            gain: argument(2),
        }
    }
}
