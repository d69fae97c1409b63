//! A program with a wgpu device of its own, in which tests embed coracle.

use std::sync::LazyLock;

use coracle::{
    Device,
    wgpu::{self, BufferUsages as Usage, util::DeviceExt},
};
use coracle_native::Wait;
use coracle_tests::{devices::gpu, harness::Outcome};

/// Of the row of pixels that the app draws on.
pub const WIDTH: u32 = 64;
const FORMAT: wgpu::TextureFormat = wgpu::TextureFormat::R32Float;
const POINTS: &str = "
@vertex fn place(@location(0) at: vec2f) -> @builtin(position) vec4f { return vec4f(at, 0, 1); }
@fragment fn light() -> @location(0) vec4f { return vec4f(1); }";

pub struct App {
    pub gpu: wgpu::Device,
    pub queue: wgpu::Queue,
}

impl App {
    pub fn with(required_limits: wgpu::Limits) -> Outcome<Self> {
        static INSTANCE: LazyLock<wgpu::Instance> = LazyLock::new(|| {
            let usual = wgpu::InstanceDescriptor::new_without_display_handle();
            wgpu::Instance::new(wgpu::InstanceDescriptor {
                flags: wgpu::InstanceFlags::empty(),
                ..usual
            })
        });
        let adapter = INSTANCE.request_adapter(&Default::default()).wait()?;
        let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
        let (gpu, queue) = adapter.request_device(&descriptor).wait()?;
        Ok(Self { gpu, queue })
    }

    pub fn start() -> Outcome<(Self, Device)> {
        let app = Self::with(wgpu::Limits::default())?;
        let device = Device::from_wgpu(&app.gpu, &app.queue, &gpu().autotune(false)).wait()?;
        Ok((app, device))
    }

    pub fn buffer(&self, values: &[f32], usage: Usage) -> wgpu::Buffer {
        let contents = &values.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
        self.gpu.create_buffer_init(&wgpu::util::BufferInitDescriptor {
            label: None,
            contents,
            usage,
        })
    }

    pub fn read(&self, buffer: &wgpu::Buffer, count: usize) -> Outcome<Vec<f32>> {
        let copy = self.buffer(&vec![0.0; count], Usage::COPY_DST | Usage::MAP_READ);
        let mut encoder = self.gpu.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, 0, &copy, 0, copy.size());
        encoder.map_buffer_on_submit(&copy, wgpu::MapMode::Read, .., drop);
        self.queue.submit([encoder.finish()]);
        // Another thread that polls may be the one to finish the mapping.
        loop {
            self.gpu.poll(wgpu::PollType::wait_indefinitely())?;
            if let Ok(bytes) = copy.get_mapped_range(..) {
                return Ok(bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect());
            }
        }
    }

    /// Draws `count` points from the vertex buffer that `bind` sets, and returns the lit pixels.
    /// What `bind` returns is kept until the drawing is done.
    pub fn draw<Kept>(
        &self,
        count: usize,
        bind: impl FnOnce(&mut wgpu::RenderPass) -> Outcome<Kept>,
    ) -> Outcome<Vec<u32>> {
        let row = self.gpu.create_texture(&wgpu::TextureDescriptor {
            label: None,
            size: wgpu::Extent3d { width: WIDTH, ..Default::default() },
            mip_level_count: 1,
            sample_count: 1,
            dimension: wgpu::TextureDimension::D2,
            format: FORMAT,
            usage: wgpu::TextureUsages::RENDER_ATTACHMENT | wgpu::TextureUsages::COPY_SRC,
            view_formats: &[],
            texture_binding_view_dimension: None,
        });
        let mut encoder = self.gpu.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_render_pass(&wgpu::RenderPassDescriptor {
            color_attachments: &[Some(wgpu::RenderPassColorAttachment {
                view: &row.create_view(&Default::default()),
                depth_slice: None,
                resolve_target: None,
                ops: Default::default(),
            })],
            ..Default::default()
        });
        pass.set_pipeline(&self.point_pipeline());
        let _kept = bind(&mut pass)?;
        pass.draw(0..count.try_into()?, 0..1);
        drop(pass);

        let buffer = &self.buffer(&[0.; WIDTH as usize], Usage::COPY_DST | Usage::COPY_SRC);
        let pixels = wgpu::TexelCopyBufferInfo { buffer, layout: Default::default() };
        encoder.copy_texture_to_buffer(row.as_image_copy(), pixels, row.size());
        self.queue.submit([encoder.finish()]);
        let brightness = self.read(buffer, WIDTH as usize)?;
        Ok((0..WIDTH).filter(|&pixel| brightness[pixel as usize] > 0.0).collect())
    }

    fn point_pipeline(&self) -> wgpu::RenderPipeline {
        let source = wgpu::ShaderSource::Wgsl(POINTS.into());
        let module =
            &self.gpu.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source });
        let points = wgpu::VertexBufferLayout {
            array_stride: 8,
            step_mode: wgpu::VertexStepMode::Vertex,
            attributes: &wgpu::vertex_attr_array![0 => Float32x2],
        };
        self.gpu.create_render_pipeline(&wgpu::RenderPipelineDescriptor {
            label: None,
            layout: None,
            vertex: wgpu::VertexState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                buffers: &[Some(points)],
            },
            fragment: Some(wgpu::FragmentState {
                module,
                entry_point: None,
                compilation_options: Default::default(),
                targets: &[Some(FORMAT.into())],
            }),
            primitive: wgpu::PrimitiveState {
                topology: wgpu::PrimitiveTopology::PointList,
                ..Default::default()
            },
            depth_stencil: None,
            multisample: Default::default(),
            multiview_mask: None,
            cache: None,
        })
    }
}
