//! Calls a custom op's CPU version for each item.

use std::sync::Mutex;

use smallvec::SmallVec;

use super::{Machine, for_ranges};
use crate::{
    CustomItem, Result,
    base::lock,
    ir::program::{Custom, Epilogue},
};

pub(super) fn run(custom: &Custom, epilogue: &Epilogue, machine: &Machine<'_>) -> Result<()> {
    let (call, failure) = (&custom.call, Mutex::new(None));
    let results = machine.region(epilogue.stores[0].to.buffer);
    let len = call.result_len() * call.kernel.result.lane().words();
    let cost = (0..custom.starts.len()).map(|at| call.input_len(at)).sum::<usize>() + len;
    for_ranges(custom.items, cost.saturating_mul(8), &|mut items| {
        let compute = call.kernel.cpu.as_ref().expect("the tensor API asks for a CPU version");
        let outcome = items.try_for_each(|item| {
            let inputs = custom.starts.iter().enumerate().map(|(at, start)| {
                let (first, words) =
                    (machine.address(&start.view, item), start.dtype.lane().words());
                machine.region(start.buffer).slice(first * words, call.input_len(at) * words)
            });
            let inputs: SmallVec<[&[u32]; 6]> = inputs.collect();
            // SAFETY: the buffer is new, so no input lies in it, and this part is this item's alone.
            let result = unsafe { results.slice_mut(item * len, len) };
            result.fill(0);
            compute(&CustomItem::new(call, &inputs), result)
        });
        if let Err(error) = outcome {
            lock(&failure).get_or_insert(error);
        }
    });
    lock(&failure).take().map_or(Ok(()), Err)
}
