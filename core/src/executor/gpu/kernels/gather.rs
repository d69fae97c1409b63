//! Launches `gather.wgsl`.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{
    KernelStyle, Result,
    executor::gpu::{hooks::stride_word, shader::Bound},
    ir::program::{Epilogue, Gather},
};

pub(super) fn shader(gather: &Gather, epilogue: &Epilogue, style: KernelStyle) -> Result<Shader> {
    let size = workgroup_size(style);
    let mut shader = ShaderBuilder::default();
    shader.constant("WORKGROUP_SIZE", size);
    shader.param("count", gather.count);
    shader.param("rows", gather.rows);
    shader.param("first_row", gather.held_rows.start);
    shader.param("end_row", gather.held_rows.end);
    shader.param("row_stride", stride_word(gather.row_stride));
    shader.store_hook(epilogue, gather.table.dtype.lane(), false);
    shader.load_hook("load_row", &gather.row);
    shader.address_hook("table_address", &gather.table.view);
    shader.element_hook("load_table", &gather.table);
    report_hook(&mut shader, gather.checked);
    shader.finish(Kernel::GATHER, gather.count.div_ceil(size))
}

/// Defines `report_bad_index`. The flag is three words: whether it is raised, and the first index
/// and size to be reported.
fn report_hook(shader: &mut ShaderBuilder, checked: bool) {
    let mut body = String::new();
    if !checked {
        let flag = shader.bind(Bound::Flag, "atomic<u32>", true);
        body = format!(
            "    if atomicExchange(&{flag}[0], 1u) == 0u {{
        atomicStore(&{flag}[1], index);
        atomicStore(&{flag}[2], size);
    }}\n"
        );
    }
    shader.define(
        "report_bad_index",
        format!("fn report_bad_index(index: u32, size: u32) {{\n{body}}}"),
    );
}
