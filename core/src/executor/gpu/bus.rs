//! The ways in which paged data crosses the bus, and the choice among them.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Weak},
    time::Instant,
};

use wgpu::{Buffer, BufferUsages};

use super::{Gpu, import, staging};
use crate::{
    BoxFuture, Result,
    base::MIB,
    executor::{Delivery, reach::Bus},
    storage::{BLOCK_ALIGNMENT, Extent, Home, HostMemory, Lease, Reach},
};

/// Some drivers allow 4,096 allocations in all.
const MAX_IMPORTS: usize = 2048;
/// No system's pages are smaller, so rounding to this stays within those that hold the data.
const PAGE: usize = 4096;
/// Less takes too short a time to measure.
const MIN_SAMPLE: u64 = MIB;
const MAX_SAMPLE: u64 = 32 * MIB;
/// Staging takes the processor's time too, so it has to be so much faster.
const STAGING_HANDICAP: f64 = 1.25;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Way {
    /// The processor copies everything through the rings, which works anywhere.
    Staging,
    /// Streamed data has a copy in a buffer of wgpu's.
    Buffers,
    /// The driver imports the host's pages, at multiples of so many bytes.
    Pages(usize),
}

/// A buffer that has the bytes at some of the host's addresses.
struct Window {
    addresses: Range<usize>,
    buffer: Buffer,
    /// The address that the buffer's first byte stands for.
    base: usize,
    /// It keeps those addresses from being used for anything else.
    _owner: Reach,
}

#[derive(Default)]
pub(super) struct Windows {
    way: Option<Way>,
    /// By their first addresses.
    open: BTreeMap<usize, Weak<Window>>,
}

impl Windows {
    /// The buffer that has these bytes, and where.
    pub fn find(&self, data: *const [u8]) -> Option<(Buffer, u64)> {
        let start = data.addr();
        let window = self.open.range(..=start).rev().find_map(|it| it.1.upgrade())?;
        let offset = start - window.base;
        (start + data.len() <= window.addresses.end && offset.is_multiple_of(4))
            .then(|| (window.buffer.clone(), offset as u64))
    }

    /// What wgpu's allocator has given them.
    pub fn allocated(&self) -> u64 {
        let own = self.open.values().filter(|_| self.way == Some(Way::Buffers));
        own.filter_map(Weak::upgrade).map(|it| it.buffer.size()).sum()
    }

    /// It forgets those that are closed.
    fn count(&mut self) -> usize {
        self.open.retain(|_, it| it.strong_count() > 0);
        self.open.len()
    }

    fn add(&mut self, data: *const [u8], buffer: Buffer, base: usize, owner: Reach) -> Reach {
        let window = Arc::new(Window {
            addresses: data.addr()..data.addr() + data.len(),
            buffer,
            base,
            _owner: owner,
        });
        self.count();
        self.open.insert(data.addr(), Arc::downgrade(&window));
        window
    }
}

impl Gpu {
    /// The best that the driver offers.
    fn offered_way(&self) -> Way {
        #[cfg(feature = "faults")]
        match self.options.transfers {
            crate::Transfers::Staged => return Way::Staging,
            crate::Transfers::Buffers => return Way::Buffers,
            _ => {}
        }
        match import::alignment(&self.context) {
            Some(alignment @ ..=BLOCK_ALIGNMENT) => Way::Pages(alignment),
            // Vulkan may put such buffers in the GPU's own memory, and on unified memory they would only take room.
            _ if self.is_unified
                || self.context.device.adapter_info().backend == wgpu::Backend::Vulkan =>
            {
                Way::Staging
            }
            _ => Way::Buffers,
        }
    }

    /// `owner` keeps the data mapped. `alignment` is the driver's, and rounding to it must stay within mapped pages.
    fn import(&mut self, data: *const [u8], alignment: usize, owner: Reach) -> Option<Reach> {
        let (base, end) = (
            data.addr() / alignment * alignment,
            (data.addr() + data.len()).next_multiple_of(alignment),
        );
        (0 < end - base && (end - base) as u64 <= self.context.device.limits().max_buffer_size)
            .then_some(())?;
        #[cfg(feature = "faults")]
        if self.options.transfers == crate::Transfers::FewPages && self.queue.windows.count() > 0 {
            return None;
        }
        let pages = std::ptr::slice_from_raw_parts(data.cast::<u8>().with_addr(base), end - base);
        // SAFETY: see above.
        let buffer = unsafe { import::buffer(&self.context, pages, owner.clone()) }?;
        Some(self.queue.windows.add(data, buffer, base, owner))
    }

    async fn copy_to_buffer(&mut self, data: &[u8], owner: Reach) -> Option<Reach> {
        let size = data.len().next_multiple_of(4) as u64;
        (0 < size && size <= self.context.device.limits().max_buffer_size).then_some(())?;
        let buffer = self
            .context
            .create_buffers(&[(size, BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)])
            .await
            .ok()?
            .remove(0);
        staging::fill(&mut buffer.get_mapped_range_mut(..).ok()?, 0, data);
        self.context.guarded(|| buffer.unmap());
        Some(self.queue.windows.add(data, buffer, data.as_ptr().addr(), owner))
    }

    /// Memory that holds a pattern in its first half, and a window on it if the present way gives one.
    async fn sample(&mut self, bytes: usize) -> Result<(Arc<HostMemory>, Option<Reach>)> {
        let memory = Arc::new(HostMemory::aligned(
            (2 * bytes).next_multiple_of(BLOCK_ALIGNMENT) as u64,
            BLOCK_ALIGNMENT,
        )?);
        // SAFETY: nothing else knows of it yet.
        let pattern = &mut unsafe { &mut *memory.as_ptr() }[..bytes];
        pattern.iter_mut().zip((1..=251).cycle()).for_each(|(byte, value)| *byte = value);
        let reach = match self.queue.windows.way {
            Some(Way::Buffers) => self.copy_to_buffer(pattern, memory.clone()).await,
            _ => self.reach_block(&memory),
        };
        Ok((memory, reach))
    }

    /// The bytes a second of the fastest of a few uploads.
    async fn upload_rate(&mut self, data: &[u8], to: &Buffer) -> Result<f64> {
        let mut fastest = f64::INFINITY;
        self.wait_until_idle().await?;
        for _ in 0..3 {
            let started = Instant::now();
            // In a stream of them, one is staged while the one before is copied.
            for _ in 0..4 {
                self.queue.send_up(&self.context, data, to, 0).await?;
            }
            self.wait_until_idle().await?;
            fastest = fastest.min(started.elapsed().as_secs_f64() / 4.0);
        }
        Ok(data.len() as f64 / fastest)
    }

    /// Whether the present way works, and is not slower than staging.
    async fn try_way(&mut self, scratch: &Buffer) -> Result<bool> {
        let is_timed = self.tunes() && scratch.size() >= MIN_SAMPLE;
        let bytes = scratch.size().min(if is_timed { MAX_SAMPLE } else { PAGE as u64 }) as usize;
        let (memory, Some(reach)) = self.sample(bytes).await? else { return Ok(false) };
        // SAFETY: only the GPU writes to it, and only to the second half.
        let pattern = unsafe { std::slice::from_raw_parts(memory.as_ptr().cast::<u8>(), bytes) };
        self.queue.send_up(&self.context, pattern, scratch, 0).await?;
        if self.queue.windows.way != Some(Way::Buffers) {
            let second_half = || {
                std::ptr::slice_from_raw_parts(
                    memory.as_ptr().cast::<u8>().wrapping_add(bytes),
                    bytes,
                )
            };
            self.queue.send_down(scratch, second_half());
            self.wait_until_idle().await?;
            // SAFETY: the GPU is idle.
            if unsafe { &*second_half() } != pattern {
                return Ok(false);
            }
        }
        if !is_timed {
            return Ok(true);
        }
        let direct = self.upload_rate(pattern, scratch).await?;
        drop(reach);
        let staged = self.upload_rate(pattern, scratch).await?;
        tracing::debug!(target: "coracle::paging", "uploads run at {:.1} GB/s directly, and at {:.1} GB/s staged", direct / 1e9, staged / 1e9);
        Ok(staged < direct * STAGING_HANDICAP)
    }
}

impl Bus for Gpu {
    fn choose_way<'a>(&'a mut self, scratch: &'a Lease) -> BoxFuture<'a, Result<()>> {
        Box::pin(async {
            if !self.has_chosen_way {
                self.queue.windows.way = Some(self.offered_way());
                if self.queue.windows.way != Some(Way::Staging)
                    && !self.try_way(scratch.on_gpu()).await?
                {
                    self.queue.windows.way = Some(Way::Staging);
                }
                self.has_chosen_way = true;
            }
            Ok(())
        })
    }

    fn measure<'a>(&'a mut self, scratch: &'a Lease) -> BoxFuture<'a, Result<f64>> {
        Box::pin(async {
            let bytes = scratch.bytes.min(MAX_SAMPLE) as usize;
            let (memory, _reach) = self.sample(bytes).await?;
            // SAFETY: nothing writes to it.
            let pattern = &unsafe { &*memory.as_ptr() }[..bytes];
            self.upload_rate(pattern, scratch.on_gpu()).await
        })
    }

    fn reaches_blocks(&self) -> bool {
        self.has_chosen_way && matches!(self.queue.windows.way, Some(Way::Pages(_)))
    }

    fn reach_block(&mut self, memory: &Arc<HostMemory>) -> Option<Reach> {
        let Some(Way::Pages(alignment)) = self.queue.windows.way else { return None };
        self.import(memory.as_ptr(), alignment, memory.clone())
    }

    fn reach_home<'a>(&'a mut self, home: &'a Home, bytes: u64) -> BoxFuture<'a, Option<Reach>> {
        Box::pin(async move {
            let (data, owner) =
                (home.mapped()?.get(..bytes as usize)?, Arc::new(home.source.clone()));
            let is_importable = data.as_ptr().cast::<u32>().is_aligned()
                && self.queue.windows.count() < MAX_IMPORTS;
            #[cfg(feature = "faults")]
            let is_importable =
                is_importable && self.options.transfers != crate::Transfers::OwnPages;
            match self.queue.windows.way? {
                Way::Buffers => self.copy_to_buffer(data, owner).await,
                Way::Pages(alignment @ ..=PAGE) if is_importable => {
                    self.import(data, alignment, owner)
                }
                _ => None,
            }
        })
    }

    fn reaches(&self, data: &[u8]) -> bool {
        self.queue.windows.find(data).is_some()
    }

    fn download_to<'a>(&'a mut self, from: &'a Lease, to: &'a Extent) -> BoxFuture<'a, Result<()>> {
        let bytes = to.as_ptr().len() as u64;
        (self.downloaded, self.direct) = (self.downloaded + bytes, self.direct + bytes);
        self.awaits_copies = true;
        self.queue.send_down(from.on_gpu(), to.as_ptr());
        Box::pin(self.queue.submit_if_laden(&self.context))
    }

    fn fence(&mut self) -> BoxFuture<'_, Result<Delivery>> {
        Box::pin(async {
            self.queue.submit(&self.context).await?;
            let (context, submit) = (self.context.clone(), self.queue.recent_submits[0].clone());
            let done: BoxFuture<'static, _> = Box::pin(async move {
                context.drive(submit).await?;
                context.settle().await.map(|()| Vec::new())
            });
            Ok(Delivery(done.into()))
        })
    }
}
