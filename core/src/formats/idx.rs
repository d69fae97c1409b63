//! The IDX format of MNIST: two zeros, a type, the number of dimensions, their sizes and the
//! elements, all big-endian.

use std::io::Read;

use super::{
    MAX_RANK, damaged,
    limits::MAX_UNPACKED_BYTES,
    numbers::{Kind, Stored},
    past_limit,
};
use crate::{ByteSource, Device, Error, Result, Tensor};

/// Reads an IDX file, which may be gzipped. Types are narrowed as in [`read_npy`](super::read_npy).
pub async fn read_idx(source: &dyn ByteSource, device: &Device) -> Result<Tensor> {
    let (name, bytes) = (source.name(), source.read_exact(0..source.size()).await?);
    let mut plain: Box<dyn Read> = match bytes.starts_with(&[0x1f, 0x8b]) {
        true => Box::new(flate2::read::MultiGzDecoder::new(&bytes[..])),
        false => Box::new(&bytes[..]),
    };
    let mut take = |most: u64| {
        let mut taken = Vec::new();
        let corrupt =
            |error| damaged(name, format!("its gzip data is truncated or corrupt: {error}"));
        plain.by_ref().take(most).read_to_end(&mut taken).map(|_| taken).map_err(corrupt)
    };
    let (stored, rank) = match take(4)?[..] {
        [0, 0, 0x08, rank] => (Stored(Kind::Unsigned, 1), rank),
        [0, 0, 0x09, rank] => (Stored(Kind::Signed, 1), rank),
        [0, 0, 0x0b, rank] => (Stored(Kind::Signed, 2), rank),
        [0, 0, 0x0c, rank] => (Stored(Kind::Signed, 4), rank),
        [0, 0, 0x0d, rank] => (Stored(Kind::Float, 4), rank),
        [0, 0, 0x0e, rank] => (Stored(Kind::Float, 8), rank),
        _ => return Err(Error::file(name, "it is not an IDX file")),
    };
    if usize::from(rank) > MAX_RANK {
        return Err(past_limit(name, MAX_RANK, "dimensions"));
    }
    let sizes = take(4 * u64::from(rank))?;
    let shape: Vec<_> =
        sizes.as_chunks().0.iter().map(|&size| u32::from_be_bytes(size) as usize).collect();
    if shape.len() != usize::from(rank) {
        return Err(damaged(name, "its header is truncated"));
    }
    let needed =
        shape.iter().fold(stored.1 as u64, |bytes, &size| bytes.saturating_mul(size as u64));
    if needed > MAX_UNPACKED_BYTES {
        return Err(past_limit(name, MAX_UNPACKED_BYTES as usize, "bytes"));
    }
    stored.whole_file(name, &take(needed + 1)?, &shape, true, device)
}
