//! Lists the ways to run a dispatch, and for one of them fills in what its kernel file leaves open.

mod attention;
#[cfg(not(target_arch = "wasm32"))]
mod attention_backward;
#[cfg(not(target_arch = "wasm32"))]
mod attention_cooperative;
mod attention_extras;
mod convolution;
#[cfg(not(target_arch = "wasm32"))]
mod cooperative;
mod custom;
mod elementwise;
mod gather;
#[cfg(feature = "geometric")]
mod geometric;
mod items;
#[cfg(not(target_arch = "wasm32"))]
mod many;
mod matmul;
mod matrices;
mod matvec;
#[cfg(not(target_arch = "wasm32"))]
mod narrow;
mod routine;
mod rows;
mod teams;

use super::{
    Abilities,
    shader::{Shader, ShaderBuilder},
};
use crate::{
    KernelStyle, Result,
    ir::program::{Dispatch, Kernel},
};

/// A way to run a dispatch. The tuner's cache names them as they print.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Candidate {
    /// A thread for each result.
    Plain,
    /// So many threads share a result.
    Teams(usize),
    /// A workgroup of this size shares a result, and combines it by subgroups.
    Subgroups(usize),
    /// Teams that multiply packed bytes, in a workgroup of so many threads.
    PackedDot { team: usize, threads: usize },
    /// A thread owns neighbouring columns of a matrix-vector product.
    Across,
    /// A thread owns a tile with this side, or so many queries.
    Registers(usize),
    /// A workgroup owns a tile with this side, in its own memory.
    Tiles(usize),
    /// A product on the matrix units.
    #[cfg(not(target_arch = "wasm32"))]
    Cooperative(cooperative::Tiling),
    /// Attention on the matrix units, with so many subgroups and tiles of so many keys.
    #[cfg(not(target_arch = "wasm32"))]
    Flash { subgroups: usize, keys: usize },
    /// A convolution in which a thread owns so many rows, and quads of columns.
    Direct { rows: usize, quads: usize },
}

impl Candidate {
    /// Whether it needs no optional feature.
    pub fn is_portable(self) -> bool {
        matches!(
            self,
            Self::Plain
                | Self::Teams(_)
                | Self::Across
                | Self::Registers(_)
                | Self::Tiles(_)
                | Self::Direct { .. }
        )
    }
}

/// Those that suit the device, each once. The first is the default.
pub(super) fn candidates(dispatch: &Dispatch, abilities: &Abilities) -> Vec<Candidate> {
    let listed = match &dispatch.kernel {
        Kernel::Elementwise { .. } => elementwise::candidates(&dispatch.epilogue, abilities),
        Kernel::Reduce(it) => rows::reduce_candidates(it, abilities),
        Kernel::Norm(it) => rows::norm_candidates(it, abilities),
        Kernel::Matmul(matmul) => matmul::candidates(matmul, abilities),
        Kernel::Joint(products) => matvec::candidates(&products[0].0, abilities),
        Kernel::Attention(attention) => attention::candidates(attention, abilities),
        #[cfg(not(target_arch = "wasm32"))]
        Kernel::AttentionBackward(it) => attention_backward::candidates(it, abilities),
        _ => vec![Candidate::Plain],
    };
    #[cfg(not(target_arch = "wasm32"))]
    let listed: Vec<_> = listed.into_iter().filter(|it| can_store(dispatch, *it)).collect();
    let first_mentions = listed.iter().enumerate().filter(|&(at, it)| !listed[..at].contains(it));
    first_mentions.map(|(_, &candidate)| candidate).collect()
}

/// Matrix units need Vulkan's memory model, under which naga's atomics take a feature that wgpu leaves off.
#[cfg(not(target_arch = "wasm32"))]
fn can_store(dispatch: &Dispatch, candidate: Candidate) -> bool {
    let has_whole_quads = match (&dispatch.kernel, candidate) {
        (Kernel::Matmul(it), Candidate::Cooperative(_)) => it.has_whole_quads(),
        (Kernel::Attention(it), Candidate::Flash { .. }) => !it.is_in_parts(),
        (Kernel::AttentionBackward(it), Candidate::Flash { .. }) => it.pass.number > 0,
        _ => return true,
    };
    !dispatch.epilogue.needs_atomics(has_whole_quads)
}

pub(super) fn shader_for(
    dispatch: &Dispatch,
    candidate: Candidate,
    abilities: &Abilities,
) -> Result<Shader> {
    let (epilogue, style) = (&dispatch.epilogue, abilities.style);
    match &dispatch.kernel {
        Kernel::Elementwise { count } => elementwise::shader(*count, epilogue, candidate, style),
        Kernel::Reduce(reduce) => rows::reduce(reduce, epilogue, candidate, style),
        Kernel::Norm(norm) => rows::norm(norm, epilogue, candidate, style),
        Kernel::Routine { routine, operands, count } => {
            routine::shader(routine, operands, *count, epilogue, style)
        }
        #[cfg(not(target_arch = "wasm32"))]
        Kernel::Narrow(narrow) => narrow::shader(narrow, epilogue),
        #[cfg(not(target_arch = "wasm32"))]
        Kernel::AttentionBackward(it) => {
            attention_backward::shader(it, epilogue, candidate, abilities)
        }
        #[cfg(not(target_arch = "wasm32"))]
        Kernel::Many(parts) => many::shader(parts),
        #[cfg(target_arch = "wasm32")]
        Kernel::Narrow(_) | Kernel::Many(_) | Kernel::AttentionBackward(_) => {
            unreachable!("browsers do without")
        }
        Kernel::Custom(custom) => custom::shader(custom, epilogue, style),
        Kernel::Gather(gather) => gather::shader(gather, epilogue, style),
        Kernel::Matmul(matmul) => matmul::shader(matmul, epilogue, candidate, abilities),
        Kernel::Joint(products) => matmul::joint(products, candidate, abilities),
        Kernel::Attention(attention) => {
            attention::shader(attention, epilogue, candidate, abilities)
        }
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
