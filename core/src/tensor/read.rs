//! Evaluating tensors, reading them, and sending them to other devices.

use std::{fmt, sync::Arc};

use super::{Tensor, scope};
use crate::{
    DType, Device, Element, Error, Result, Scalar,
    base::require,
    device::{Node, Read, note_placement},
    storage::{Home, READ_BYTES, Sink, Value, no_room, pieces, reserved},
};

/// A read that has begun, from [`Tensor::read_later`]. Dropping it is harmless.
#[must_use]
pub struct Reading {
    /// While it is held, no run overwrites it.
    tensor: Tensor,
    /// There is none for what the host has already.
    read: Option<Read>,
}

impl Reading {
    /// Waits for what [`Tensor::to_vec`] gives.
    pub async fn to_vec<T: Element>(self) -> Result<Vec<T>> {
        let dtype = self.tensor.dtype();
        Ok(T::from_bytes(&converted(self.into_bytes().await?, dtype, T::DTYPE)?))
    }

    /// Waits for what [`Tensor::item`] gives.
    pub async fn item<T: Element>(self) -> Result<T> {
        self.tensor.require_one_element()?;
        Ok(self.to_vec().await?[0])
    }

    async fn into_bytes(self) -> Result<Vec<u8>> {
        let Self { tensor, read } = self;
        if let Some(read) = read {
            let data = read.finish().await?;
            tensor.device().tell()?;
            return tensor.node().check_doubt().map(|()| data);
        }
        let bytes = tensor.dtype().bytes(tensor.numel());
        let mut data = reserved(bytes)?;
        if let Some(source) = tensor.place_in_source() {
            source.append_to(&mut data, bytes).await?;
        }
        Ok(data)
    }
}

impl fmt::Debug for Reading {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reading({:?})", self.tensor)
    }
}

fn converted(bytes: Vec<u8>, dtype: DType, wanted: DType) -> Result<Vec<u8>> {
    if dtype == wanted {
        return Ok(bytes);
    }
    require!(dtype != DType::C64, "to_vec", "c64 is no {wanted}; take its real part");
    let mut converted = reserved(wanted.bytes(bytes.len() / dtype.size()))?;
    for element in bytes.chunks_exact(dtype.size()) {
        let number = Scalar::decode(element, dtype);
        let inexact = || {
            let message = format!("the {dtype} {number} is no {wanted}; cast it with to_dtype");
            Error::invalid("to_vec", message)
        };
        converted.extend(&number.encode_exactly(wanted).ok_or_else(inexact)?[..wanted.size()]);
    }
    Ok(converted)
}

/// Evaluates several tensors together, so that each device runs one program for all of them.
pub async fn eval(tensors: &[&Tensor]) -> Result<()> {
    scope::refuse_reading()?;
    let mut done: Vec<&Device> = Vec::new();
    for device in tensors.iter().map(|tensor| &tensor.0.device) {
        if !done.contains(&device) {
            let here = tensors.iter().filter(|tensor| tensor.0.device == *device);
            let roots: Vec<_> = here.map(|tensor| &tensor.0.view.node).collect();
            device.eval(&roots).await?;
            done.push(device);
        }
    }
    Ok(())
}

impl Tensor {
    /// Runs the work behind this tensor, after which it no longer holds on to its inputs.
    ///
    /// A GPU may still be working when this returns; [`Device::synchronize`] waits for it. Other
    /// tensors that lie on the way and still have a handle are evaluated too.
    pub async fn eval(&self) -> Result<()> {
        eval(&[self]).await
    }

    /// Has the next eval on its device compute it too, if it is still held by then.
    pub(crate) fn eval_with_next(&self) {
        let node = Arc::downgrade(&self.0.view.node);
        scope::defer(&self.0.device, move || node.upgrade());
    }

    /// How many bytes of the data that it shows a part or all of are in the device's own memory. The
    /// pager streams the rest.
    pub fn resident_bytes(&self) -> u64 {
        self.0.view.node.value().map_or(0, |value| value.resident_bytes())
    }

    /// Evaluates it, and keeps the data that it shows a part or all of on the device until it is
    /// dropped or [unpinned](Self::unpin). That comes out of the budget for all other work.
    ///
    /// A parameter gets a new value at each step, and that is not pinned.
    pub async fn pin(&self) -> Result<()> {
        if self.node().is_generated() {
            return Ok(());
        }
        self.eval().await?;
        self.0.device.pin(self.node()).await?;
        self.set_user_pin(true);
        Ok(())
    }

    /// Lets the pager move it again, unless an app holds its buffer.
    pub fn unpin(&self) {
        self.set_user_pin(false);
    }

    fn set_user_pin(&self, user_pins: bool) {
        for shard in self.node().value().iter().flat_map(|value| &value.shards) {
            shard.set_user_pin(user_pins);
        }
    }

    /// The same values on a device. It is lazy like any op, and gradients flow back across it.
    ///
    /// What was computed goes through the host. What still lies in a list or a file is not copied.
    pub fn to(&self, device: &Device) -> Result<Self> {
        let from = self.device();
        if from == device {
            return Ok(self.clone());
        }
        let (dtype, shape) = (self.dtype(), self.shape());
        note_placement(format_args!("to -> {dtype} {shape:?} on {device}, from {from}"));
        let moved = match self.node().value().and_then(|value| value.source.clone()) {
            _ if self.numel() == 0 => Self::constant(0, shape, dtype, device),
            Some(home) => {
                let node = Node::ready(Value::from_source(home, dtype, self.node().len));
                Self::showing(node, self.0.view.layout.clone(), device)
            }
            None => {
                let dense = self.detach().readable()?;
                let view = &dense.0.view;
                Self::showing(device.expect(view, from), view.layout.clone(), device)
            }
        };
        let from = from.clone();
        Ok(moved.record_stateless(&[self], move |grad, _| grad.to(&from)))
    }

    /// The elements in row-major order, as any type that holds each of them exactly.
    pub async fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.read_later().await?.to_vec().await
    }

    /// The only element, as any type that holds it exactly.
    pub async fn item<T: Element>(&self) -> Result<T> {
        self.require_one_element()?;
        Ok(self.to_vec().await?[0])
    }

    fn require_one_element(&self) -> Result<()> {
        let shape = self.shape();
        require!(self.numel() == 1, "item", "shape {shape:?} does not have exactly one element");
        Ok(())
    }

    /// The elements as little-endian bytes, in row-major order.
    pub async fn to_bytes(&self) -> Result<Vec<u8>> {
        self.start_read().await?.into_bytes().await
    }

    /// Evaluates it and starts to read it, but does not wait for a GPU. So the next step can be
    /// submitted before this one's result is looked at, and the GPU never idles.
    ///
    /// ```
    /// # use coracle::{Device, Tensor};
    /// # pollster::block_on(async {
    /// let x = Tensor::arange(4, &Device::auto().await?)?;
    /// let sum = x.sum((), false)?.read_later().await?;
    /// x.mul(2)?.eval().await?;
    /// assert_eq!(sum.item::<i32>().await?, 6);
    /// # Ok::<(), coracle::Error>(()) }).unwrap();
    /// ```
    ///
    /// A device has room for eight such reads at once, of 1,000 bytes each. Any other is made when its
    /// result is asked for, and so waits for all the work before that.
    pub async fn read_later(&self) -> Result<Reading> {
        self.detach().to_dtype(self.dtype().computed())?.start_read().await
    }

    async fn start_read(&self) -> Result<Reading> {
        scope::refuse_reading()?;
        let (dtype, layout) = (self.dtype(), &self.0.view.layout);
        let block = dtype.block_len();
        require!(
            (block == 1 || self.numel() == 0)
                || (layout.is_dense() && (layout.offset | layout.len()) % block == 0),
            "to_bytes",
            "this view does not show whole {dtype} blocks in order; cast it to f32"
        );
        if self.numel() == 0 || self.place_in_source().is_some() {
            return Ok(Reading { tensor: self.clone(), read: None });
        }
        // In a browser no list holds 2 GiB, so that much is not worth computing.
        let bytes = dtype.bytes(self.numel());
        isize::try_from(bytes).map_err(|_| no_room(bytes))?;
        let tensor = self.readable()?;
        tensor.eval().await?;
        let read = self.0.device.start_read(&tensor.node().evaluated()?.shards).await;
        Ok(Reading { tensor, read: Some(read) })
    }

    /// Where its elements start, if they lie in order on the host or in a file.
    fn place_in_source(&self) -> Option<Home> {
        let layout = Some(&self.0.view.layout).filter(|it| it.is_dense())?;
        Some(self.node().value()?.source.as_ref()?.skip(self.dtype().bytes(layout.offset)))
    }

    /// Dense, and not in an app's buffer, which may not allow copies from it.
    fn readable(&self) -> Result<Self> {
        let is_lent = self.node().value().is_some_and(|it| it.is_lent());
        if is_lent { self.copy() } else { self.contiguous() }
    }

    /// Hands the same bytes to `sink` in pieces, so that a paged tensor is never whole on the host.
    pub(crate) async fn write_bytes(&self, sink: &mut Sink<'_>) -> Result<()> {
        if self.dtype().bytes(self.numel()) <= READ_BYTES as u64 || self.dtype().blocks().is_some()
        {
            return sink(&self.to_bytes().await?);
        }
        let dense = self.readable()?;
        dense.eval().await?;
        self.0.device.settle().await?;
        for shard in &dense.node().evaluated()?.shards {
            let Some(home) = shard.home() else {
                sink(&self.0.device.download(std::slice::from_ref(shard)).await?)?;
                continue;
            };
            for piece in pieces(0..shard.bytes) {
                sink(&home.read(piece).await?)?;
            }
            home.source.check_unchanged()?;
        }
        Ok(())
    }
}
