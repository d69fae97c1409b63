//! Lists shaders with no GPU at hand, for tools that compile them for other chips.

use super::{
    Abilities,
    kernels::{candidates, shader_for},
};
use crate::{
    KernelStyle, Result,
    compiler::lower,
    ir::{Target, graph::Graph},
};

/// One hardware candidate of one dispatch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShaderListing {
    /// The name of its kernel file.
    pub kernel: &'static str,
    /// Which candidate it is.
    pub candidate: String,
    /// Whether the dispatch takes it untuned.
    pub is_default: bool,
    /// The whole WGSL module.
    pub source: String,
    /// Its storage bindings, which follow the uniform one.
    pub storage_bindings: usize,
}

impl ShaderListing {
    pub(crate) fn target() -> Target {
        super::open::target(&wgpu::Limits::default(), KernelStyle::Hardware, false)
    }

    pub(crate) fn of(graph: &Graph) -> Result<Vec<Self>> {
        let abilities = Abilities {
            style: KernelStyle::Hardware,
            workgroup_bytes: 64 << 10,
            subgroups: Some(64),
            has_packed_dot: true,
            half_matrices: None,
            float_matrices: None,
        };
        let mut all = Vec::new();
        for dispatch in &lower(graph, Self::target())?.dispatches {
            for (place, candidate) in candidates(dispatch, &abilities).into_iter().enumerate() {
                let shader = shader_for(dispatch, candidate, &abilities)?;
                all.push(Self {
                    kernel: shader.variant.kernel.name,
                    candidate: format!("{candidate:?}"),
                    is_default: place == 0,
                    source: shader.variant.source(),
                    storage_bindings: shader.bindings.len(),
                });
            }
        }
        Ok(all)
    }
}
