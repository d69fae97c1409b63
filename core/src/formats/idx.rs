//! The IDX format of MNIST: two zeros, a type, the number of dimensions, their sizes and the
//! elements, all big-endian.

use std::{borrow::Cow, io::Read};

use super::{
    damaged,
    numbers::{Kind, Stored},
};
use crate::{ByteSource, Device, Error, Result, Tensor};

/// Reads an IDX file, which may be gzipped. Types are narrowed as in [`read_npy`](super::read_npy).
pub async fn read_idx(source: &dyn ByteSource, device: &Device) -> Result<Tensor> {
    let (name, mut bytes) = (source.name(), source.read_exact(0..source.size()).await?);
    if bytes.starts_with(&[0x1f, 0x8b]) {
        let mut plain = Vec::new();
        let unpacked = flate2::read::MultiGzDecoder::new(&bytes[..]).read_to_end(&mut plain);
        unpacked.map_err(|error| {
            damaged(name, format!("its gzip data is truncated or corrupt: {error}"))
        })?;
        bytes = Cow::Owned(plain);
    }
    let stored = match bytes[..] {
        [0, 0, 0x08, _, ..] => Stored(Kind::Unsigned, 1),
        [0, 0, 0x09, _, ..] => Stored(Kind::Signed, 1),
        [0, 0, 0x0b, _, ..] => Stored(Kind::Signed, 2),
        [0, 0, 0x0c, _, ..] => Stored(Kind::Signed, 4),
        [0, 0, 0x0d, _, ..] => Stored(Kind::Float, 4),
        [0, 0, 0x0e, _, ..] => Stored(Kind::Float, 8),
        _ => return Err(Error::file(name, "it is not an IDX file")),
    };
    let parts = bytes[4..].split_at_checked(4 * usize::from(bytes[3]));
    let (sizes, data) = parts.ok_or_else(|| damaged(name, "its header is truncated"))?;
    let shape: Vec<_> =
        sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    stored.whole_file(name, data, &shape, true, device)
}
