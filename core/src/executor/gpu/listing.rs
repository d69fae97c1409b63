//! Lists shaders with no GPU at hand, for tools that compile them for other chips.

use super::{
    Abilities,
    kernels::{candidates, shader_for},
};
use crate::{
    KernelStyle, Result,
    compiler::{join_products, lower},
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
    /// Whether its indices are kept within bounds.
    pub checks_bounds: bool,
    /// Its storage bindings, which follow the uniform one.
    pub storage_bindings: usize,
}

/// What the kernels are chosen for.
#[derive(Clone, Copy, Debug)]
pub struct Chip {
    /// The width of its subgroups.
    pub lanes: usize,
    /// Whether it has cooperative matrices of 16 x 16 in f16.
    pub has_matrix_units: bool,
}

impl Chip {
    fn abilities(self) -> Abilities {
        Abilities {
            style: KernelStyle::Hardware,
            workgroup_bytes: 64 << 10,
            workgroup_threads: 1024,
            subgroups: Some(self.lanes),
            has_packed_dot: true,
            has_f64: true,
            is_metal: false,
            half_matrices: self.has_matrix_units.then_some(16),
            float_matrices: None,
        }
    }

    pub(crate) fn target(self) -> Target {
        super::open::target(&wgpu::Limits::default(), &self.abilities(), false)
    }
}

impl ShaderListing {
    pub(crate) fn of(graph: &Graph, chip: Chip) -> Result<Vec<Self>> {
        let (abilities, target, mut all) = (chip.abilities(), chip.target(), Vec::new());
        for dispatch in &join_products(lower(graph, target)?, &target).dispatches {
            for (place, candidate) in candidates(dispatch, &abilities).into_iter().enumerate() {
                let shader = shader_for(dispatch, candidate, &abilities)?;
                all.push(Self {
                    kernel: shader.variant.kernel.name,
                    candidate: format!("{candidate:?}"),
                    is_default: place == 0,
                    source: shader.variant.source(),
                    checks_bounds: shader.variant.needs_bounds_checks(),
                    storage_bindings: shader.bindings.len(),
                });
            }
        }
        Ok(all)
    }
}
