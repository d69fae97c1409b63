//! Splits a long reduction into stages.

use super::Lowering;
use crate::{
    Result,
    graph::{Fold, TracedNode},
    program::{Epilogue, Expr, Kernel, Reduce},
};

/// Below this length, another dispatch costs more than it gains.
const MIN_PART: usize = 1024;

impl Lowering<'_> {
    pub(super) fn reduce(
        &mut self,
        node: &TracedNode,
        fold: Fold,
        mut len: usize,
        inner: usize,
        epilogue: Epilogue,
    ) -> Result<()> {
        let mut input = self.prologue(&node.operands[0])?;
        let parts_to_fill_device = self.target.parallelism.div_ceil(node.len);
        loop {
            let part_size =
                len.div_ceil(parts_to_fill_device).clamp(MIN_PART, self.target.max_serial_steps);
            let stage = Reduce { input, fold, outer: node.len / inner, len, inner, part_size };
            len = stage.parts();
            if len == 1 {
                self.emit(Kernel::Reduce(stage), epilogue);
                return Ok(());
            }
            let partial = self.temporary(node.dtype.lane().dtype(), stage.results())?;
            self.emit(Kernel::Reduce(stage), Epilogue::plain(partial.clone()));
            input = Expr::load(partial);
        }
    }
}
