//! Splits attention over the keys when there are many of them and few queries.

use super::{LONG_SUM, Lowering};
use crate::{
    DType, Result,
    ir::{
        graph::{Edge, NodeId, Word},
        program::{Attention, AttentionMerge, Epilogue, Expr, Heads, Kernel},
    },
};

/// Below this many keys, merging costs more than splitting gains.
const MIN_PART: usize = 512;

impl Lowering<'_> {
    pub(super) fn attention(
        &mut self,
        id: NodeId,
        skipped: usize,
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
        let parts_to_fill_device = self.target.parallelism.div_ceil(batches * tokens * heads);
        let mut part_size = keys.div_ceil(parts_to_fill_device);
        if keys > LONG_SUM && !self.target.has_strong_threads {
            // As short as they can be while the parts' results take no more room than the keys.
            part_size = part_size.min(tokens * (heads / key_heads));
        }
        let part_size = part_size.clamp(MIN_PART, self.target.max_serial_steps);
        let attention = Attention {
            query: self.prologue(query)?,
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

    fn heads(&mut self, edge: &Edge) -> Result<Heads> {
        let mut start = self.access(edge)?;
        start.view.runs = edge.layout.permute(&[0, 2]).runs();
        Ok(Heads { start, stride: edge.layout.strides[1] })
    }
}
