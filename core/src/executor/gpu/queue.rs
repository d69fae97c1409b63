//! Batches uploads and dispatches into submits, and reads results back.

use wgpu::{BindGroup, Buffer, BufferUsages, ComputePipeline, MapMode};

use super::{
    budget::{Budget, FLAG_BYTES, PARAMS_BINDING_BYTES, PARAMS_BYTES},
    context::Context,
    mappable::Mappable,
    staging::Staging,
};
use crate::{AllocatorPeaks, Result};

/// The GPU starts on a batch while the host records the next.
const DISPATCHES_PER_SUBMIT: usize = 128;

enum Command {
    Upload { from: u64, to: Buffer, at: u64, bytes: u64 },
    Dispatch { pipeline: ComputePipeline, bindings: BindGroup, params_at: u32, grid: [u32; 2] },
}

pub(super) struct Queue {
    pub uniforms: Buffer,
    /// Where kernels report a bad index.
    pub flag: Buffer,
    pub submits: u64,
    pub allocator: Option<AllocatorPeaks>,
    audits_allocator: bool,
    /// A submit's parameters go at its start, and data after them.
    staging: Staging,
    readback: Mappable,
    staged_bytes: u64,
    params: Vec<u32>,
    commands: Vec<Command>,
    dispatches: usize,
}

impl Queue {
    pub async fn new(context: &Context, budget: Budget, audits_allocator: bool) -> Result<Self> {
        let wanted = [
            (PARAMS_BYTES + PARAMS_BINDING_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            (FLAG_BYTES, super::TENSOR_USAGE),
            (budget.staging_bytes(), BufferUsages::MAP_READ | BufferUsages::COPY_DST),
        ];
        let staging = Staging::new(context, PARAMS_BYTES + budget.staging_bytes()).await?;
        let created = context.create_buffers(&wanted).await?;
        Ok(Self {
            uniforms: created[0].clone(),
            flag: created[1].clone(),
            readback: Mappable::new(created[2].clone()),
            submits: 0,
            allocator: None,
            audits_allocator,
            staging,
            staged_bytes: 0,
            params: Vec::new(),
            commands: Vec::new(),
            dispatches: 0,
        })
    }

    /// Forgets the commands that were not submitted.
    pub fn clear(&mut self) {
        self.commands.clear();
        self.params.clear();
        (self.staged_bytes, self.dispatches) = (0, 0);
    }

    /// `at` is a multiple of four, and the data is padded with zeros to one.
    pub async fn upload(
        &mut self,
        context: &Context,
        mut data: &[u8],
        to: &Buffer,
        mut at: u64,
    ) -> Result<()> {
        while !data.is_empty() {
            let from = PARAMS_BYTES + self.staged_bytes;
            let room = self.staging.buffer().size() - from;
            if room == 0 {
                self.submit(context).await?;
                continue;
            }
            let (piece, rest) = data.split_at(data.len().min(room as usize));
            self.staging.write(context, from, piece).await?;
            let bytes = piece.len().next_multiple_of(4) as u64;
            self.commands.push(Command::Upload { from, to: to.clone(), at, bytes });
            self.staged_bytes += bytes.next_multiple_of(wgpu::MAP_ALIGNMENT);
            (data, at) = (rest, at + bytes);
        }
        Ok(())
    }

    pub async fn dispatch(
        &mut self,
        context: &Context,
        pipeline: &ComputePipeline,
        bindings: BindGroup,
        params: impl ExactSizeIterator<Item = u32>,
        grid: [u32; 2],
    ) -> Result<()> {
        let is_full = 4 * (self.params.len() + params.len()) as u64 > PARAMS_BYTES;
        if is_full || self.dispatches == DISPATCHES_PER_SUBMIT {
            self.submit(context).await?;
        }
        let params_at = 4 * self.params.len() as u32;
        self.params.extend(params);
        // Dynamic offsets are multiples of 256 bytes.
        self.params.resize(self.params.len().next_multiple_of(64), 0);
        self.commands.push(Command::Dispatch {
            pipeline: pipeline.clone(),
            bindings,
            params_at,
            grid,
        });
        self.dispatches += 1;
        Ok(())
    }

    pub async fn submit(&mut self, context: &Context) -> Result<()> {
        if self.commands.is_empty() {
            return Ok(());
        }
        if !self.params.is_empty() {
            self.staging.write(context, 0, bytemuck::cast_slice(&self.params)).await?;
        }
        context.guarded(|| {
            self.staging.before_submit();
            let encoder = self.encode(context);
            let submit = self.send(context, encoder);
            self.staging.after_submit(context, submit);
        });
        self.clear();
        context.check()
    }

    fn encode(&self, context: &Context) -> wgpu::CommandEncoder {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        let staging = self.staging.buffer();
        if !self.params.is_empty() {
            encoder.copy_buffer_to_buffer(
                staging,
                0,
                &self.uniforms,
                0,
                4 * self.params.len() as u64,
            );
        }
        let mut pass = None;
        for command in &self.commands {
            match command {
                Command::Upload { from, to, at, bytes } => {
                    pass = None;
                    encoder.copy_buffer_to_buffer(staging, *from, to, *at, *bytes);
                }
                Command::Dispatch { pipeline, bindings, params_at, grid } => {
                    let pass = pass.get_or_insert_with(|| {
                        encoder.begin_compute_pass(&Default::default()).forget_lifetime()
                    });
                    pass.set_pipeline(pipeline);
                    pass.set_bind_group(0, bindings, &[*params_at]);
                    pass.dispatch_workgroups(grid[0], grid[1], 1);
                }
            }
        }
        drop(pass);
        encoder
    }

    fn send(
        &mut self,
        context: &Context,
        encoder: wgpu::CommandEncoder,
    ) -> Option<wgpu::SubmissionIndex> {
        let commands = encoder.finish();
        if self.audits_allocator
            && let Some(report) = context.device.generate_allocator_report()
        {
            let peaks = self.allocator.get_or_insert_default();
            peaks.allocated = peaks.allocated.max(report.total_allocated_bytes);
            peaks.reserved = peaks.reserved.max(report.total_reserved_bytes);
        }
        self.submits += 1;
        context.queue.submit([commands])
    }

    /// Reads the start of a buffer into an empty list, after all that was submitted.
    pub async fn download(
        &mut self,
        context: &Context,
        from: &Buffer,
        len: usize,
        data: &mut Vec<u8>,
    ) -> Result<()> {
        // A read that was dropped midway leaves the buffer mapped.
        if self.readback.is_mapping() {
            self.readback.finish_mapping(context).await?;
            self.readback.buffer.unmap();
        }
        let padded = len.next_multiple_of(4);
        while data.len() < padded {
            let bytes = self.readback.buffer.size().min((padded - data.len()) as u64);
            context.guarded(|| {
                let mut encoder = context.device.create_command_encoder(&Default::default());
                encoder.copy_buffer_to_buffer(
                    from,
                    data.len() as u64,
                    &self.readback.buffer,
                    0,
                    bytes,
                );
                let submit = self.send(context, encoder);
                self.readback.start_mapping(MapMode::Read, bytes, submit);
            });
            self.readback.finish_mapping(context).await?;
            let view = self.readback.buffer.get_mapped_range(..bytes);
            append(data, view.map_err(|error| context.fail(error))?);
            self.readback.buffer.unmap();
        }
        context.settle().await?;
        data.truncate(len);
        Ok(())
    }
}

#[cfg(not(target_arch = "wasm32"))]
fn append(data: &mut Vec<u8>, view: wgpu::BufferView) {
    data.extend_from_slice(&view);
}

/// As a slice, the view would be copied into wasm memory first.
#[cfg(target_arch = "wasm32")]
fn append(data: &mut Vec<u8>, view: wgpu::BufferView) {
    let (bytes, start) = (view.as_uint8array(), data.len());
    data.resize(start + bytes.length() as usize, 0);
    bytes.copy_to(&mut data[start..]);
}
