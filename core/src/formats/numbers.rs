//! Numbers as files store them, and what they become.

use std::sync::Arc;

use crate::{DType, Device, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Bool,
    Signed,
    Unsigned,
    Float,
    /// The upper half of an f32.
    BrainFloat,
    /// Two floats.
    Complex,
}

/// The kind of number and its size in bytes, which is 1, 2, 4 or 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stored(pub Kind, pub usize);

/// Those that coracle has too.
pub(super) const NATIVE: [(Stored, DType); 10] = [
    (Stored(Kind::Float, 8), DType::F64),
    (Stored(Kind::Complex, 8), DType::C64),
    (Stored(Kind::BrainFloat, 2), DType::BF16),
    (Stored(Kind::Float, 4), DType::F32),
    (Stored(Kind::Float, 2), DType::F16),
    (Stored(Kind::Signed, 4), DType::I32),
    (Stored(Kind::Signed, 8), DType::I64),
    (Stored(Kind::Unsigned, 4), DType::U32),
    (Stored(Kind::Unsigned, 1), DType::U8),
    (Stored(Kind::Bool, 1), DType::Bool),
];

impl Stored {
    /// The dtype that holds the same bytes, if there is one.
    pub fn dtype(self) -> Option<DType> {
        NATIVE.iter().find(|(stored, _)| *stored == self).map(|&(_, dtype)| dtype)
    }

    /// A tensor from little-endian elements. The integers that coracle lacks become i32 or i64.
    /// An error says what the data holds.
    pub fn tensor(
        self,
        bytes: Vec<u8>,
        shape: &[usize],
        device: &Device,
    ) -> Result<Tensor, String> {
        let (Self(kind, size), elements) = (self, bytes.chunks_exact(self.1));
        let tensor = if let Some(dtype) = self.dtype() {
            Tensor::from_source(Arc::new(bytes), 0, shape, dtype, device)
        } else if size == 8 {
            let signed = |bytes| {
                let value = bytemuck::pod_read_unaligned::<u64>(bytes);
                i64::try_from(value)
                    .map_err(|_| format!("holds {value}, which does not fit in i64"))
            };
            Tensor::from_vec(elements.map(signed).collect::<Result<_, _>>()?, shape, device)
        } else {
            let widen = |bytes: &[u8]| {
                let is_negative = kind == Kind::Signed && bytes[size - 1] >= 0x80;
                let mut wide = [if is_negative { 0xff } else { 0 }; 4];
                wide[..size].copy_from_slice(bytes);
                i32::from_le_bytes(wide)
            };
            Tensor::from_vec(elements.map(widen).collect(), shape, device)
        };
        tensor.map_err(|error| format!("cannot be a tensor ({error})"))
    }

    /// The same for all the data of a file, which must fill the shape.
    #[cfg(feature = "arrays")]
    pub fn whole_file(
        self,
        name: &str,
        data: &[u8],
        shape: &[usize],
        is_big_endian: bool,
        device: &Device,
    ) -> crate::Result<Tensor> {
        let needed =
            shape.iter().fold(self.1 as u64, |bytes, &size| bytes.saturating_mul(size as u64));
        if data.len() as u64 != needed {
            let problem = if (data.len() as u64) < needed {
                "it is truncated"
            } else {
                "more data follows its array"
            };
            return Err(super::damaged(
                name,
                format!(
                    "{problem}: shape {shape:?} takes {needed} bytes, and it has {}",
                    data.len()
                ),
            ));
        }
        let mut bytes = data.to_vec();
        if is_big_endian {
            let part = if self.0 == Kind::Complex { self.1 / 2 } else { self.1 };
            bytes.chunks_exact_mut(part).for_each(<[u8]>::reverse);
        }
        self.tensor(bytes, shape, device)
            .map_err(|problem| crate::Error::file(name, format!("it {problem}")))
    }
}
