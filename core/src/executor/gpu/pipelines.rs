//! Caches compiled shaders and bind groups.

use std::{num::NonZeroU64, sync::Arc, time::Duration};

use coracle_shaders::{Kernel, Variant};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;
use wgpu::{BindGroup, BindGroupLayout, Buffer, BufferBindingType, ComputePipeline};

use super::{budget::PARAMS_BINDING_BYTES, cache::Shelf, context::Context};

/// When there are more, all are dropped and built again as needed.
const MAX_BIND_GROUPS: usize = 1 << 16;
/// Lavapipe 26 maps memory for each, and crashes once a process has Linux's usual limit of 65,530
/// mappings.
const MAX_SOFTWARE_BIND_GROUPS: usize = 1 << 13;
const BLOB: &str = "pipelines";

pub(super) struct Pipeline {
    pub raw: ComputePipeline,
    layout: BindGroupLayout,
    /// One bit for each storage binding.
    writable: u128,
}

#[derive(Default)]
pub(super) struct Pipelines {
    pub count: u64,
    pub bind_groups_built: u64,
    pub compile_time: Duration,
    #[cfg(feature = "faults")]
    pub planted: Option<[String; 2]>,
    max_bind_groups: usize,
    /// The driver keeps accesses to buffers within bounds by itself.
    guards_buffers: bool,
    /// The driver's own cache, and where that is kept.
    stored: Option<(wgpu::PipelineCache, Shelf)>,
    count_when_saved: u64,
    pipelines: FxHashMap<Variant, Arc<Pipeline>>,
    /// By the number of storage bindings, and which are writable.
    layouts: FxHashMap<(usize, u128), BindGroupLayout>,
    /// By which bindings are writable, and the ids of their buffers.
    bind_groups: FxHashMap<(u128, SmallVec<[u64; 8]>), BindGroup>,
}

impl Pipelines {
    pub fn new(
        context: &Context,
        shelf: Option<Shelf>,
        is_software: bool,
        backend: wgpu::Backend,
    ) -> Self {
        let has_cache = context.device.features().contains(wgpu::Features::PIPELINE_CACHE);
        let mut pipelines = Self::default();
        pipelines.guards_buffers = backend == wgpu::Backend::Vulkan;
        pipelines.max_bind_groups =
            if is_software { MAX_SOFTWARE_BIND_GROUPS } else { MAX_BIND_GROUPS };
        pipelines.stored = shelf.filter(|_| has_cache).map(|shelf| {
            let data = shelf.load(BLOB);
            let descriptor = wgpu::PipelineCacheDescriptor {
                label: None,
                data: data.as_deref(),
                fallback: true,
            };
            // SAFETY: the data is what `get_data` gave on this adapter and driver, by its checksum.
            let create = || unsafe { context.device.create_pipeline_cache(&descriptor) };
            (context.guarded(create), shelf)
        });
        pipelines
    }

    /// Drops all that belongs to a lost device.
    pub fn clear(&mut self) {
        self.stored = None;
        self.pipelines.clear();
        self.layouts.clear();
        self.bind_groups.clear();
    }

    /// Stores the driver's cache, if that has grown.
    pub fn save(&mut self) {
        if let Some((cache, shelf)) = &self.stored
            && std::mem::replace(&mut self.count_when_saved, self.count) < self.count
            && let Some(data) = cache.get_data()
        {
            shelf.store(BLOB, &data);
        }
    }

    pub fn get(
        &mut self,
        context: &Context,
        variant: &Variant,
        writable: &[bool],
    ) -> Arc<Pipeline> {
        self.pipelines.get(variant).cloned().unwrap_or_else(|| {
            let pipeline = context.guarded(|| self.build(context, variant, writable));
            self.pipelines.insert(variant.clone(), pipeline.clone());
            pipeline
        })
    }

    /// The error is the driver's reason to refuse it.
    pub async fn try_get(
        &mut self,
        context: &Context,
        variant: &Variant,
        writable: &[bool],
    ) -> Result<Arc<Pipeline>, String> {
        if let Some(pipeline) = self.pipelines.get(variant) {
            return Ok(pipeline.clone());
        }
        let built = context.attempt(|| self.build(context, variant, writable)).await;
        let pipeline = built.inspect_err(|error| {
            tracing::info!(target: "coracle::tuning", "a kernel does not compile: {error}");
        })?;
        self.pipelines.insert(variant.clone(), pipeline.clone());
        Ok(pipeline)
    }

    fn build(&mut self, context: &Context, variant: &Variant, writable: &[bool]) -> Arc<Pipeline> {
        let started = web_time::Instant::now();
        let bits = writable.iter().rev().fold(0, |bits, &bit| bits << 1 | u128::from(bit));
        let layout = self.layouts.entry((writable.len(), bits));
        let layout = layout.or_insert_with(|| create_layout(&context.device, writable)).clone();
        let (source, cache) = (variant.source(), self.stored.as_ref().map(|it| &it.0));
        #[cfg(feature = "faults")]
        let source =
            self.planted.iter().fold(source, |it, [right, wrong]| it.replace(right, wrong));
        let checks_bounds = variant.needs_bounds_checks() || !self.guards_buffers;
        let raw = compile(&context.device, (variant.kernel, checks_bounds), source, &layout, cache);
        self.count += 1;
        self.compile_time += started.elapsed();
        Arc::new(Pipeline { raw, layout, writable: bits })
    }

    /// `buffers` are the storage bindings, each with an id that no other buffer ever has.
    pub fn bind_group(
        &mut self,
        context: &Context,
        pipeline: &Pipeline,
        uniforms: &Buffer,
        buffers: &[(u64, &Buffer)],
    ) -> BindGroup {
        if self.bind_groups.len() >= self.max_bind_groups {
            self.bind_groups.clear();
        }
        let key = (pipeline.writable, buffers.iter().map(|&(id, _)| id).collect());
        let create = || {
            self.bind_groups_built += 1;
            let size = NonZeroU64::new(PARAMS_BINDING_BYTES);
            let params = wgpu::BufferBinding { buffer: uniforms, offset: 0, size };
            let storage = buffers.iter().map(|(_, buffer)| buffer.as_entire_binding());
            let entries: Vec<_> = (0..)
                .zip([wgpu::BindingResource::Buffer(params)].into_iter().chain(storage))
                .map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource })
                .collect();
            let layout = &pipeline.layout;
            context.device.create_bind_group(&wgpu::BindGroupDescriptor {
                label: None,
                layout,
                entries: &entries,
            })
        };
        self.bind_groups.entry(key).or_insert_with(|| context.guarded(create)).clone()
    }

    pub fn forget_buffers(&mut self, ids: Vec<u64>) {
        let ids: FxHashSet<u64> = ids.into_iter().collect();
        self.bind_groups.retain(|(_, bound), _| bound.iter().all(|id| !ids.contains(id)));
    }
}

impl Drop for Pipelines {
    fn drop(&mut self) {
        self.save();
    }
}

/// Binding 0 is the parameters, and the storage buffers follow.
fn create_layout(device: &wgpu::Device, writable: &[bool]) -> BindGroupLayout {
    let storage =
        writable.iter().map(|&writable| BufferBindingType::Storage { read_only: !writable });
    let entries: Vec<_> = (0..)
        .zip([BufferBindingType::Uniform].into_iter().chain(storage))
        .map(|(binding, ty)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: binding == 0,
                min_binding_size: None,
            },
            count: None,
        })
        .collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}

fn compile(
    device: &wgpu::Device,
    (kernel, checks_bounds): (Kernel, bool),
    source: String,
    layout: &BindGroupLayout,
    cache: Option<&wgpu::PipelineCache>,
) -> ComputePipeline {
    let (label, is_custom) = (Some(kernel.name), kernel.is_custom());
    tracing::trace!(target: "coracle::shader", kernel = kernel.name, source);
    let descriptor =
        wgpu::ShaderModuleDescriptor { label, source: wgpu::ShaderSource::Wgsl(source.into()) };
    let checks = wgpu::ShaderRuntimeChecks {
        force_loop_bounding: is_custom,
        int_div_checks: is_custom,
        bounds_checks: checks_bounds,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    // SAFETY: every loop in our kernels counts up to a length, and no divisor is zero, since empty
    // tensors never reach a kernel. Those that go without bounds checks index their own arrays by threads and
    // constants alone, and the driver guards their buffers. For a user's kernel all checks stay on.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
    let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label: None,
        bind_group_layouts: &[Some(layout)],
        immediate_size: 0,
    });
    device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&layout),
        module: &module,
        entry_point: Some("main"),
        // Our kernels write workgroup memory before they read it.
        compilation_options: wgpu::PipelineCompilationOptions {
            constants: &[],
            zero_initialize_workgroup_memory: is_custom,
        },
        cache,
    })
}
