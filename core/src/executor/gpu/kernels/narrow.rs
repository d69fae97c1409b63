//! Launches `narrow.wgsl`.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, teams::Teams};
use crate::{
    Result,
    executor::gpu::shader::Bound,
    ir::program::{Epilogue, Narrow, WORD},
};

pub(super) fn shader(narrow: &Narrow, epilogue: &Epilogue) -> Result<Shader> {
    let &Narrow { ref input, lines, len } = narrow;
    let is_transposed = input.loads().all(|it| it.view.runs.last().is_some_and(|run| run.1 > 1));
    // Few sizes of team make for few pipelines.
    let teams = match len.div_ceil(WORD) {
        ..=16 => Teams::new(256, 8, is_transposed),
        words if words <= 128 || is_transposed => Teams::new(256, 32, is_transposed),
        _ => Teams::new(256, 256, false),
    };
    let mut shader = ShaderBuilder::default();
    shader.enable("enable f16;\n");
    teams.declare(&mut shader, "");
    shader.param("lines", lines);
    shader.param("length", len);
    let words = shader.bind(Bound::Buffer(epilogue.stores[0].to.buffer), "vec4<u32>", true);
    let store = format!("fn store_word(at: u32, word: vec4<u32>) {{ {words}[at] = word; }}");
    shader.define("store_word", store);
    shader.quad_load_hook("load_input", input, len.is_multiple_of(4));
    shader.finish(Kernel::NARROW, lines.div_ceil(teams.per_group()))
}
