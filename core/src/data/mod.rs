//! Datasets, and a loader that shuffles, batches and prefetches them.
//!
//! ```
//! # use coracle::{Device, Tensor, data::{DataLoader, TensorDataset}};
//! # pollster::block_on(async {
//! # let device = Device::cpu();
//! # let (images, labels) = (Tensor::rand([100, 8], &device)?, Tensor::arange(100, &device)?);
//! let loader = DataLoader::new(TensorDataset::new([&images, &labels]).await?, 32)?.shuffle(7);
//! for batch in loader.epoch(0) {
//!     let [images, labels] = batch?;
//!     assert_eq!(images.size(0)?, labels.numel());
//! }
//! # Ok::<(), coracle::Error>(()) }).unwrap();
//! ```

mod loader;

use std::sync::Arc;

pub use loader::DataLoader;

use crate::{DType, Device, ErrorKind, Result, Shareable, Tensor, base::require};

/// Examples that are read by number.
pub trait Dataset: Shareable + 'static {
    /// Several examples together.
    type Batch: Shareable + 'static;

    /// The number of examples.
    fn len(&self) -> usize;

    /// Whether it has none.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Reads these examples. A loader may call it early and on another thread, so a run is
    /// repeatable only if it draws nothing from a device's generator.
    fn batch(&self, indices: &[usize]) -> Result<Self::Batch>;
}

/// Tensors whose first dimension counts the examples. They are kept on the host.
pub struct TensorDataset<const N: usize> {
    columns: Vec<Column>,
    len: usize,
}

struct Column {
    bytes: Vec<u8>,
    shape: Vec<usize>,
    dtype: DType,
    device: Device,
}

impl<const N: usize> TensorDataset<N> {
    /// Reads the tensors. Each one's batches are on its device.
    pub async fn new(tensors: [&Tensor; N]) -> Result<Self> {
        let shapes = tensors.map(Tensor::shape);
        let len = shapes.first().and_then(|shape| shape.first());
        let agree = len.is_some() && shapes.iter().all(|shape| shape.first() == len);
        require!(agree, "TensorDataset", "shapes {shapes:?} must start with one size");
        let mut columns = Vec::new();
        for tensor in tensors {
            let (shape, device) = (tensor.shape().into(), tensor.device().clone());
            columns.push(Column {
                bytes: tensor.to_bytes().await?,
                shape,
                dtype: tensor.dtype(),
                device,
            });
        }
        Ok(Self { columns, len: shapes[0][0] })
    }
}

impl<const N: usize> Dataset for TensorDataset<N> {
    type Batch = [Tensor; N];

    fn len(&self) -> usize {
        self.len
    }

    fn batch(&self, indices: &[usize]) -> Result<[Tensor; N]> {
        if let Some(&index) = indices.iter().find(|&&index| index >= self.len) {
            return Err(ErrorKind::Index { index: index as i64, size: self.len }.into());
        }
        let gather = |Column { bytes, shape, dtype, device }: &Column| {
            let width = bytes.len() / self.len.max(1);
            let rows: Vec<_> =
                indices.iter().map(|index| &bytes[index * width..][..width]).collect();
            Tensor::from_source(
                Arc::new(rows.concat()),
                0,
                [&[indices.len()], &shape[1..]].concat(),
                *dtype,
                device,
            )
        };
        let tensors = self.columns.iter().map(gather).collect::<Result<Vec<_>>>()?;
        Ok(tensors.try_into().expect("there is one for each column"))
    }
}
