//! Joins products of one vector into one dispatch, as for the queries, keys and values of a token. Each
//! alone would leave much of a large GPU idle, and takes little longer than its launch.

use crate::{
    base::quantised::RUN,
    ir::{
        Target,
        program::{Dispatch, Epilogue, Kernel, MAX_MATVEC_ROWS, Matmul, Program},
    },
};

const MAX_PRODUCTS: usize = 4;
/// A product moves ahead of at most so many dispatches to join others, as of the norms of queries and keys.
const MAX_PASSED: usize = 2;

type Product = (Matmul, Epilogue);

pub(crate) fn join_products(mut program: Program, target: &Target) -> Program {
    // It is for language models, so a page without them need not download it.
    let is_linked = cfg!(any(feature = "models", not(target_arch = "wasm32")));
    if !(is_linked && target.fusion && target.has_fast_workgroups) {
        return program;
    }
    let mut done: Vec<Dispatch> = Vec::with_capacity(program.dispatches.len());
    for dispatch in program.dispatches {
        match joined(&done, &dispatch, target) {
            Some((at, joint)) => done[at] = joint,
            None => done.push(dispatch),
        }
    }
    program.dispatches = done;
    program
}

/// The place of an earlier dispatch that can take in the next, and what that then is.
fn joined(earlier: &[Dispatch], next: &Dispatch, target: &Target) -> Option<(usize, Dispatch)> {
    let own = products_of(next)?;
    let may_be_passed =
        |it: &&Dispatch| matches!(it.kernel, Kernel::Norm(_) | Kernel::Elementwise { .. });
    let passed = earlier.iter().rev().take(MAX_PASSED).take_while(may_be_passed).count();
    let at = earlier.len().checked_sub(passed + 1)?;
    let all = [products_of(&earlier[at])?, own].concat();
    // The vector is bound once, and each product binds its weights and what its epilogue uses.
    let bindings: usize =
        all.iter().map(|(_, it)| 1 + it.expr.loads().count() + it.stores.len()).sum();
    let fits = all.len() <= MAX_PRODUCTS && bindings < target.max_bindings;
    let can_join = (fits && are_alike(&all[0].0, &all[all.len() - 1].0))
        && earlier[at..].iter().all(|it| !depends_on(it, next) && !depends_on(next, it));
    let stores = all.iter().flat_map(|it| it.1.stores.clone()).collect();
    let epilogue = Epilogue { stores, ..Epilogue::default() };
    can_join.then_some((at, Dispatch { kernel: Kernel::Joint(all), epilogue }))
}

fn products_of(dispatch: &Dispatch) -> Option<Vec<Product>> {
    match &dispatch.kernel {
        Kernel::Joint(all) => Some(all.clone()),
        Kernel::Matmul(it) if it.twin.is_none() && it.unfolding.is_none() => {
            let suits = it.lhs.lines <= MAX_MATVEC_ROWS && it.rhs.depth_stride == 1;
            suits.then(|| vec![(it.clone(), dispatch.epilogue.clone())])
        }
        _ => None,
    }
}

/// Whether one kernel suits both.
fn are_alike(a: &Matmul, b: &Matmul) -> bool {
    let traits = |it: &Matmul| {
        (it.batches, it.depth, it.precision, [RUN, 2 * RUN].map(|unit| it.has_right_in(unit)))
    };
    a.lhs == b.lhs && traits(a) == traits(b)
}

/// Whether it reads or writes a buffer that the other writes.
fn depends_on(dispatch: &Dispatch, other: &Dispatch) -> bool {
    let used: Vec<_> = dispatch.reads().into_iter().chain(dispatch.writes()).collect();
    other.writes().any(|it| used.contains(&it))
}
