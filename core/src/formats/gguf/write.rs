//! Writes GGUF files of version 3.

use serde_json::{Map, Value};

use super::{
    ALIGNMENT, Gguf, alignment,
    header::{MAGIC, type_number},
};
use crate::{DType, Error, Result, Tensor, base::require, formats::Sink};

const OP: &str = "Gguf::write";
/// A tensor is converted about so many elements at a time.
const PIECE: usize = 1 << 20;

fn put_text(out: &mut Vec<u8>, text: &str) {
    out.extend((text.len() as u64).to_le_bytes());
    out.extend(text.bytes());
}

/// The types are those that llama.cpp expects: u32 for a count, and i32 in a list.
fn type_of(value: &Value, is_listed: bool) -> Option<u32> {
    Some(match value {
        Value::Number(it) => match it.as_i64() {
            Some(it) if !is_listed && u32::try_from(it).is_ok() => 4,
            Some(it) if i32::try_from(it).is_ok() => 5,
            Some(_) => 11,
            None => 6,
        },
        Value::Bool(_) => 7,
        Value::String(_) => 8,
        Value::Array(_) => 9,
        Value::Null | Value::Object(_) => return None,
    })
}

fn put_value(out: &mut Vec<u8>, value: &Value, kind: u32) -> Option<()> {
    match kind {
        4 => out.extend(u32::try_from(value.as_i64()?).ok()?.to_le_bytes()),
        5 => out.extend(i32::try_from(value.as_i64()?).ok()?.to_le_bytes()),
        6 => out.extend((value.as_f64()? as f32).to_le_bytes()),
        7 => out.push(value.as_bool()?.into()),
        8 => put_text(out, value.as_str()?),
        11 => out.extend(value.as_i64()?.to_le_bytes()),
        _ => {
            let items = value.as_array()?;
            let kind = items.iter().filter_map(|it| type_of(it, true)).max().unwrap_or(8);
            out.extend(kind.to_le_bytes());
            out.extend((items.len() as u64).to_le_bytes());
            items.iter().try_for_each(|it| put_value(out, it, kind))?;
        }
    }
    Some(())
}

impl Gguf {
    /// Hands a file to `sink` piece by piece. Each tensor is stored as the dtype beside it, and is
    /// converted or [quantised](Tensor::quantize) a few rows at a time.
    pub async fn write(
        tensors: &[(&str, &Tensor, DType)],
        metadata: &Map<String, Value>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let tensors = tensors.iter().map(|&(name, tensor, dtype)| (name, tensor.clone(), dtype));
        Self::write_and_drop(tensors.collect(), metadata, sink).await
    }

    /// The same, where each tensor is dropped once it is written. So computed ones never add up in memory.
    pub async fn write_and_drop(
        tensors: Vec<(&str, Tensor, DType)>,
        metadata: &Map<String, Value>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        let alignment = alignment(metadata).unwrap_or(0);
        require!((1..=1 << 20).contains(&alignment), OP, "{ALIGNMENT} must be from 1 to 2^20");
        let padding = |bytes: u64| vec![0; (bytes.next_multiple_of(alignment) - bytes) as usize];

        let mut header = [MAGIC, &3u32.to_le_bytes()].concat();
        header.extend(
            [tensors.len(), metadata.len()].iter().flat_map(|&it| (it as u64).to_le_bytes()),
        );
        // The order of a map depends on the features of serde_json.
        for (key, value) in std::collections::BTreeMap::from_iter(metadata) {
            put_text(&mut header, key);
            let written = type_of(value, false).and_then(|kind| {
                header.extend(kind.to_le_bytes());
                put_value(&mut header, value, kind)
            });
            written.ok_or_else(|| {
                Error::invalid(OP, format!("GGUF has no type for the value of {key}"))
            })?;
        }
        let mut offset = 0u64;
        for &(name, ref tensor, dtype) in &tensors {
            let lacking =
                || Error::invalid(OP, format!("{name} is to be {dtype}, which GGUF lacks"));
            put_text(&mut header, name);
            header.extend((tensor.ndim() as u32).to_le_bytes());
            header.extend(tensor.shape().iter().rev().flat_map(|&it| (it as u64).to_le_bytes()));
            header.extend(type_number(dtype).ok_or_else(lacking)?.to_le_bytes());
            header.extend(offset.to_le_bytes());
            offset += dtype.bytes(tensor.numel()).next_multiple_of(alignment);
        }
        header.extend(padding(header.len() as u64));
        sink(&header)?;

        for (_, tensor, dtype) in tensors {
            let rows = if tensor.ndim() < 2 { tensor.unsqueeze(0)? } else { tensor.clone() };
            let (count, step) = (
                rows.shape()[0],
                PIECE.div_ceil(rows.shape()[1..].iter().product::<usize>().max(1)),
            );
            for start in (0..count).step_by(step) {
                let piece = rows.narrow(0, start as isize, step.min(count - start))?;
                let piece = match dtype.blocks() {
                    Some(format) if piece.dtype() != dtype => piece.quantize(format).await?,
                    _ => piece.to_dtype(dtype)?,
                };
                sink(&piece.to_bytes().await?)?;
            }
            sink(&padding(dtype.bytes(tensor.numel())))?;
        }
        Ok(())
    }
}
