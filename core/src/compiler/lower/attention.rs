//! Splits attention over the keys when there are many of them and few queries.

use super::{LONG_SUM, Lowering};
use crate::{
    DType, MatmulPrecision, Result,
    ir::{
        Target,
        graph::{Edge, NodeId, Word},
        program::{
            Access, Attention, AttentionMerge, Epilogue, Expr, Heads, Kernel,
            MIN_WORK_FOR_MATRIX_UNITS, View,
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
        skipped: usize,
        precision: MatmulPrecision,
        epilogue: Epilogue,
    ) -> Result<()> {
        let node = &self.graph.nodes[id];
        let [query, key, value] = &node.operands[..] else {
            unreachable!("attention has three operands")
        };
        let (&[batches, tokens, heads, head_size], &[_, keys, key_heads, _]) =
            (&query.layout.shape[..], &key.layout.shape[..])
        else {
            unreachable!("its operands have four dimensions")
        };
        let (queries, sharers) = (batches * tokens * heads, tokens * (heads / key_heads));
        let is_narrowed = (self.target.uses_matrix_units()
            && precision != MatmulPrecision::Highest)
            && (sharers >= FRAGMENT_SIDE && head_size.is_multiple_of(FRAGMENT_SIDE))
            && (2 * keys as u64 * node.len as u64 >= MIN_WORK_FOR_MATRIX_UNITS)
            && self.can_narrow([queries, head_size]);
        let (mut query, mut narrowed) = (self.prologue(query)?, None);
        if is_narrowed {
            let (copy, places) = self.narrow(query, [queries, head_size])?;
            query = Expr::load(Access { view: View::dense(node.len), ..copy });
            narrowed = Some(places);
        }
        let part_size = self.part_size(keys, [queries, sharers], is_narrowed);
        let attention = Attention {
            query,
            narrowed,
            key: self.heads(key)?,
            value: self.heads(value)?,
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
        };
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

    fn heads(&mut self, edge: &Edge) -> Result<Heads> {
        let mut start = self.access(edge)?;
        start.view.runs = edge.layout.permute(&[0, 2]).runs();
        Ok(Heads { start, stride: edge.layout.strides[1] })
    }
}
