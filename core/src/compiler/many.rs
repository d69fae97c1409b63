//! Joins alike elementwise dispatches at the end of a program, as are an optimizer's updates of its parameters.
//!
//! They wait for each other, so what they read lasts longer. That is why it is only done if the program still fits.

use crate::ir::{
    Target,
    program::{Access, Dispatch, Epilogue, Instruction, Kernel, Program, Source},
};

/// Fewer are not worth a shader of their own.
const MIN_PARTS: usize = 4;
/// Each part has a few lines of the shader to itself.
const MAX_PARTS: usize = 32;
/// The words that all parts may take among the shader's parameters.
const MAX_PARAMS: usize = 1000;
/// So many such dispatches may follow one, as an update follows the scaling of its gradient.
const MAX_HEIGHT: usize = 2;

/// `None` if there is nothing to join.
pub(crate) fn join_elementwise(program: &Program, target: &Target) -> Option<Program> {
    if !(target.fusion && target.has_fast_workgroups) {
        return None;
    }
    let (all, heights) = (&program.dispatches, heights(program));
    let stays = all.iter().zip(&heights).filter(|it| *it.1 > MAX_HEIGHT);
    let (mut ending, mut is_worth_it) = (Vec::new(), false);
    for height in (0..=MAX_HEIGHT).rev() {
        let mut groups: Vec<Vec<&Dispatch>> = Vec::new();
        for (dispatch, _) in all.iter().zip(&heights).filter(|it| *it.1 == height) {
            let takes = |group: &&mut Vec<&Dispatch>| {
                group.len() < most_parts(dispatch, target) && are_alike(group[0], dispatch)
            };
            // Only the latest are tried, so that many different dispatches take no quadratic time.
            match groups.iter_mut().rev().take(8).find(takes) {
                Some(group) => group.push(dispatch),
                None => groups.push(vec![dispatch]),
            }
        }
        is_worth_it |= groups.iter().any(|it| it.len() >= MIN_PARTS);
        ending.extend(groups);
    }
    is_worth_it.then(|| Program {
        dispatches: stays
            .map(|it| it.0.clone())
            .chain(ending.iter().map(|it| joined(it)))
            .collect(),
        buffers: program.buffers.clone(),
        outputs: program.outputs.clone(),
    })
}

/// For each dispatch, the longest chain of those that must follow it. It is past the limit if one of them cannot be joined.
fn heights(program: &Program) -> Vec<usize> {
    // For each buffer, the least height of an earlier dispatch that reads it, and of one that writes it.
    let mut least = vec![[0; 2]; program.buffers.len()];
    let mut heights = vec![0; program.dispatches.len()];
    for (dispatch, height) in program.dispatches.iter().zip(&mut heights).rev() {
        let (reads, own) = (dispatch.reads(), if is_plain(dispatch) { 0 } else { MAX_HEIGHT + 1 });
        *height = reads
            .iter()
            .map(|&it| least[it][0])
            .chain(dispatch.writes().map(|it| least[it][1]))
            .fold(own, usize::max);
        reads.into_iter().for_each(|it| least[it][1] = least[it][1].max(*height + 1));
        dispatch.writes().for_each(|it| least[it] = [*height + 1; 2]);
    }
    heights
}

/// Whether it stores whole words in order, and reads in order or from one place.
fn is_plain(dispatch: &Dispatch) -> bool {
    let Epilogue { expr, stores } = &dispatch.epilogue;
    let is_in_order = |it: &Access| matches!(it.view.runs[..], [] | [(_, 0 | 1)]);
    (matches!(dispatch.kernel, Kernel::Elementwise { .. }) && expr.loads().all(is_in_order))
        && expr
            .instructions
            .iter()
            .all(|it| it.dtype.lane().words() == 1 && !matches!(it.source, Source::Address(_)))
        && stores
            .iter()
            .all(|it| it.to.dtype.size() == 4 && it.shift.is_none() && it.to.view.is_dense())
}

fn most_parts(dispatch: &Dispatch, target: &Target) -> usize {
    let Epilogue { expr, stores } = &dispatch.epilogue;
    let reads = dispatch.reads();
    let bindings = reads.len() + dispatch.writes().filter(|it| !reads.contains(it)).count();
    let params =
        expr.instructions.iter().filter(|it| it.source.is_given()).count() + stores.len() + 2;
    (target.max_joined_bindings / bindings).min(MAX_PARAMS / params).min(MAX_PARTS)
}

/// Whether they differ only in what they load, their scalars, and where they store.
fn are_alike(a: &Dispatch, b: &Dispatch) -> bool {
    let is_same = |(a, b): (&Instruction, &Instruction)| {
        a == b || (a.dtype == b.dtype && a.source.is_given() && b.source.is_given())
    };
    let shape = |it: &Dispatch| {
        let (reads, Epilogue { expr, stores }) = (it.reads(), &it.epilogue);
        let stores: Vec<_> = stores
            .iter()
            .map(|it| (it.value, it.to.dtype, reads.contains(&it.to.buffer)))
            .collect();
        (reads.len(), expr.instructions.len(), stores)
    };
    shape(a) == shape(b)
        && a.epilogue.expr.instructions.iter().zip(&b.epilogue.expr.instructions).all(is_same)
}

fn joined(group: &[&Dispatch]) -> Dispatch {
    if let [only] = group {
        return (*only).clone();
    }
    let part = |it: &&Dispatch| match it.kernel {
        Kernel::Elementwise { count } => (count, it.epilogue.clone()),
        _ => unreachable!("only these are plain"),
    };
    let stores = group.iter().flat_map(|it| it.epilogue.stores.clone()).collect();
    Dispatch {
        kernel: Kernel::Many(group.iter().map(part).collect()),
        epilogue: Epilogue { stores, ..Epilogue::default() },
    }
}
