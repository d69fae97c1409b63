//! Launches `elementwise.wgsl`, or `transpose.wgsl` in its place.

use coracle_shaders::Kernel;

use super::{Abilities, Candidate, Shader, ShaderBuilder, workgroup_size};
use crate::{
    KernelStyle, Result,
    base::Lane,
    ir::program::{Access, Epilogue, Expr, Source},
};

/// Vector accesses pay for their longer shader from so many elements on.
const QUADS_FROM: usize = 1 << 16;

/// The side of the squares in `transpose.wgsl`.
const SIDE: usize = 32;

/// The first load that is transposed, with its register, and the results as [rows, columns] such that
/// its rows are neighbours.
fn transposed(epilogue: &Epilogue) -> Option<(usize, &Access, [usize; 2])> {
    epilogue.expr.instructions.iter().enumerate().find_map(|(register, instruction)| {
        let Source::Load(access) = &instruction.source else { return None };
        let (runs, &(_, innermost)) = (&access.view.runs, access.view.runs.last()?);
        let at = runs.iter().rposition(|run| run.1 == 1)?;
        let sizes = [runs[at].0, runs[at + 1..].iter().map(|run| run.0).product()];
        let pays = access.dtype.lane() == Lane::F32
            && innermost >= 8
            && sizes[0].min(sizes[1]) >= SIDE / 2;
        pays.then_some((register, access, sizes))
    })
}

pub(super) fn candidates(epilogue: &Epilogue, abilities: &Abilities) -> Vec<Candidate> {
    match abilities.style == KernelStyle::Hardware && transposed(epilogue).is_some() {
        true => vec![Candidate::Tiles(SIDE), Candidate::Plain],
        false => vec![Candidate::Plain],
    }
}

pub(super) fn shader(
    count: usize,
    epilogue: &Epilogue,
    candidate: Candidate,
    style: KernelStyle,
) -> Result<Shader> {
    let (Candidate::Tiles(_), Some((register, access, [rows, columns]))) =
        (candidate, transposed(epilogue))
    else {
        return in_order(count, epilogue, style);
    };
    let (mut rest, planes) = (epilogue.clone(), count / rows / columns);
    rest.expr.instructions[register].source = Source::Result(0);
    let mut shader = ShaderBuilder::default();
    shader.param("planes", planes);
    shader.param("rows", rows);
    shader.param("columns", columns);
    shader.quad_store_hook(&rest, columns.is_multiple_of(4));
    shader.load_hook("load_input", &Expr::load(access.clone()));
    shader.finish(Kernel::TRANSPOSE, planes * rows.div_ceil(SIDE) * columns.div_ceil(SIDE))
}

fn in_order(count: usize, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let stores = || epilogue.stores.iter().map(|store| &store.to);
    let packed: Vec<_> = stores().filter(|to| to.dtype.size() < 4).collect();
    let is_dense = |it: &Access| it.view.is_dense() && it.view.aligned;
    let has_quads = count.is_multiple_of(4)
        && match style {
            KernelStyle::Hardware => count >= QUADS_FROM || !packed.is_empty(),
            KernelStyle::Software => {
                count >= QUADS_FROM
                    && epilogue
                        .expr
                        .loads()
                        .chain(stores())
                        .all(|it| it.dtype.size() == 4 && is_dense(it))
            }
        };
    // A row that is moved may start within a word.
    let stays = epilogue.stores.iter().all(|it| it.shift().is_none());
    let owns_words =
        (!has_quads && stays) && !packed.is_empty() && packed.into_iter().all(is_dense);
    // A thread's items wait for each other's loads, which is all the time that a small dispatch takes.
    let is_small = style == KernelStyle::Hardware && count < QUADS_FROM && !owns_words;
    let usual_items = if has_quads || is_small { 1 } else { 4 };
    let (count, size) = (if has_quads { count / 4 } else { count }, workgroup_size(style));

    let mut shader = ShaderBuilder::default();
    shader.constant("WORKGROUP_SIZE", size);
    shader.constant("THREAD_STEP", if owns_words { 4 } else { 1 });
    shader.constant("ITEM_STEP", if owns_words { 1 } else { size });
    shader.param("count", count);
    // On a software adapter, starting a thread costs as much as several elements.
    let (items, text) = if style == KernelStyle::Software && !owns_words {
        let items = (count / (16 * size)).clamp(usual_items, 256);
        (items, shader.unnamed_param(items))
    } else {
        (usual_items, format!("{usual_items}u"))
    };
    shader.define("items", format!("fn items() -> u32 {{ return {text}; }}"));
    if has_quads {
        shader.quad_store_hook(epilogue, true);
        let text = "fn store(quad: u32, result: f32) { store_quad(quad * 4u, 4u, vec4(result)); }";
        shader.define("store", text.into());
    } else {
        shader.store_hook(epilogue, Lane::F32, owns_words);
    }
    shader.finish(Kernel::ELEMENTWISE, count.div_ceil(items * size))
}
