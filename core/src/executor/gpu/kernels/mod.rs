//! Picks the kernel file for a dispatch, and fills in what that file leaves open.

mod attention;
mod elementwise;
mod gather;
mod matmul;
mod routine;
mod rows;

use super::shader::{Shader, ShaderBuilder};
use crate::{
    KernelStyle, Result,
    program::{Dispatch, Kernel},
};

pub(super) fn shader_for(dispatch: &Dispatch, style: KernelStyle) -> Result<Shader> {
    let epilogue = &dispatch.epilogue;
    match &dispatch.kernel {
        Kernel::Elementwise { count } => elementwise::shader(*count, epilogue, style),
        Kernel::Reduce(reduce) => rows::reduce(reduce, epilogue, style),
        Kernel::Norm(norm) => rows::norm(norm, epilogue, style),
        Kernel::Routine { routine, operands, count } => {
            routine::shader(routine, operands, *count, epilogue, style)
        }
        Kernel::Gather(gather) => gather::shader(gather, epilogue, style),
        Kernel::Matmul(matmul) => matmul::shader(matmul, epilogue, style),
        Kernel::Attention(attention) => attention::shader(attention, epilogue, style),
        Kernel::AttentionMerge(merge) => attention::merge(merge, epilogue, style),
    }
}

/// For kernels whose threads are independent. A software adapter runs a workgroup on one core, so
/// there smaller ones spread better.
fn workgroup_size(style: KernelStyle) -> usize {
    match style {
        KernelStyle::Hardware => 256,
        KernelStyle::Software => 64,
    }
}

/// The threads that share a result, as `parts/team.wgsl` describes.
#[derive(Clone, Copy)]
struct Teams {
    workgroup_size: usize,
    team_size: usize,
    /// Neighbouring threads belong to different teams.
    interleaved: bool,
}

impl Teams {
    fn alone(workgroup_size: usize) -> Self {
        Self { workgroup_size, team_size: 1, interleaved: false }
    }

    fn per_group(self) -> usize {
        self.workgroup_size / self.team_size
    }

    fn declare(self, shader: &mut ShaderBuilder) {
        shader.constant("WORKGROUP_SIZE", self.workgroup_size);
        shader.constant("TEAM_SIZE", self.team_size);
        shader.constant("MEMBER_STEP", if self.interleaved { self.per_group() } else { 1 });
    }
}
