//! Splits a long reduction into stages.

use super::Lowering;
use crate::{
    Result,
    ir::{
        graph::Fold,
        program::{Epilogue, Expr, Kernel, Reduce},
    },
};

/// Below this length, another dispatch costs more than it gains.
const MIN_PART: usize = 1024;

impl Lowering<'_> {
    pub(super) fn reduce(
        &mut self,
        mut input: Expr,
        fold: Fold,
        [outer, mut len, inner]: [usize; 3],
        epilogue: Epilogue,
    ) -> Result<()> {
        let (parts_to_fill_device, lane) =
            (self.target.parallelism.div_ceil(outer * inner), input.dtype().lane());
        loop {
            let part_size =
                len.div_ceil(parts_to_fill_device).clamp(MIN_PART, self.target.max_serial_steps);
            let stage = Reduce { input, fold, outer, len, inner, part_size };
            len = stage.parts();
            if len == 1 {
                self.emit(Kernel::Reduce(stage), epilogue);
                return Ok(());
            }
            let partial = self.temporary(lane.dtype(), stage.results())?;
            self.emit(Kernel::Reduce(stage), Epilogue::plain(partial.clone()));
            input = Expr::load(partial);
        }
    }
}
