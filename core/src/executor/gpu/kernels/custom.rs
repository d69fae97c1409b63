//! Completes a user's WGSL to a module.
//!
//! Their text comes first, so that its lines keep their numbers. Of ours, every name that they are
//! not meant to use starts with `coracle`.

use coracle_shaders::{CUSTOM_ELEMENTS, CUSTOM_INPUT, CUSTOM_ITEMS, CUSTOM_SIZES, Kernel};

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{
    DType, KernelStyle, Result,
    executor::gpu::shader::Bound,
    ir::program::{Custom, Epilogue},
};

fn prefixed(text: &str) -> String {
    [("params", "coracle_params"), ("Params", "CoracleParams"), ("buffer", "coracle_buffer")]
        .iter()
        .fold(text.into(), |text: String, (plain, ours)| text.replace(plain, ours))
}

/// The user's name goes in last, since it may look like any of the others.
fn filled(template: &str, blanks: &[(&str, &str)], name: &str) -> String {
    let text =
        blanks.iter().fold(template.into(), |it: String, (blank, text)| it.replace(blank, text));
    prefixed(&text).replace("NAME", name)
}

/// The WGSL type of an element, and what a buffer of them is bound as.
fn types_of(dtype: DType) -> [&'static str; 2] {
    match dtype {
        DType::F64 => ["f64", "f64"],
        DType::C64 => ["vec2<f32>", "vec2<u32>"],
        _ => [dtype.name(), "u32"],
    }
}

fn size_hooks(shader: &mut ShaderBuilder, name: &str, shape: &[usize]) -> String {
    let len = shader.unnamed_param(shape.iter().product::<usize>());
    let sizes: String = shape.iter().map(|&size| shader.unnamed_param(size) + ", ").collect();
    filled(
        CUSTOM_SIZES,
        &[("LEN", &len), ("SIZES", &sizes), ("DIMS", &shape.len().to_string())],
        name,
    )
}

pub(super) fn shader(custom: &Custom, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let (call, kernel, mut shader) = (&custom.call, &custom.call.kernel, ShaderBuilder::default());
    shader.param("items", custom.items);
    if kernel.result == DType::F64 || kernel.inputs.iter().any(|it| it.dtype == DType::F64) {
        shader.enable_f64();
    }
    let [result_type, result_unit] = types_of(kernel.result);
    let results = shader.bind(Bound::Buffer(epilogue.stores[0].to.buffer), result_unit, true);
    let mut hooks = size_hooks(&mut shader, "result", &call.result);
    for (at, (input, start)) in kernel.inputs.iter().zip(&custom.starts).enumerate() {
        let [element, unit] = types_of(input.dtype);
        let (words, first) =
            (shader.bind(Bound::Buffer(start.buffer), unit, false), format!("coracle_start{at}"));
        shader.address_hook(&first, &start.view);
        let blanks = [("TYPE", element), ("WORDS", &words), ("START", &first)];
        hooks += &filled(CUSTOM_INPUT, &blanks, &input.name);
        hooks += &size_hooks(&mut shader, &input.name, &call.inputs[at]);
    }
    let threads = kernel.threads.unwrap_or(workgroup_size(style));
    let (main, groups) = match kernel.threads {
        Some(_) => (CUSTOM_ITEMS, custom.items),
        None => (CUSTOM_ELEMENTS, (custom.items * call.result_len()).div_ceil(threads)),
    };
    let blanks = [
        ("TYPE", result_type),
        ("UNIT", result_unit),
        ("WORDS", &results),
        ("THREADS", &threads.to_string()),
    ];
    hooks += &filled(main, &blanks, "");

    // Browsers demand this line, and naga refuses it.
    #[cfg(not(target_arch = "wasm32"))]
    let wgsl = kernel.wgsl.replace("enable subgroups;", &" ".repeat(17));
    #[cfg(target_arch = "wasm32")]
    let wgsl = &kernel.wgsl;
    let mut shader = shader.finish(Kernel::CUSTOM, groups)?;
    shader.variant.prelude = format!("{wgsl}\n{}{hooks}", prefixed(&shader.variant.prelude));
    Ok(shader)
}
