//! Launches a kernel of `ir::items`, from its description.

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{
    KernelStyle, Result,
    ir::{
        items::{Description, GROUP, ItemKernel, Run},
        program::{Access, Epilogue, Expr},
    },
};

pub(super) fn shader(
    kernel: ItemKernel,
    sharing: usize,
    operands: &[Access],
    count: usize,
    epilogue: &Epilogue,
    style: KernelStyle,
) -> Result<Shader> {
    let Description {
        operands: runs,
        results: (len, lane),
        threads,
        is_by_groups,
        params,
        constants,
        ..
    } = kernel.describe();
    let (threads, size) =
        (count / len * threads, if is_by_groups { GROUP } else { workgroup_size(style) });
    let mut shader = ShaderBuilder::default();
    for (name, value) in constants.into_iter().chain([("WORKGROUP_SIZE", size)]) {
        shader.constant(name, value);
    }
    for (name, value) in params.into_iter().chain([("count", threads), ("sharing", sharing)]) {
        shader.param(name, value);
    }
    shader.store_hook(epilogue, lane, false);
    for (run, operand) in runs.iter().zip(operands) {
        shader.load_hook(&format!("load_{}", run.name), &Expr::load(operand.clone()));
    }
    for Run { name, len, .. } in runs.iter().skip(operands.len()) {
        let len = shader.unnamed_param(*len);
        shader.define(
            name,
            format!("fn load_{name}(index: u32) -> i32 {{ return i32(index % {len}); }}"),
        );
    }
    let (result, lane) = (shader.wgsl_type(lane), shader.wgsl_type(operands[0].dtype.lane()));
    let key = format!(
        "alias Result = {result};\nfn sort_key(value: {lane}) -> u32 {{ return sort_key_{lane}(value); }}"
    );
    shader.define("sort_key", key);
    shader.finish(kernel.shader(), threads.div_ceil(size))
}
