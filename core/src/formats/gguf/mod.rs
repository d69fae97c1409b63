//! The GGUF format of llama.cpp, versions 2 and 3.

mod header;
mod names;
mod write;

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Map, Value};

use self::header::{Description, Header, MAGIC, Problem, dtypes, type_name, type_number};
use super::{Files, damaged, refuse_lfs_pointer};
use crate::{ByteSource, DType, Device, Error, Result, Tensor, base::MIB};

/// The largest real headers have about 15 MB.
const MAX_HEADER_BYTES: u64 = 256 * MIB;
const ALIGNMENT: &str = "general.alignment";
const USUAL_ALIGNMENT: u64 = 32;

/// The tensors of one GGUF file, or of a split one. Opening it reads only headers.
pub struct Gguf {
    name: String,
    metadata: Map<String, Value>,
    /// Their offsets count from the start of their files.
    entries: BTreeMap<String, (Description, Arc<dyn ByteSource>)>,
}

/// Where a tensor of a [`Gguf`] lies, and how it is stored.
#[non_exhaustive]
pub struct GgufEntry<'a> {
    /// The part that holds it.
    pub source: Arc<dyn ByteSource>,
    /// Its first byte there.
    pub offset: u64,
    /// Outermost first.
    pub shape: &'a [usize],
    /// The type of its elements.
    pub dtype: DType,
}

/// It is `None` if the file's is no number.
fn alignment(metadata: &Map<String, Value>) -> Option<u64> {
    metadata.get(ALIGNMENT).map_or(Some(USUAL_ALIGNMENT), Value::as_u64)
}

async fn read_header(source: &dyn ByteSource) -> Result<Header> {
    let (name, size) = (source.name(), source.size());
    let start = source.read_exact(0..size.min(64)).await?;
    refuse_lfs_pointer(name, &start)?;
    let version = start.strip_prefix(MAGIC).and_then(<[u8]>::first_chunk).copied();
    match version.map(u32::from_le_bytes) {
        Some(2 | 3) => {}
        Some(other) if other.swap_bytes() < 16 => {
            return Err(Error::file(name, "it is a big-endian GGUF file; use a little-endian one"));
        }
        Some(other) => {
            return Err(Error::file(name, format!("it has GGUF version {other}, and not 2 or 3")));
        }
        None => return Err(damaged(name, "it does not start with a GGUF header")),
    }
    // The header does not state its length. A mapped file costs nothing to offer whole.
    let mut offered = if source.mapped().is_some() { MAX_HEADER_BYTES } else { 8 * MIB };
    loop {
        let cause = match Header::parse(&source.read_exact(0..offered.min(size)).await?) {
            Ok(header) => return Ok(header),
            Err(Problem::Short(needed)) if needed > size => "it ends within its header".into(),
            Err(Problem::Short(needed)) if needed > MAX_HEADER_BYTES => {
                "its header is too long".into()
            }
            Err(Problem::Short(needed)) => {
                offered = (4 * needed).min(MAX_HEADER_BYTES);
                continue;
            }
            Err(Problem::Corrupt(cause)) => cause,
        };
        return Err(damaged(name, cause));
    }
}

impl Gguf {
    /// Reads and checks the header of one file.
    pub async fn open(source: Arc<dyn ByteSource>) -> Result<Self> {
        let (name, Header { metadata, tensors, bytes }) =
            (source.name().to_owned(), read_header(&*source).await?);
        let data_start = alignment(&metadata).and_then(|it| bytes.checked_next_multiple_of(it));
        let data_start =
            data_start.ok_or_else(|| damaged(&name, "its alignment is no positive number"))?;
        let mut file = Self { name, metadata, entries: BTreeMap::new() };
        for mut tensor in tensors {
            tensor.offset = tensor.offset.saturating_add(data_start);
            file.add(tensor, source.clone())?;
        }
        Ok(file)
    }

    /// Opens a file in a folder, with the other parts if it is named like `x-00001-of-00003.gguf`.
    pub async fn open_in(files: &dyn Files, file: &str) -> Result<Self> {
        let (parts, mut whole) = (Self::part_names(file), None::<Self>);
        for part in &parts {
            let missing = || Error::file(files.name(), format!("it has no file {part}"));
            let part = Self::open(files.open(part).await?.ok_or_else(missing)?).await?;
            match &mut whole {
                Some(whole) => {
                    part.entries.into_values().try_for_each(|(it, file)| whole.add(it, file))?
                }
                None => whole = Some(part),
            }
        }
        let whole = whole.expect("there is a part");
        let number = |key| whole.metadata.get(key).and_then(Value::as_u64).filter(|&it| it > 0);
        if let Some(count) = number("split.count").filter(|&it| it != parts.len() as u64) {
            let remedy =
                format!("put them all in one folder, with names like x-00001-of-{count:05}.gguf");
            return Err(Error::file(whole.name, format!("it is one of {count} parts; {remedy}")));
        }
        if number("split.tensors.count").is_some_and(|it| it != whole.entries.len() as u64) {
            return Err(damaged(&whole.name, "its parts do not belong together"));
        }
        Ok(whole)
    }

    fn add(&mut self, tensor: Description, source: Arc<dyn ByteSource>) -> Result<()> {
        let twice =
            |(it, _): (Description, _)| damaged(&self.name, format!("it has {} twice", it.name));
        self.entries.insert(tensor.name.clone(), (tensor, source)).map(twice).map_or(Ok(()), Err)
    }

    /// The path or address of its first file.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The keys and values of the header.
    pub fn metadata(&self) -> &Map<String, Value> {
        &self.metadata
    }

    /// A tensor that stays in the file until an op needs it. Its shape is outermost first.
    pub fn load(&self, name: &str, device: &Device) -> Result<Tensor> {
        let GgufEntry { source, offset, shape, dtype } = self.entry(name)?;
        Tensor::from_source(source, offset, shape, dtype, device)
    }

    /// Where a tensor lies. Its type is supported, and all its bytes are there.
    pub fn entry(&self, name: &str) -> Result<GgufEntry<'_>> {
        let missing = || Error::file(&self.name, format!("it has no tensor named {name}"));
        let (tensor, source) = self.entries.get(name).ok_or_else(missing)?;
        let Some(dtype) = dtypes().find(|&it| type_number(it) == Some(tensor.type_number)) else {
            let known: Vec<_> = dtypes().map(|it| it.name().to_uppercase()).collect();
            let (found, known) = (type_name(tensor.type_number), known.join(", "));
            let message = format!(
                "tensor {name} has type {found}, which is not supported; these are: {known}. Choose \
                 another file, such as Q4_K_M or Q8_0"
            );
            return Err(Error::file(source.name(), message));
        };
        if !tensor.shape.last().unwrap_or(&1).is_multiple_of(dtype.block_len()) {
            return Err(damaged(
                source.name(),
                format!("the rows of tensor {name} are no whole blocks of {dtype}"),
            ));
        }
        let blocks = tensor.shape.iter().try_fold(1u64, |count, &it| count.checked_mul(it as u64));
        let bytes =
            blocks.and_then(|it| (it / dtype.block_len() as u64).checked_mul(dtype.size() as u64));
        if bytes.is_none_or(|it| it.saturating_add(tensor.offset) > source.size()) {
            return Err(damaged(source.name(), format!("it is truncated within tensor {name}")));
        }
        Ok(GgufEntry { source: source.clone(), offset: tensor.offset, shape: &tensor.shape, dtype })
    }
}
