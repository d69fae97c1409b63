//! Launches the kernels for graphs and point clouds.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, teams::Teams, workgroup_size};
use crate::{
    KernelStyle, Result,
    base::Lane,
    executor::gpu::shader::Bound,
    ir::{
        graph::{Aggregate, Farthest, Fold, Geometric, Held, Neighbours},
        program::{Access, Epilogue, Expr},
    },
};

/// Each length of list is a pipeline of its own.
const CAPACITIES: [usize; 4] = [1, 8, 16, Neighbours::MAX_K];

pub(super) fn shader(
    kernel: Geometric,
    operands: &[Access],
    count: usize,
    epilogue: &Epilogue,
    style: KernelStyle,
) -> Result<Shader> {
    let (mut shader, mut size) = (ShaderBuilder::default(), workgroup_size(style));
    let (kernel, threads) = match kernel {
        Geometric::Farthest(it) => return farthest(it, operands, epilogue, size),
        Geometric::Neighbours(it) => {
            // A workgroup holds its registers until its slowest query is done.
            size = 64;
            neighbours(&mut shader, it, operands, epilogue);
            (Kernel::NEIGHBOURS, count / (2 * it.k))
        }
        Geometric::Aggregate(it) => {
            aggregate(&mut shader, it, operands, epilogue);
            (Kernel::AGGREGATE, count)
        }
        Geometric::EdgeDots { width, held: [left, right] } => {
            shader.param("width", width);
            held_params(&mut shader, ["first_left", "left_rows"], left);
            held_params(&mut shader, ["first_right", "right_rows"], right);
            shader.combine_hook(Fold::Sum, Lane::F32);
            shader.store_hook(epilogue, Lane::F32, false);
            load_hooks(&mut shader, ["left", "right", "pair"], operands);
            (Kernel::EDGE_DOTS, count)
        }
    };
    shader.constant("WORKGROUP_SIZE", size);
    shader.param("count", threads);
    shader.finish(kernel, threads.div_ceil(size))
}

fn held_params(shader: &mut ShaderBuilder, [first, rows]: [&str; 2], held: Held) {
    shader.param(first, held.first);
    shader.param(rows, held.rows);
}

/// The code for an operand that is absent is switched off, but must still compile. So callers name
/// another of its type in its place.
fn load_hooks<'a, const N: usize>(
    shader: &mut ShaderBuilder,
    names: [&str; N],
    operands: impl IntoIterator<Item = &'a Access>,
) {
    for (name, operand) in names.into_iter().zip(operands) {
        shader.load_hook(&format!("load_{name}"), &Expr::load(operand.clone()));
    }
}

fn neighbours(shader: &mut ShaderBuilder, it: Neighbours, operands: &[Access], to: &Epilogue) {
    let capacity = CAPACITIES.into_iter().find(|&most| it.k <= most);
    shader.constant("CAPACITY", capacity.expect("longer lists are found in rounds"));
    shader.constant("DIMS", if it.dims <= Neighbours::UNROLLED_DIMS { it.dims } else { 0 });
    shader.constant("LEAF_SIZE", it.leaf_size);
    shader.constant("LIMITS", Neighbours::LIMITS);
    shader.constant("HAS_EARLIER", operands.len() - 5);
    for (name, value) in [
        ("dims", it.dims),
        ("k", it.k),
        ("points", it.points),
        ("leaves", it.leaves),
        ("start", it.start),
        ("step", it.step),
        ("margin", Neighbours::MARGIN.to_bits() as usize),
    ] {
        shader.param(name, value);
    }
    shader.store_hook(to, Lane::I32, false);
    let names = ["query", "limit", "point", "index", "box", "earlier"];
    load_hooks(shader, names, operands.iter().chain([&operands[1]]));
}

fn aggregate(shader: &mut ShaderBuilder, it: Aggregate, operands: &[Access], to: &Epilogue) {
    shader.constant("HAS_WEIGHTS", it.has_weights.into());
    shader.constant("HAS_BLOCKS", it.block.is_some().into());
    shader.param("width", it.width);
    shader.param("block", it.block.unwrap_or(1));
    held_params(shader, ["first_row", "rows"], it.held);
    shader.combine_hook(it.fold, Lane::F32);
    shader.store_hook(to, Lane::F32, false);
    let weights = if it.has_weights { 3 } else { 0 };
    let blocks = it.block.map_or(0, |_| operands.len() - 1);
    let in_order = [0, 1, 2, weights, blocks].map(|at| &operands[at]);
    load_hooks(shader, ["table", "range", "row", "weight", "block"], in_order);
}

/// It reads its own result, so nothing is fused into it.
fn farthest(it: Farthest, operands: &[Access], to: &Epilogue, size: usize) -> Result<Shader> {
    let mut shader = ShaderBuilder::default();
    Teams::new(size, size, false).declare(&mut shader, "");
    shader.constant("PLAN", Farthest::PLAN);
    let Farthest { dims, points, examples, stage } = it;
    for (name, value) in
        [("dims", dims), ("points", points), ("examples", examples), ("stage", stage)]
    {
        shader.param(name, value);
    }
    let words = shader.bind(Bound::Buffer(to.stores[0].to.buffer), "i32", true);
    let state = format!(
        "fn state(at: u32) -> i32 {{ return {words}[at]; }}
fn set_state(at: u32, value: i32) {{ {words}[at] = value; }}"
    );
    shader.define("state", state);
    load_hooks(&mut shader, ["point", "plan", "earlier"], operands.iter().chain([&operands[1]]));
    shader.finish(Kernel::FARTHEST, examples)
}
