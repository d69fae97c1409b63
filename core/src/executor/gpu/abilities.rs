//! What an adapter offers beyond WebGPU's core. Every kernel that uses any of it has a fallback.

use wgpu::{Adapter, Features};

use crate::{DeviceOptions, KernelStyle, base::HAS_F64};

/// Kernels pass an f64 around as its bits, which takes a u64. naga can cast between the two only for Vulkan.
const DOUBLES: Features = Features::SHADER_F64.union(Features::SHADER_INT64);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Abilities {
    pub style: KernelStyle,
    pub workgroup_bytes: usize,
    #[cfg(not(target_arch = "wasm32"))]
    pub workgroup_threads: usize,
    /// The most lanes that a subgroup may have, if there are subgroups.
    pub subgroups: Option<usize>,
    pub has_packed_dot: bool,
    pub has_f64: bool,
    #[cfg(not(target_arch = "wasm32"))]
    pub is_metal: bool,
    /// The side of the square cooperative matrices that multiply f16 into f32, and of those all in f32.
    #[cfg(not(target_arch = "wasm32"))]
    pub half_matrices: Option<usize>,
    #[cfg(not(target_arch = "wasm32"))]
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
            // On an H200 they gave wrong results. `parts/cells_quads.wgsl` has the likely cause, but its
            // remedy has not run there. Admit NVIDIA once `coracle check` passes on one of its GPUs.
            const NVIDIA: u32 = 0x10de;
            info.vendor != NVIDIA
                && (!info.name.starts_with("llvmpipe") || info.subgroup_max_size == 8)
        };
        let matrices = if may_ask { matrices } else { Features::empty() };
        let doubles = if HAS_F64 { DOUBLES } else { Features::empty() };
        adapter.features() & (Features::SUBGROUP | Features::PIPELINE_CACHE | matrices | doubles)
    }

    /// The widest subgroup of a device that has cooperative matrices.
    #[cfg(not(target_arch = "wasm32"))]
    pub fn lanes(&self) -> usize {
        self.subgroups.expect("matrices come with subgroups")
    }

    pub fn has_matrix_units(&self) -> bool {
        #[cfg(not(target_arch = "wasm32"))]
        return self.style == KernelStyle::Hardware && self.half_matrices.is_some();
        #[cfg(target_arch = "wasm32")]
        false
    }

    /// Only an adapter can tell which cooperative matrices there are.
    #[cfg_attr(target_arch = "wasm32", expect(unused_variables, reason = "browsers have none"))]
    pub fn of(
        device: &wgpu::Device,
        info: &wgpu::AdapterInfo,
        adapter: Option<&Adapter>,
        style: KernelStyle,
        options: &DeviceOptions,
    ) -> Self {
        let has_subgroups = device.features().contains(Features::SUBGROUP);
        let is_metal = info.backend == wgpu::Backend::Metal;
        // wgpu gives 64 for every GPU on Metal, and Apple's own have 32.
        let lanes =
            if is_metal && info.name.starts_with("Apple") { 32 } else { info.subgroup_max_size };
        Self {
            style,
            #[cfg(not(target_arch = "wasm32"))]
            is_metal,
            workgroup_bytes: device.limits().max_compute_workgroup_storage_size as usize,
            #[cfg(not(target_arch = "wasm32"))]
            workgroup_threads: device.limits().max_compute_invocations_per_workgroup as usize,
            subgroups: has_subgroups.then_some(lanes as usize),
            has_f64: HAS_F64
                && info.backend == wgpu::Backend::Vulkan
                && device.features().contains(DOUBLES),
            has_packed_dot: cfg!(feature = "quantised") && super::adapter::has_packed_dot(options),
            #[cfg(not(target_arch = "wasm32"))]
            half_matrices: adapter.and_then(|it| matrix_side(it, device, true)),
            #[cfg(not(target_arch = "wasm32"))]
            float_matrices: adapter.and_then(|it| matrix_side(it, device, false)),
        }
    }
}

#[cfg(not(target_arch = "wasm32"))]
fn matrix_side(adapter: &Adapter, device: &wgpu::Device, is_half: bool) -> Option<usize> {
    use wgpu::CooperativeScalarType::{F16, F32};

    let needed =
        Features::EXPERIMENTAL_COOPERATIVE_MATRIX | Features::SHADER_F16 | Features::SUBGROUP;
    let limits = device.limits();
    let has_matrices = device.features().contains(needed)
        && limits.max_compute_workgroup_storage_size >= 32 << 10
        && 4 * adapter.get_info().subgroup_max_size <= limits.max_compute_invocations_per_workgroup;
    // Tiles of larger f32 fragments would not fit in workgroup memory.
    let (factor, most) = if is_half { (F16, 16) } else { (F32, 8) };
    let all = has_matrices.then(|| adapter.cooperative_matrix_properties())?;
    let squares = all.iter().filter(|it| it.m_size == it.n_size && it.n_size == it.k_size);
    let fitting = squares.filter(|it| (it.ab_type, it.cr_type) == (factor, F32));
    fitting.map(|it| it.m_size as usize).filter(|&it| it == 8 || it == most).max()
}
