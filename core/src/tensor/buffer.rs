//! Tensors in and out of an app's `wgpu::Buffer`s, with no copy.

use std::{ops::Deref, sync::Arc};

use super::{Ints, Tensor, dims::shape_from};
use crate::{
    ByteSize, DType, Device, Error, Result,
    base::require,
    device::Node,
    ir::graph::Layout,
    storage::{Cuts, Lease, Shard, Value},
};

/// The buffer that holds a tensor's elements, in row-major order from its start. It may be longer
/// than they are.
///
/// Read it as a storage buffer, in a page or on [an app's device](Device::from_wgpu) also as a vertex
/// or index buffer, or copy from it, but do not write to it. Keep this until the commands that use it
/// are submitted: afterwards it may hold another tensor.
pub struct TensorBuffer {
    lease: Arc<Lease>,
    _loan: Loan,
}

/// It begins before its shard is pinned, so that nothing can unpin that in between.
struct Loan(Arc<Shard>);

impl Loan {
    fn of(shard: Arc<Shard>) -> Self {
        shard.copies().loans += 1;
        Self(shard)
    }
}

impl Deref for TensorBuffer {
    type Target = wgpu::Buffer;

    fn deref(&self) -> &wgpu::Buffer {
        self.lease.on_gpu()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let mut copies = self.0.copies();
        copies.loans -= 1;
        copies.is_pinned &= copies.loans > 0 || copies.user_pins;
    }
}

fn require_gpu(op: &'static str, device: &Device) -> Result<wgpu::Device> {
    let (gpu, _) =
        device.wgpu().ok_or_else(|| Error::invalid(op, "the CPU has no wgpu buffers"))?;
    Ok(gpu)
}

impl Tensor {
    /// A tensor that reads its row-major elements from the start of a storage buffer, which must
    /// belong to [`Device::wgpu`]. The buffer is never written to, paged or counted in the budget.
    ///
    /// Ops are lazy, so they see what was submitted to the buffer by the time they are evaluated.
    pub fn from_wgpu_buffer(
        buffer: &wgpu::Buffer,
        shape: impl Ints,
        dtype: DType,
        device: &Device,
    ) -> Result<Self> {
        const OP: &str = "from_wgpu_buffer";
        let most = require_gpu(OP, device)?.limits().max_storage_buffer_binding_size;
        let layout = Layout::dense(&shape_from(OP, &shape)?);
        let (len, size, usage) = (layout.len(), buffer.size(), buffer.usage());
        require!(dtype.blocks().is_none(), OP, "{dtype} blocks come from a source alone");
        require!(
            usage.contains(wgpu::BufferUsages::STORAGE),
            OP,
            "the buffer needs the usage STORAGE, and has {usage:?}"
        );
        require!(
            dtype.bytes(len) <= size && size % 4 == 0,
            OP,
            "{dtype} {:?} needs a buffer of a multiple of 4 bytes, and at least {}; this has {size}",
            layout.shape,
            dtype.bytes(len)
        );
        require!(
            size <= most && dtype.bytes(len) <= device.target().max_buffer_bytes,
            OP,
            "the buffer has {}, and this device binds at most {}",
            ByteSize(size),
            ByteSize(device.target().max_buffer_bytes)
        );
        if len == 0 {
            return Ok(Self::constant(0, &layout.shape, dtype, device));
        }
        let shard = Shard::new(dtype.bytes(len), None);
        let mut copies = shard.copies();
        (copies.resident, copies.is_pinned, copies.loans) =
            (Some(device.borrow(buffer, &shard)), true, 1);
        drop(copies);
        let value = Value { dtype, len, source: None, cuts: Cuts::at(&[len]), shards: vec![shard] };
        Ok(Self::showing(Node::ready(value), layout, device))
    }

    /// Evaluates it, and lends out the buffer that it lies in. The work is submitted by then, so
    /// commands that are submitted later see the result. The buffer counts in the budget.
    ///
    /// Nothing is copied, unless it is a view of a part of its data, or was split to be paged.
    pub async fn to_wgpu_buffer(&self) -> Result<TensorBuffer> {
        const OP: &str = "to_wgpu_buffer";
        require_gpu(OP, self.device())?;
        let (bytes, most) =
            (self.dtype().computed().bytes(self.numel()), self.device().target().max_buffer_bytes);
        require!(
            (1..=most).contains(&bytes),
            OP,
            "{self:?} has {}, and a buffer holds from 1 byte to {}",
            ByteSize(bytes),
            ByteSize(most)
        );
        let mut dense = self.detach().contiguous()?;
        if dense.node().doubt.is_some() {
            self.device().settle().await?;
        }
        loop {
            dense.eval().await?;
            if dense.node().evaluated()?.shards.len() > 1 {
                let whole = Arc::new(dense.to_bytes().await?);
                dense = Self::from_source(whole, 0, self.shape(), dense.dtype(), self.device())?;
            }
            let loan = Loan::of(dense.node().evaluated()?.shards[0].clone());
            self.device().pin(dense.node()).await?;
            // Work that was queued in between may have cut it up.
            if dense.node().evaluated()?.shards.len() == 1 {
                return Ok(TensorBuffer {
                    lease: loan.0.resident().ok_or_else(Shard::lost)?,
                    _loan: loan,
                });
            }
        }
    }
}
