//! Batches uploads and dispatches into submits, and reads results back.

use std::{sync::Arc, time::Duration};

use web_time::Instant;
use wgpu::{BindGroup, Buffer, BufferUsages, ComputePipeline, SubmissionIndex};

use super::{
    budget::{
        Budget, FLAG_BYTES, MAILBOX_BYTES, PARAMS_BINDING_BYTES, PARAMS_BYTES, STAGING_BUFFERS,
    },
    context::Context,
    mailbox::Mailboxes,
    readback::Readback,
    staging::Staging,
    tape::Tapes,
    throttle::Piece,
};
use crate::{AllocatorPeaks, Result, executor::Delivery, storage::Lease};

/// The GPU starts on a batch while the host records the next.
const DISPATCHES_PER_SUBMIT: usize = 128;

pub(super) const KERNEL_USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

enum Command {
    Copy {
        from: (Buffer, u64),
        to: (Buffer, u64),
        bytes: u64,
    },
    Dispatch {
        pipeline: ComputePipeline,
        bindings: BindGroup,
        params_at: u32,
        grid: [u32; 2],
    },
    /// A dispatch of the tape that is playing.
    Taped {
        dispatch: usize,
        params_at: u32,
    },
}

pub(super) struct Queue {
    pub uniforms: Buffer,
    /// Where kernels report a bad index.
    pub flag: Buffer,
    pub tapes: Tapes,
    #[cfg(not(target_arch = "wasm32"))]
    pub windows: super::bus::Windows,
    pub submits: u64,
    /// That of the dispatches that wait for the next submit.
    pub effort: u64,
    pub recording_time: Duration,
    pub submit_time: Duration,
    #[cfg(feature = "faults")]
    pub fatal_submit: Option<u64>,
    pub allocator: Option<AllocatorPeaks>,
    audits_allocator: bool,
    /// A submit's parameters go at its start, and data after them.
    staging: Staging,
    readback: Readback,
    mailboxes: Mailboxes,
    /// Those that may still be running, newest first.
    pub recent_submits: [Option<SubmissionIndex>; STAGING_BUFFERS + 1],
    staged_bytes: u64,
    /// The windows that the next submit writes to.
    #[cfg(not(target_arch = "wasm32"))]
    written: Vec<Buffer>,
    params: Vec<u32>,
    /// Those of each dispatch start at a multiple of so many words.
    params_alignment: usize,
    commands: Vec<Command>,
    dispatches: usize,
}

impl Queue {
    pub async fn new(context: &Context, budget: Budget, audits_allocator: bool) -> Result<Self> {
        let wanted = [
            (PARAMS_BYTES + PARAMS_BINDING_BYTES, BufferUsages::UNIFORM | BufferUsages::COPY_DST),
            (FLAG_BYTES, KERNEL_USAGE),
        ];
        let staging = Staging::new(context, PARAMS_BYTES + budget.staging_bytes()).await?;
        let created = context.create_buffers(&wanted).await?;
        Ok(Self {
            uniforms: created[0].clone(),
            flag: created[1].clone(),
            readback: Readback::new(context, budget.staging_bytes()).await?,
            mailboxes: Mailboxes::new(context).await?,
            recent_submits: Default::default(),
            tapes: Tapes::default(),
            #[cfg(not(target_arch = "wasm32"))]
            windows: Default::default(),
            #[cfg(not(target_arch = "wasm32"))]
            written: Vec::new(),
            effort: 0,
            submits: 0,
            recording_time: Duration::ZERO,
            submit_time: Duration::ZERO,
            #[cfg(feature = "faults")]
            fatal_submit: None,
            allocator: None,
            audits_allocator,
            staging,
            staged_bytes: 0,
            params: Vec::new(),
            params_alignment: context.device.limits().min_uniform_buffer_offset_alignment as usize
                / 4,
            commands: Vec::new(),
            dispatches: 0,
        })
    }

    /// Gives the rings the size that suits another budget.
    pub async fn fit(&mut self, context: &Context, budget: Budget) -> Result<()> {
        if self.staging.buffer().size() != PARAMS_BYTES + budget.staging_bytes() {
            context.wait_until_idle().await?;
            let staging = Staging::new(context, PARAMS_BYTES + budget.staging_bytes()).await?;
            self.readback = Readback::new(context, budget.staging_bytes()).await?;
            self.staging = staging;
        }
        Ok(())
    }

    /// Forgets the commands that were not submitted, and the reads that were not collected.
    pub fn clear(&mut self) {
        self.forget_commands();
        self.readback.clear();
        self.tapes.is_playing = false;
    }

    fn forget_commands(&mut self) {
        self.commands.clear();
        #[cfg(not(target_arch = "wasm32"))]
        self.written.clear();
        self.params.clear();
        (self.staged_bytes, self.dispatches, self.effort) = (0, 0, 0);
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
            let from = (self.staging.buffer().clone(), from);
            self.commands.push(Command::Copy { from, to: (to.clone(), at), bytes });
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
        Piece { first, grid, effort }: Piece,
    ) -> Result<()> {
        if !self.has_room_for(params.len()) || self.dispatches >= DISPATCHES_PER_SUBMIT {
            self.submit(context).await?;
        }
        let params_at = 4 * self.params.len() as u32;
        self.effort += effort;
        self.params.push(first);
        self.params.extend(params);
        self.end_dispatch(Command::Dispatch {
            pipeline: pipeline.clone(),
            bindings,
            params_at,
            grid,
        });
        Ok(())
    }

    /// Whether the parameters of one more dispatch fit in this submit.
    pub fn has_room_for(&self, words: usize) -> bool {
        4 * (self.params.len() + words + 1) as u64 <= PARAMS_BYTES
    }

    /// Adds a dispatch of the tape that is playing. That is so quick that its submits are not cut short.
    pub fn play(&mut self, dispatch: usize, arguments: &[u32]) {
        let (tape, params_at) = (self.tapes.current(), 4 * self.params.len() as u32);
        self.effort += tape.entries[dispatch].whole.effort;
        self.params.push(0);
        tape.write_params(dispatch, arguments, &mut self.params);
        self.end_dispatch(Command::Taped { dispatch, params_at });
    }

    fn end_dispatch(&mut self, command: Command) {
        self.params.resize(self.params.len().next_multiple_of(self.params_alignment), 0);
        self.commands.push(command);
        self.dispatches += 1;
    }

    pub async fn submit(&mut self, context: &Context) -> Result<()> {
        if self.commands.is_empty() {
            return Ok(());
        }
        if !self.params.is_empty() {
            self.staging.write(context, 0, bytemuck::cast_slice(&self.params)).await?;
        }
        // A buffer that was not written to may still be on its way back from the GPU.
        let uses_staging = self.staged_bytes > 0 || !self.params.is_empty();
        context.guarded(|| {
            if uses_staging {
                self.staging.before_submit();
            }
            let started = Instant::now();
            let commands = self.encode(context).finish();
            let recorded = Instant::now();
            self.recent_submits.rotate_right(1);
            self.recent_submits[0] = self.send(context, commands);
            self.recording_time += recorded - started;
            self.submit_time += recorded.elapsed();
            if uses_staging {
                self.staging.after_submit(context, self.recent_submits[0].clone());
            }
        });
        self.forget_commands();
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
            let (pipeline, bindings, params_at, grid) = match command {
                Command::Copy { from, to, bytes } => {
                    pass = None;
                    encoder.copy_buffer_to_buffer(&from.0, from.1, &to.0, to.1, *bytes);
                    continue;
                }
                Command::Dispatch { pipeline, bindings, params_at, grid } => {
                    (pipeline, bindings, params_at, grid)
                }
                Command::Taped { dispatch, params_at } => {
                    let entry = &self.tapes.current().entries[*dispatch];
                    (&entry.pipeline, &entry.bindings, params_at, &entry.whole.grid)
                }
            };
            let pass = pass.get_or_insert_with(|| {
                encoder.begin_compute_pass(&Default::default()).forget_lifetime()
            });
            pass.set_pipeline(pipeline);
            pass.set_bind_group(0, bindings, &[*params_at]);
            pass.dispatch_workgroups(grid[0], grid[1], 1);
        }
        drop(pass);
        // This is the barrier after which the host may read them.
        #[cfg(not(target_arch = "wasm32"))]
        if !self.written.is_empty() {
            let for_host = self
                .written
                .iter()
                .map(|buffer| wgpu::BufferTransition { buffer, state: wgpu::BufferUses::MAP_READ });
            encoder.transition_resources(for_host, std::iter::empty());
        }
        encoder
    }

    fn send(
        &mut self,
        context: &Context,
        commands: wgpu::CommandBuffer,
    ) -> Option<SubmissionIndex> {
        if self.audits_allocator
            && let Some(report) = context.device.generate_allocator_report()
        {
            let peaks = self.allocator.get_or_insert_default();
            #[cfg(not(target_arch = "wasm32"))]
            let on_host = self.windows.allocated();
            #[cfg(target_arch = "wasm32")]
            let on_host = 0;
            peaks.allocated =
                peaks.allocated.max(report.total_allocated_bytes.saturating_sub(on_host));
            peaks.reserved =
                peaks.reserved.max(report.total_reserved_bytes.saturating_sub(on_host));
        }
        #[cfg(feature = "faults")]
        if self.fatal_submit.take_if(|it| *it == self.submits).is_some() {
            context.device.destroy();
        }
        self.submits += 1;
        context.queue.submit([commands])
    }

    /// Starts to read the first bytes of a buffer, as the commands so far leave them.
    pub async fn download(&mut self, context: &Context, from: &Buffer, bytes: u64) -> Result<()> {
        self.readback.expect(bytes)?;
        let (mut start, end) = (0, bytes.next_multiple_of(4));
        while start < end {
            let (to, at, bytes) = self.readback.place(context, end - start).await?;
            let is_full = at + bytes == to.size();
            self.commands.push(Command::Copy { from: (from.clone(), start), to: (to, at), bytes });
            start += bytes;
            if is_full {
                self.send_readback(context).await?;
            }
        }
        Ok(())
    }

    /// Sends off the first bytes of some buffers, if a mailbox is free and holds them.
    pub async fn post(
        &mut self,
        context: &Arc<Context>,
        parts: &[(Arc<Lease>, u64)],
    ) -> Result<Option<Delivery>> {
        if parts.iter().map(|it| it.1.next_multiple_of(4)).sum::<u64>() > MAILBOX_BYTES {
            return Ok(None);
        }
        let Some(mut mailbox) = self.mailboxes.take(context).await? else { return Ok(None) };
        let mut at = 0;
        for (lease, bytes) in parts {
            let (from, to) = ((lease.on_gpu().clone(), 0), (mailbox.buffer().clone(), at));
            self.commands.push(Command::Copy { from, to, bytes: bytes.next_multiple_of(4) });
            at += bytes.next_multiple_of(4);
        }
        self.submit(context).await?;
        let lengths = parts.iter().map(|it| it.1 as usize).collect();
        Ok(Some(mailbox.send_off(context, lengths, self.recent_submits[0].clone())))
    }

    async fn send_readback(&mut self, context: &Context) -> Result<()> {
        self.submit(context).await?;
        self.readback.send_off(context, self.recent_submits[0].clone());
        Ok(())
    }

    pub fn is_reading(&self) -> bool {
        !self.readback.is_idle()
    }

    /// The oldest download, if it has arrived or the caller `waits` for it.
    pub async fn collect(&mut self, context: &Context, waits: bool) -> Result<Option<Vec<u8>>> {
        loop {
            if let Some(data) = self.readback.take() {
                return context.settle().await.map(|()| Some(data));
            }
            if !waits || self.readback.is_idle() {
                return Ok(None);
            }
            if !self.readback.receive(context).await? {
                self.send_readback(context).await?;
            }
        }
    }
}

/// Copies to and from [windows](super::bus) on the host's memory.
#[cfg(not(target_arch = "wasm32"))]
impl Queue {
    /// The GPU starts on so many bytes while the host records more.
    const BYTES_PER_SUBMIT: u64 = 32 * crate::base::MIB;

    /// Uploads in the best way that there is for this data.
    pub async fn send_up(
        &mut self,
        context: &Context,
        data: &[u8],
        to: &Buffer,
        at: u64,
    ) -> Result<()> {
        match self.windows.find(data) {
            Some(from) => {
                self.commands.push(Command::Copy {
                    from,
                    to: (to.clone(), at),
                    bytes: data.len().next_multiple_of(4) as u64,
                });
                self.submit_if_laden(context).await
            }
            None if super::direct::suits(data, to) => {
                self.write_directly(context, data, to, at).await
            }
            None => self.upload(context, data, to, at).await,
        }
    }

    /// There is a window on `to`, and on the rest of its last word.
    pub fn send_down(&mut self, from: &Buffer, to: *const [u8]) {
        let (bytes, to) = (
            to.len().next_multiple_of(4) as u64,
            self.windows.find(to).expect("there is a window"),
        );
        self.written.extend((!self.written.contains(&to.0)).then(|| to.0.clone()));
        self.commands.push(Command::Copy { from: (from.clone(), 0), to, bytes });
    }

    pub async fn submit_if_laden(&mut self, context: &Context) -> Result<()> {
        let bytes = self
            .commands
            .iter()
            .map(|it| if let Command::Copy { bytes, .. } = it { *bytes } else { 0 });
        if bytes.sum::<u64>() >= Self::BYTES_PER_SUBMIT {
            self.submit(context).await
        } else {
            Ok(())
        }
    }
}
