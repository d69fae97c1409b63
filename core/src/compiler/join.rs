//! Joins the small dispatches of a decode step on a hardware GPU. Each alone would leave much of a large GPU
//! idle, and takes little longer than its launch.
//!
//! Products of the same vectors become one, as for the queries, keys and values of a token. They then take in the
//! norm that made those vectors.

use crate::{
    DType,
    base::{SERVES_MODELS, function::Function, quantised::RUN},
    ir::{
        Target,
        graph::Scaling,
        program::{
            Access, Dispatch, Epilogue, Kernel, LeftNorm, Matmul, Norm, Program, Role, Source, View,
        },
    },
};

const MAX_PRODUCTS: usize = 4;
/// A product moves ahead of at most so many dispatches to join others, as of the norms of queries and keys.
const MAX_PASSED: usize = 2;

pub(crate) fn join_products(mut program: Program, target: &Target) -> Program {
    // It is for language models, so a page without them need not download it.
    if !(SERVES_MODELS && target.fusion && target.has_fast_workgroups) {
        return program;
    }
    let mut done: Vec<Dispatch> = Vec::with_capacity(program.dispatches.len());
    for dispatch in std::mem::take(&mut program.dispatches) {
        match place_to_join(&done, &dispatch, target) {
            Some(at) => done[at] = joint(&done[at], &dispatch),
            None => done.push(dispatch),
        }
    }
    let mut readers = vec![0; program.buffers.len()];
    done.iter().flat_map(Dispatch::reads).for_each(|it| readers[it] += 1);
    for mut dispatch in done {
        let is_private = |norm: &&Dispatch| {
            norm.writes().all(|it| readers[it] == 1 && program.buffers[it].role == Role::Temporary)
        };
        if program
            .dispatches
            .last()
            .filter(is_private)
            .is_some_and(|norm| take_in(norm, &mut dispatch, target).is_some())
        {
            program.dispatches.pop();
        }
        program.dispatches.push(dispatch);
    }
    program
}

/// The matvecs of a dispatch, if their right operands lie as weights do.
fn products_of(dispatch: &Dispatch) -> Vec<(&Matmul, &Epilogue)> {
    match &dispatch.kernel {
        Kernel::Joint(all) => all.iter().map(|it| (&it.0, &it.1)).collect(),
        Kernel::Matmul(it)
            if it.is_matvec && it.rhs.depth_stride == 1 && it.gathering.is_none() =>
        {
            vec![(it, &dispatch.epilogue)]
        }
        _ => Vec::new(),
    }
}

/// The vectors are bound once, and each product binds its weights and what its epilogue uses.
fn bindings(products: &[(&Matmul, &Epilogue)]) -> usize {
    let own = |(matmul, it): &(&Matmul, &Epilogue)| {
        1 + matmul.twin.iter().count() + it.expr.loads().count() + it.stores.len()
    };
    1 + products.iter().map(own).sum::<usize>()
}

/// That of an earlier dispatch that can take in the next.
fn place_to_join(earlier: &[Dispatch], next: &Dispatch, target: &Target) -> Option<usize> {
    let own = products_of(next).pop()?;
    let may_be_passed =
        |it: &&Dispatch| matches!(it.kernel, Kernel::Norm(_) | Kernel::Elementwise { .. });
    let passed = earlier.iter().rev().take(MAX_PASSED).take_while(may_be_passed).count();
    let at = earlier.len().checked_sub(passed + 1)?;
    let all = [products_of(&earlier[at]), vec![own]].concat();
    let fits = (2..=MAX_PRODUCTS).contains(&all.len()) && bindings(&all) <= target.max_bindings;
    let is_free = || earlier[at..].iter().all(|it| !depends_on(it, next) && !depends_on(next, it));
    (fits && are_alike(all[0].0, own.0) && is_free()).then_some(at)
}

fn joint(first: &Dispatch, second: &Dispatch) -> Dispatch {
    let all = [first, second].into_iter().flat_map(products_of);
    let all: Vec<_> = all.map(|it| (it.0.clone(), it.1.clone())).collect();
    let stores = all.iter().flat_map(|it| it.1.stores.clone()).collect();
    Dispatch { kernel: Kernel::Joint(all), epilogue: Epilogue { stores, ..Epilogue::default() } }
}

/// Whether one kernel suits both.
fn are_alike(a: &Matmul, b: &Matmul) -> bool {
    let traits = |it: &Matmul| {
        (it.batches, it.depth, it.precision, [RUN, 2 * RUN].map(|unit| it.has_right_in(unit)))
    };
    (a.lhs == b.lhs && traits(a) == traits(b)) && (a.twin.is_none() && b.twin.is_none())
}

/// Whether it reads or writes a buffer that the other writes.
fn depends_on(dispatch: &Dispatch, other: &Dispatch) -> bool {
    let used: Vec<_> = dispatch.reads().into_iter().chain(dispatch.writes()).collect();
    other.writes().any(|it| used.contains(&it))
}

/// Has products read the input of a root-mean-square norm in place of its result, if they can.
fn take_in(norm: &Dispatch, next: &mut Dispatch, target: &Target) -> Option<()> {
    let Kernel::Norm(Norm {
        input,
        rows,
        len,
        scaling: Scaling::RootMeanSquare,
        epsilon,
        saved: None,
    }) = &norm.kernel
    else {
        return None;
    };
    let (Epilogue { expr, stores }, products) = (&norm.epilogue, products_of(next));
    let steps: Vec<_> =
        input.instructions.iter().chain(&expr.instructions).map(|it| &it.source).collect();
    let (
        [
            Source::Load(x),
            Source::Result(0),
            Source::Load(weight),
            Source::Apply(Function::Mul, factors),
        ],
        [store],
    ) = (&steps[..], &stores[..])
    else {
        return None;
    };
    let (first, whole) = (products.first()?.0, View::dense(rows * len));
    let is_plain = |it: &Access| it.dtype == DType::F32 && it.view == whole;
    let is_simple =
        (factors[..] == [0, 1] && store.value == 2 && is_plain(x) && is_plain(&store.to))
            && (weight.dtype.widened() == crate::DType::F32
                && weight.view.aligned
                && len.is_multiple_of(4))
            && weight.view.runs[..] == [(*rows, 0), (*len, 1)][usize::from(*rows == 1)..];
    let reads_result = (first.lhs.start.buffer == store.to.buffer && first.lhs.has_lines_in(4))
        && (first.batches, first.lhs.lines, first.depth) == (1, *rows, *len)
        && (*rows == 1 || first.lhs.line_stride == *len as isize);
    let uses = |buffer| {
        next.kernel
            .operands()
            .1
            .into_iter()
            .chain(next.epilogue.expr.loads())
            .filter(|it| it.buffer == buffer)
            .count()
    };
    let is_free = (uses(store.to.buffer) == 1 && !depends_on(norm, next))
        && bindings(&products) < target.max_bindings;
    (is_simple && reads_result && is_free).then_some(())?;

    let change = |matmul: &mut Matmul| {
        matmul.lhs.start.buffer = x.buffer;
        matmul.norm = Some(Box::new(LeftNorm { weight: weight.clone(), epsilon: *epsilon }));
    };
    match &mut next.kernel {
        Kernel::Joint(all) => all.iter_mut().for_each(|it| change(&mut it.0)),
        Kernel::Matmul(it) => change(it),
        _ => unreachable!("it has products"),
    }
    Some(())
}
