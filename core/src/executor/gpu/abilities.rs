//! What an adapter offers beyond WebGPU's core. Every kernel that uses any of it has a fallback.

use wgpu::{Adapter, CooperativeScalarType, Features};

use crate::KernelStyle;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    pub style: KernelStyle,
    pub workgroup_bytes: usize,
    /// The most lanes that a subgroup may have, if there are subgroups.
    pub subgroups: Option<usize>,
    pub has_packed_dot: bool,
    /// The side of the square cooperative matrices that multiply f16 into f32, and of those all in f32.
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "browsers have none"))]
    pub half_matrices: Option<usize>,
    #[cfg_attr(target_arch = "wasm32", expect(dead_code, reason = "browsers have none"))]
    pub float_matrices: Option<usize>,
}

impl Abilities {
    /// The features to ask for.
    pub fn features(adapter: &Adapter) -> Features {
        let matrices = Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16;
        // Lavapipe lists matrices at every subgroup width, but has them for 8 lanes alone. With 4 it
        // refuses them, on which wgpu panics, and with 16 its compiler crashes.
        let may_ask = !cfg!(target_arch = "wasm32") && {
            let info = adapter.get_info();
            !info.name.starts_with("llvmpipe") || info.subgroup_max_size == 8
        };
        let matrices = if may_ask { matrices } else { Features::empty() };
        adapter.features() & (Features::SUBGROUP | Features::PIPELINE_CACHE | matrices)
    }

    pub fn of(adapter: &Adapter, device: &wgpu::Device, style: KernelStyle) -> Self {
        let (features, limits) = (device.features(), device.limits());
        let subgroups = (features.contains(Features::SUBGROUP))
            .then(|| adapter.get_info().subgroup_max_size as usize);
        let has_matrices = !cfg!(target_arch = "wasm32")
            && features.contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16)
            && limits.max_compute_workgroup_storage_size >= 32 << 10
            && subgroups
                .is_some_and(|it| 4 * it as u32 <= limits.max_compute_invocations_per_workgroup);
        let side_for = |factor| {
            let all = has_matrices.then(|| adapter.cooperative_matrix_properties())?;
            let squares = all.iter().filter(|it| it.m_size == it.n_size && it.n_size == it.k_size);
            let fitting = squares
                .filter(|it| (it.ab_type, it.cr_type) == (factor, CooperativeScalarType::F32));
            // Tiles of larger f32 fragments would not fit in workgroup memory.
            let most = if factor == CooperativeScalarType::F16 { 16 } else { 8 };
            fitting.map(|it| it.m_size as usize).filter(|&it| it == 8 || it == most).max()
        };
        Self {
            style,
            workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
            subgroups,
            has_packed_dot: cfg!(feature = "quantised") && super::adapter::has_packed_dot(),
            half_matrices: side_for(CooperativeScalarType::F16),
            float_matrices: side_for(CooperativeScalarType::F32),
        }
    }
}
