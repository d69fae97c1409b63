//! Launches the kernels that read their operands through `load_first` and `load_second`.

use coracle_shaders::Kernel;

use super::{Shader, ShaderBuilder, workgroup_size};
use crate::{
    KernelStyle, Result,
    base::{IS_NATIVE, Lane},
    ir::{
        graph::{Fold, Routine, SCAN_BY_THREADS},
        program::{Access, Epilogue, Expr},
    },
};

pub(super) fn shader(
    routine: &Routine,
    operands: &[Access],
    count: usize,
    epilogue: &Epilogue,
    style: KernelStyle,
) -> Result<Shader> {
    let mut shader = ShaderBuilder::default();
    let lane = operands[0].dtype.lane();
    let (kernel, result, threads) = match *routine {
        Routine::Scan { fold, len, inner, part_size } => {
            shader.param("length", len);
            shader.param("inner", inner);
            shader.param("part_size", part_size);
            shader.combine_hook(fold, lane);
            let parts = count / len * len.div_ceil(part_size);
            match IS_NATIVE && part_size > SCAN_BY_THREADS {
                true => (Kernel::SCAN_WORKGROUP, lane, parts * workgroup_size(style)),
                false => (Kernel::SCAN, lane, parts),
            }
        }
        Routine::Items { kernel, sharing } => {
            return super::items::shader(kernel, sharing, operands, count, epilogue, style);
        }
        Routine::Pool { window, finds_largest } => {
            shader.window_hook(&window);
            shader.combine_hook(Fold::Sum, Lane::F32);
            shader.constant("FINDS_LARGEST", finds_largest.into());
            (Kernel::POOL, if finds_largest { Lane::I32 } else { Lane::F32 }, count)
        }
        Routine::Unpool(window) => {
            shader.window_hook(&window);
            (Kernel::UNPOOL, Lane::F32, count)
        }
        #[cfg(feature = "geometric")]
        Routine::Geometric(kernel) => {
            return super::geometric::shader(kernel, operands, count, epilogue, style);
        }
    };
    let size = workgroup_size(style);
    shader.constant("WORKGROUP_SIZE", size);
    shader.constant("HAS_SECOND", operands.len() - 1);
    shader.param("count", threads);
    shader.store_hook(epilogue, result, false);
    // With one operand, the code for a second is switched off, but must still compile.
    for (name, operand) in
        [("load_first", &operands[0]), ("load_second", &operands[operands.len() - 1])]
    {
        shader.load_hook(name, &Expr::load(operand.clone()));
    }
    let result = shader.wgsl_type(result);
    shader.define("result", format!("alias Result = {result};"));
    shader.finish(kernel, threads.div_ceil(size))
}
