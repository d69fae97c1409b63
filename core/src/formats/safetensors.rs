//! The safetensors format: eight bytes of header length, a JSON header, and the tensors' data.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use super::{
    Files, MAX_RANK, MAX_TENSORS, Sink, append, damaged,
    numbers::{Kind, Stored},
    past_limit, read_json, refuse_lfs_pointer, stays_inside,
};
use crate::{
    ByteSource, Device, Error, Result, Tensor,
    base::{require, sort_by_number},
};

const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A tensor takes about eight.
const MAX_HEADER_VALUES: usize = 4 * MAX_TENSORS;
const METADATA_KEY: &str = "__metadata__";

/// The format's types that can be read.
const TYPES: [(&str, Stored); 14] = [
    ("C64", Stored(Kind::Complex, 8)),
    ("BF16", Stored(Kind::BrainFloat, 2)),
    ("F16", Stored(Kind::Float, 2)),
    ("F32", Stored(Kind::Float, 4)),
    ("F64", Stored(Kind::Float, 8)),
    ("I8", Stored(Kind::Signed, 1)),
    ("I16", Stored(Kind::Signed, 2)),
    ("I32", Stored(Kind::Signed, 4)),
    ("I64", Stored(Kind::Signed, 8)),
    ("U8", Stored(Kind::Unsigned, 1)),
    ("U16", Stored(Kind::Unsigned, 2)),
    ("U32", Stored(Kind::Unsigned, 4)),
    ("U64", Stored(Kind::Unsigned, 8)),
    ("BOOL", Stored(Kind::Bool, 1)),
];

#[derive(Deserialize, Serialize)]
struct Header {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: [u64; 2],
}

struct Entry {
    header: Header,
    source: Arc<dyn ByteSource>,
    start: u64,
}

/// Where a tensor of a [`SafeTensors`] lies, and how it is stored.
#[non_exhaustive]
pub struct SafeTensorsEntry<'a> {
    /// The file that holds it.
    pub source: Arc<dyn ByteSource>,
    /// Its first byte there.
    pub offset: u64,
    /// How many it has.
    pub bytes: u64,
    /// Outermost first.
    pub shape: &'a [usize],
    /// The format's name for the type of its elements, such as `F8_E4M3`. It may be one that cannot be loaded.
    pub dtype: &'a str,
}

/// The tensors of one safetensors file, or of a sharded set. Opening it reads only headers.
pub struct SafeTensors {
    name: String,
    entries: BTreeMap<String, Entry>,
    metadata: BTreeMap<String, String>,
    refuses_f64: bool,
}

impl SafeTensors {
    /// Reads and checks the header of one file.
    pub async fn open(source: Arc<dyn ByteSource>) -> Result<Self> {
        let (name, size) = (source.name().to_owned(), source.size());
        let start = source.read_exact(0..size.min(64)).await?.into_owned();
        refuse_lfs_pointer(&name, &start)?;
        let header_bytes = start.first_chunk().map(|bytes| u64::from_le_bytes(*bytes));
        let header_bytes = header_bytes.ok_or_else(|| truncated(&name, size, 8))?;
        if header_bytes > MAX_HEADER_BYTES {
            return Err(damaged(&name, "it does not start with a safetensors header"));
        }
        let data_start = 8 + header_bytes;
        if data_start > size {
            return Err(truncated(&name, size, data_start));
        }

        let corrupt = |error| damaged(&name, format!("its header is corrupt: {error}"));
        let bytes = source.read_exact(8..data_start).await?;
        // As text, it shares its parser with all other JSON, which makes a wasm file smaller.
        let text = str::from_utf8(&bytes)
            .map_err(|_| damaged(&name, "its header is corrupt: it is not UTF-8"))?;
        // Parsed values take 30 times the room of the shortest text, so they are counted first.
        if bytes.iter().filter(|it| b",[{".contains(it)).count() > MAX_HEADER_VALUES {
            return Err(past_limit(&name, MAX_HEADER_VALUES, "values in its header"));
        }
        let mut json: serde_json::Map<_, _> = serde_json::from_str(text).map_err(corrupt)?;
        let metadata: Option<_> =
            serde_json::from_value(json.remove(METADATA_KEY).into()).map_err(corrupt)?;
        let mut entries = BTreeMap::new();
        for (tensor, header) in json {
            let header: Header = serde_json::from_value(header).map_err(|error| {
                damaged(&name, format!("its header is corrupt: {tensor}: {error}"))
            })?;
            if header.shape.len() > MAX_RANK {
                return Err(past_limit(&name, MAX_RANK, "dimensions"));
            }
            let start = data_start.saturating_add(header.data_offsets[0]);
            entries.insert(tensor, Entry { header, source: source.clone(), start });
        }
        check_extents(&name, &entries, data_start, size)?;
        Ok(Self { name, entries, metadata: metadata.unwrap_or_default(), refuses_f64: false })
    }

    /// Opens `model.safetensors`, or else the files that `model.safetensors.index.json` lists.
    pub async fn open_model(files: &dyn Files) -> Result<Self> {
        if let Some(source) = files.open("model.safetensors").await? {
            return Self::open(source).await;
        }
        let shards = Self::shard_files(files).await?.ok_or_else(|| {
            let message = "it has no model.safetensors or model.safetensors.index.json; convert the \
                           weights to safetensors, as transformers' save_pretrained does";
            Error::file(files.name(), message)
        })?;
        let (entries, metadata) = Default::default();
        let mut all = Self { name: files.name().into(), entries, metadata, refuses_f64: false };
        for file in shards {
            let missing = || {
                Error::file(files.name(), format!("the shard {file} is missing; download it again"))
            };
            let mut shard =
                Self::open(files.open_named_in(&file, INDEX).await?.ok_or_else(missing)?).await?;
            if let Some(tensor) = shard.names().find(|tensor| all.entries.contains_key(*tensor)) {
                return Err(damaged(&shard.name, format!("{tensor} is in another shard too")));
            }
            all.entries.append(&mut shard.entries);
            all.metadata.append(&mut shard.metadata);
        }
        Ok(all)
    }

    /// The files that `model.safetensors.index.json` lists, or `None` if there is no index.
    pub async fn shard_files(files: &dyn Files) -> Result<Option<Vec<String>>> {
        #[derive(Deserialize)]
        struct Index {
            weight_map: BTreeMap<String, String>,
        }
        let Some(index) = read_json::<Index>(files, INDEX).await? else {
            return Ok(None);
        };
        let mut by_file = BTreeMap::new();
        by_file.extend(index.weight_map.into_iter().map(|(tensor, file)| (file, tensor)));
        let shards: Vec<String> = by_file.into_keys().collect();
        let is_plain = |file: &&String| stays_inside(file) && !file.contains('/');
        match shards.iter().find(|file| !is_plain(file)) {
            Some(file) => Err(Error::file(
                files.name(),
                format!("its index lists {file:?}, which is not a file beside it"),
            )),
            None => Ok(Some(shards.into_iter().collect())),
        }
    }

    /// The tensors' names, in alphabetical order.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str)
    }

    /// The free-form strings of the header.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }

    /// Where a tensor lies.
    pub fn entry(&self, name: &str) -> Result<SafeTensorsEntry<'_>> {
        let missing = || Error::file(&self.name, format!("it has no tensor named {name}"));
        let Entry { header, source, start } = self.entries.get(name).ok_or_else(missing)?;
        let Header { dtype, shape, data_offsets: [from, to] } = header;
        Ok(SafeTensorsEntry {
            source: source.clone(),
            offset: *start,
            bytes: to - from,
            shape,
            dtype,
        })
    }

    /// A tensor that stays in the file until an op needs it.
    ///
    /// Types that coracle lacks are read at once and converted: `u64` to
    /// `i64`, and short integers to `i32`. A number out of that range is an error.
    pub async fn load(&self, name: &str, device: &Device) -> Result<Tensor> {
        let SafeTensorsEntry { source, offset, bytes, shape, dtype } = self.entry(name)?;
        let refuse =
            |problem: String| Error::file(source.name(), format!("tensor {name} {problem}"));
        let stored = stored_as(dtype).ok_or_else(|| {
            refuse(format!("has dtype {dtype}, which is not supported; use 16- or 32-bit weights"))
        })?;
        if self.refuses_f64 && stored.1 == 8 && matches!(stored.0, Kind::Float | Kind::Complex) {
            let problem = format!("is {dtype}, in which no model is computed; save it in float32");
            return Err(Error::file(&self.name, format!("tensor {name} {problem}")));
        }
        if let Some(dtype) = stored.dtype() {
            return Tensor::from_source(source.clone(), offset, shape, dtype, device);
        }
        let bytes = source.read_exact(offset..offset + bytes).await?.into_owned();
        source.check_unchanged()?;
        stored.tensor(bytes, shape, device).map_err(refuse)
    }

    /// Every tensor by its name, as [`load`](Self::load) gives it.
    pub async fn load_all(&self, device: &Device) -> Result<BTreeMap<String, Tensor>> {
        let mut tensors = BTreeMap::new();
        for name in self.names() {
            tensors.insert(name.into(), self.load(name, device).await?);
        }
        Ok(tensors)
    }

    /// Makes it an error to load an `f64` or `c64` tensor, for a model that computes in neither.
    #[must_use]
    pub fn refusing_f64(self) -> Self {
        Self { refuses_f64: true, ..self }
    }

    /// The bytes of a file that holds these tensors.
    pub async fn serialize(
        tensors: &[(&str, &Tensor)],
        metadata: &BTreeMap<String, String>,
    ) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        Self::write(tensors, metadata, &mut |bytes| append(&mut file, bytes)).await?;
        Ok(file)
    }

    /// Hands the same bytes to `sink` piece by piece, so that they are never all in memory.
    pub async fn write(
        tensors: &[(&str, &Tensor)],
        metadata: &BTreeMap<String, String>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        Self::write_and_drop(
            tensors.iter().map(|&(name, it)| (name, it.clone())).collect(),
            metadata,
            sink,
        )
        .await
    }

    /// The same, where each tensor is dropped once it is written. So computed ones never add up in memory.
    pub async fn write_and_drop(
        mut tensors: Vec<(&str, Tensor)>,
        metadata: &BTreeMap<String, String>,
        sink: &mut Sink<'_>,
    ) -> Result<()> {
        // Widest first, so that every tensor is aligned.
        sort_by_number(&mut tensors, |(_, tensor)| (!tensor.dtype().bytes(1)).into());
        let mut json = serde_json::Map::new();
        json.insert(METADATA_KEY.into(), serde_json::json!(metadata));
        let mut end = 0;
        for &(name, ref tensor) in &tensors {
            let lacking = || format!("{name} is {}, which safetensors lacks", tensor.dtype());
            let (dtype, _) = (TYPES.iter().find(|(_, it)| it.dtype() == Some(tensor.dtype())))
                .ok_or_else(|| Error::invalid("serialize", lacking()))?;
            let data_offsets = [end, end + tensor.dtype().bytes(tensor.numel())];
            let header =
                Header { dtype: dtype.to_string(), shape: tensor.shape().into(), data_offsets };
            let is_new = json.insert(name.into(), serde_json::json!(header)).is_none();
            require!(is_new, "serialize", "the name {name} is taken");
            end = data_offsets[1];
        }
        // The order of a map depends on the features of serde_json.
        let mut json = serde_json::Value::Object(json);
        json.sort_all_objects();
        let mut header = json.to_string().into_bytes();
        header.resize(header.len().next_multiple_of(8), b' ');
        sink(&[&(header.len() as u64).to_le_bytes()[..], &header].concat())?;
        for (_, tensor) in tensors {
            tensor.write_bytes(sink).await?;
        }
        Ok(())
    }
}

fn stored_as(dtype: &str) -> Option<Stored> {
    TYPES.iter().find(|(name, _)| *name == dtype).map(|&(_, stored)| stored)
}

fn truncated(name: &str, size: u64, needed: u64) -> Error {
    damaged(name, format!("it is truncated: it has {size} bytes, and needs {needed}"))
}

/// The tensors must tile the data exactly, each with the bytes that its shape takes.
fn check_extents(
    name: &str,
    entries: &BTreeMap<String, Entry>,
    data_start: u64,
    size: u64,
) -> Result<()> {
    let mut by_offset: Vec<_> =
        entries.iter().map(|(tensor, entry)| (tensor, &entry.header)).collect();
    for end in [1, 0] {
        sort_by_number(&mut by_offset, |(_, header)| header.data_offsets[end].into());
    }
    let mut end = 0;
    for (tensor, Header { dtype, shape, data_offsets: [from, to] }) in by_offset {
        let bytes = |size: usize| {
            shape.iter().fold(size as u64, |bytes, &side| bytes.saturating_mul(side as u64))
        };
        if *from != end
            || to < from
            || stored_as(dtype).is_some_and(|Stored(_, size)| bytes(size) != to - from)
        {
            let cause = format!(
                "its header is corrupt: {tensor} is {dtype} {shape:?} at bytes {from} to {to}"
            );
            return Err(damaged(name, cause));
        }
        end = *to;
    }
    match data_start.saturating_add(end) {
        needed if needed > size => Err(truncated(name, size, needed)),
        needed if needed < size => {
            Err(damaged(name, format!("{} bytes follow its last tensor", size - needed)))
        }
        _ => Ok(()),
    }
}
