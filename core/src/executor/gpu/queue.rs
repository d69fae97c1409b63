//! Batches uploads and dispatches into submits, through a fixed ring of staging buffers.
//!
//! `Queue::write_buffer` would allocate staging memory that the budget cannot see, and loses the
//! device if that fails.

use futures::channel::oneshot;
use wgpu::{BindGroup, Buffer, BufferAsyncError, BufferUsages, ComputePipeline, MapMode};

use super::{
    budget::{Budget, FLAG_BYTES, PARAMS_BINDING_BYTES, PARAMS_BYTES, STAGING_BUFFERS},
    context::Context,
};
use crate::{AllocatorPeaks, Result};

/// The GPU starts on a batch while the host records the next.
const DISPATCHES_PER_SUBMIT: usize = 128;

enum Command {
    Upload { from: u64, to: Buffer, at: u64, bytes: u64 },
    Dispatch { pipeline: ComputePipeline, bindings: BindGroup, params_at: u32, grid: [u32; 2] },
}

type Mapping = oneshot::Receiver<Result<(), BufferAsyncError>>;

/// A buffer that the host maps.
struct Mappable {
    buffer: Buffer,
    /// A map that was asked for, and the submit that it waits on.
    pending: Option<(Mapping, Option<wgpu::SubmissionIndex>)>,
}

impl Mappable {
    async fn new(context: &Context, bytes: u64, usage: BufferUsages) -> Result<Self> {
        Ok(Self { buffer: context.create_buffer(bytes, usage).await?, pending: None })
    }

    fn start_mapping(&mut self, mode: MapMode, bytes: u64, submit: Option<wgpu::SubmissionIndex>) {
        let (sender, receiver) = oneshot::channel();
        self.buffer.map_async(mode, ..bytes, move |result| sender.send(result).unwrap_or_default());
        self.pending = Some((receiver, submit));
    }

    async fn finish_mapping(&mut self, context: &Context) -> Result<()> {
        let Some((receiver, submit)) = &mut self.pending else { return Ok(()) };
        let outcome = match receiver.try_recv() {
            Ok(Some(outcome)) => Ok(outcome),
            Ok(None) => {
                context.drive(submit.clone()).await?;
                receiver.await
            }
            Err(cancelled) => Err(cancelled),
        };
        self.pending = None;
        outcome.unwrap_or(Err(BufferAsyncError)).map_err(|error| context.fail(error))
    }
}

pub(super) struct Queue {
    pub uniforms: Buffer,
    /// Where kernels report a bad index.
    pub flag: Buffer,
    pub submits: u64,
    pub allocator: Option<AllocatorPeaks>,
    audits_allocator: bool,
    /// The first is being filled: parameters at its start, and data after them.
    ring: Vec<Mappable>,
    readback: Mappable,
    staged_bytes: u64,
    params: Vec<u32>,
    commands: Vec<Command>,
    dispatches: usize,
}

impl Queue {
    pub async fn new(context: &Context, budget: Budget, audits_allocator: bool) -> Result<Self> {
        use BufferUsages as Usage;
        let staging = budget.staging_bytes();
        let mut ring = Vec::new();
        for _ in 0..STAGING_BUFFERS {
            let usage = Usage::MAP_WRITE | Usage::COPY_SRC;
            ring.push(Mappable::new(context, PARAMS_BYTES + staging, usage).await?);
        }
        let uniform_bytes = PARAMS_BYTES + PARAMS_BINDING_BYTES;
        Ok(Self {
            uniforms: context
                .create_buffer(uniform_bytes, Usage::UNIFORM | Usage::COPY_DST)
                .await?,
            flag: context.create_buffer(FLAG_BYTES, super::TENSOR_USAGE).await?,
            readback: Mappable::new(context, staging, Usage::MAP_READ | Usage::COPY_DST).await?,
            submits: 0,
            allocator: None,
            audits_allocator,
            ring,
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
            let room = self.ring[0].buffer.size() - from;
            if room == 0 {
                self.submit(context).await?;
                continue;
            }
            let (piece, rest) = data.split_at(data.len().min(room as usize));
            let bytes = self.stage(context, from, piece).await?;
            self.commands.push(Command::Upload { from, to: to.clone(), at, bytes });
            self.staged_bytes += bytes.next_multiple_of(wgpu::MAP_ALIGNMENT);
            (data, at) = (rest, at + bytes);
        }
        Ok(())
    }

    /// Writes into the open staging buffer, and returns the padded length.
    async fn stage(&mut self, context: &Context, at: u64, data: &[u8]) -> Result<u64> {
        let staging = &mut self.ring[0];
        staging.finish_mapping(context).await?;
        let padded = data.len().next_multiple_of(4);
        let view = staging.buffer.get_mapped_range_mut(at..at + padded as u64);
        let mut view = view.map_err(|error| context.fail(error))?;
        view.slice(..data.len()).copy_from_slice(data);
        view.slice(data.len()..).copy_from_slice(&[0; 4][..padded - data.len()]);
        Ok(padded as u64)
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
            let params = self.params.clone();
            self.stage(context, 0, bytemuck::cast_slice(&params)).await?;
        }
        context.guarded(|| {
            self.ring[0].buffer.unmap();
            let encoder = self.encode(context);
            let submit = self.send(context, encoder);
            let staging = &mut self.ring[0];
            staging.start_mapping(MapMode::Write, staging.buffer.size(), submit);
        });
        self.ring.rotate_left(1);
        self.clear();
        context.check()
    }

    fn encode(&self, context: &Context) -> wgpu::CommandEncoder {
        let mut encoder = context.device.create_command_encoder(&Default::default());
        let staging = &self.ring[0].buffer;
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

    /// Reads the start of a buffer, after all that was submitted.
    pub async fn download(
        &mut self,
        context: &Context,
        from: &Buffer,
        len: usize,
    ) -> Result<Vec<u8>> {
        // A read that was dropped midway leaves the buffer mapped.
        if self.readback.pending.is_some() {
            self.readback.finish_mapping(context).await?;
            self.readback.buffer.unmap();
        }
        let padded = len.next_multiple_of(4);
        let mut data = Vec::with_capacity(padded);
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
            data.extend_from_slice(&view.map_err(|error| context.fail(error))?);
            self.readback.buffer.unmap();
        }
        context.settle().await?;
        data.truncate(len);
        Ok(data)
    }
}

impl Drop for Queue {
    /// A browser would keep the memory until its collector runs.
    fn drop(&mut self) {
        let mappable = self.ring.iter().chain([&self.readback]).map(|it| &it.buffer);
        mappable.chain([&self.uniforms, &self.flag]).for_each(Buffer::destroy);
    }
}
