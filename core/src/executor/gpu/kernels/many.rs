//! Launches `elementwise_many.wgsl`.

use std::fmt::Write;

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder};
use crate::{
    Result,
    executor::gpu::hooks::unrounded,
    ir::program::{Epilogue, Expr},
};

const THREADS: usize = 256;
const ITEMS: usize = 4;

/// The work is written once, between a choice of the part's loads and one of its stores.
pub(super) fn shader(parts: &[(usize, Epilogue)]) -> Result<Shader> {
    let (mut shader, work) = (ShaderBuilder::default(), &parts[0].1);
    let ([mut choice, mut loads, mut stores], mut groups) = ([const { String::new() }; 3], 0);
    let given: Vec<_> = (0..work.expr.instructions.len())
        .filter(|&at| work.expr.instructions[at].source.is_given())
        .collect();
    // What is written is bound first.
    for (number, (count, epilogue)) in parts.iter().enumerate() {
        let [first, elements] = [groups, *count].map(|it| shader.unnamed_param(it));
        let _ = writeln!(
            choice,
            "    if group >= {first} {{ part = vec3({number}u, group - {first}, {elements}); }}"
        );
        groups += count.div_ceil(THREADS * ITEMS);
        let _ = write!(stores, "    case {number}u {{");
        for store in &epilogue.stores {
            let (writer, address) =
                (shader.writer(&store.to, true), shader.address_of_index(&store.to.view));
            let _ = write!(stores, " {writer}({address}, v{});", unrounded(work, store));
        }
        stores += " }\n";
    }
    for (number, (_, epilogue)) in parts.iter().enumerate() {
        let _ = write!(loads, "    case {number}u {{");
        for &at in &given {
            let own = Expr { instructions: vec![epilogue.expr.instructions[at].clone()] };
            let _ = write!(loads, " {{ {} given{at} = v0; }}", shader.statements(&own, &[]).trim());
        }
        loads += " }\n";
    }
    let mut variables = String::new();
    for &at in &given {
        let _ = writeln!(
            variables,
            "    var given{at} = {}();",
            shader.wgsl_type(work.expr.instructions[at].dtype.lane())
        );
    }
    let body = shader.statements(
        &work.expr,
        &given.iter().map(|&at| (at, format!("given{at}"))).collect::<Vec<_>>(),
    );
    let text = format!(
        "fn part_of(group: u32) -> vec3<u32> {{
    var part = vec3(0u);
{choice}    return part;
}}
fn store(part: u32, index: u32) {{
{variables}    switch part {{
{loads}    default {{}}
    }}
{body}    switch part {{
{stores}    default {{}}
    }}
}}"
    );
    shader.define("store", text);
    shader.constant("WORKGROUP_SIZE", THREADS);
    shader.constant("ITEMS", ITEMS);
    shader.finish(Kernel::ELEMENTWISE_MANY, groups)
}
