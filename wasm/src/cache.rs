//! The downloads that are kept for the next visit, in the site's origin private file system.
//!
//! ```text
//! coracle-models/<hash of the folder's URL>/
//!     index.json          the format's version, the URL, and each file's stamp, size and group
//!     <file's key>.<n>    the file's n-th 32 MiB
//! ```
//!
//! A part is written whole or not at all, and never changed. So a broken download goes on from its
//! last part, and a tab never reads parts of a newer version of a file that another tab fetched.
//!
//! Files that one load found on the server together share a group. Without the server, a load takes
//! its files from one group, so an update that broke off never mixes two versions of a model.

use std::{collections::BTreeMap, hash::Hasher};

use coracle::{Error, Result};
use fnv::FnvHasher;
use js_sys::Array;
use serde::{Deserialize, Serialize};
use wasm_bindgen::JsValue;
use web_sys::{AbortSignal, Blob};

use crate::{
    js::{Thrown, describe, settled},
    lock::Lock,
    opfs::Directory,
};

const VERSION: u32 = 1;
const ROOT: &str = "coracle-models";
const INDEX: &str = "index.json";
pub(crate) const PART_BYTES: u64 = 32 << 20;
/// The settings that every version of coracle has asked a server for, if the model reads them.
const BASIC_FILES: [&str; 10] = [
    "1_Pooling/config.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];

/// A folder whose files are cached, wholly or in part.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedFolder {
    /// Where they came from.
    pub url: String,
    /// The space that they take.
    pub bytes: u64,
}

/// What is cached, by URL. Where nothing can be cached, the list is empty.
pub async fn list() -> Result<Vec<CachedFolder>> {
    let Ok(root) = root().await else { return Ok(Vec::new()) };
    let mut folders = BTreeMap::new();
    for name in root.names().await.map_err(failure)? {
        let (folder, mut bytes) = (root.folder(&name).await.map_err(failure)?, 0);
        for file in folder.names().await.map_err(failure)? {
            // Another tab may be writing, and its drafts come and go.
            bytes += folder.read(&file).await.ok().flatten().map_or(0, |it| it.size() as u64);
        }
        if let Some(index) = read_index(&folder).await.ok().flatten().filter(Index::has_files) {
            folders.insert(index.url.clone(), CachedFolder { url: index.url, bytes });
        }
    }
    Ok(folders.into_values().collect())
}

/// The files from one URL that are cached, wholly or in part.
pub(crate) async fn file_names(url: &str) -> Vec<String> {
    let Ok(root) = root().await else { return Vec::new() };
    let index = async { read_index(&root.folder(&hash(url)).await?).await };
    let index = index.await.ok().flatten().filter(|index| index.url == url);
    let files = index.into_iter().flat_map(|index| index.files);
    files.filter(|(_, record)| *record != Record::Absent).map(|(file, _)| file).collect()
}

/// Removes the files from one URL of the [`list`]. A model that was loaded from them fails when it
/// next reads one.
pub async fn remove(url: &str) -> Result<()> {
    remove_where(|name| name == hash(url)).await
}

/// Removes everything, as [`remove`] does.
pub async fn clear() -> Result<()> {
    remove_where(|_| true).await
}

async fn remove_where(is_wanted: impl Fn(&str) -> bool) -> Result<()> {
    let Ok(root) = root().await else { return Ok(()) };
    for name in root.names().await.map_err(failure)?.iter().filter(|name| is_wanted(name)) {
        let _lock = lock(name, None).await.map_err(failure)?;
        root.remove(name).await.map_err(failure)?;
    }
    Ok(())
}

fn failure(thrown: JsValue) -> Error {
    Error::file("the model cache", describe(&thrown))
}

async fn root() -> Thrown<Directory> {
    Directory::root().await?.folder(ROOT).await
}

async fn lock(folder: &str, signal: Option<&AbortSignal>) -> Thrown<Lock> {
    Lock::acquire(&format!("{ROOT}/{folder}"), signal).await
}

/// FNV-1a. It is part of the format.
fn hash(text: &str) -> String {
    let mut hasher = FnvHasher::default();
    hasher.write(text.as_bytes());
    format!("{:016x}", hasher.finish())
}

#[derive(Deserialize, Serialize)]
struct Index {
    version: u32,
    url: String,
    files: BTreeMap<String, Record>,
    /// A file that is not listed is in group 0.
    #[serde(default)]
    groups: BTreeMap<String, u32>,
    /// An index without this was begun by loaders that read only the [`BASIC_FILES`].
    #[serde(default)]
    covers_side_files: bool,
}

impl Index {
    /// Whether the server ever had any, as it does not at a mistyped address.
    fn has_files(&self) -> bool {
        self.files.values().any(|record| *record != Record::Absent)
    }

    fn group(&self, file: &str) -> u32 {
        self.groups.get(file).copied().unwrap_or(0)
    }

    /// Whether it still has the version that a load took. Another tab may have replaced that.
    fn holds(&self, taken: &Taken) -> bool {
        self.files.get(&taken.file).is_some_and(|it| it.stamp() == taken.stamp.as_deref())
    }
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Record {
    /// The server has no such file.
    Absent,
    /// `stamp` tells versions apart, and `size` is known once all parts are written.
    Present { stamp: String, size: Option<u64> },
}

impl Record {
    pub fn stamp(&self) -> Option<&str> {
        if let Self::Present { stamp, .. } = self { Some(stamp) } else { None }
    }
}

/// A file that a load has asked for, and the stamp of what it got.
#[derive(Clone)]
pub(crate) struct Taken {
    pub file: String,
    pub stamp: Option<String>,
}

/// A damaged index counts as none, so its files are downloaded again.
async fn read_index(folder: &Directory) -> Thrown<Option<Index>> {
    let Some(file) = folder.read(INDEX).await? else { return Ok(None) };
    let text = settled::<JsValue>(file.text()).await?.as_string().unwrap_or_default();
    let json: serde_json::Value = serde_json::from_str(&text).unwrap_or_default();
    if json["version"].as_u64().is_some_and(|version| version > VERSION.into()) {
        return Err("a newer version of coracle has cached this model".into());
    }
    Ok(serde_json::from_value(json).ok())
}

/// One file's place in the cache. No other tab writes to its folder meanwhile.
pub(crate) struct Entry {
    folder: Directory,
    index: Index,
    file: String,
    _lock: Lock,
}

impl Entry {
    pub async fn open(url: &str, file: &str, signal: Option<&AbortSignal>) -> Thrown<Self> {
        let (root, name) = (root().await?, hash(url));
        let lock = lock(&name, signal).await?;
        let folder = root.folder(&name).await?;
        let index = read_index(&folder).await?.filter(|index| index.url == url);
        let empty = || Index {
            version: VERSION,
            url: url.into(),
            files: BTreeMap::new(),
            groups: BTreeMap::new(),
            covers_side_files: true,
        };
        Ok(Self { folder, index: index.unwrap_or_else(empty), file: file.into(), _lock: lock })
    }

    pub fn record(&self) -> Option<&Record> {
        self.index.files.get(&self.file)
    }

    pub fn has_files(&self) -> bool {
        self.index.has_files()
    }

    /// Whether it was on the server together with the files that a load has taken so far.
    pub fn belongs_with(&self, taken: &[Taken]) -> bool {
        let group = self.index.group(&self.file);
        taken.iter().all(|it| self.index.holds(it) && self.index.group(&it.file) == group)
    }

    /// Whether the folder has weights, and no download or update in it has broken off.
    pub fn is_settled(&self) -> bool {
        let (files, group) = (&self.index.files, self.index.group(&self.file));
        let is_weights =
            |file: &str| [".safetensors", ".gguf", ".onnx"].iter().any(|it| file.ends_with(it));
        files.iter().any(|(file, record)| is_weights(file) && *record != Record::Absent)
            && files.iter().all(|(file, record)| {
                self.index.group(file) == group
                    && !matches!(record, Record::Present { size: None, .. })
            })
    }

    /// Whether it is a rare file of settings that the model was cached, and ran, without asking for.
    pub fn was_never_read(&self) -> bool {
        !self.index.covers_side_files
            && self.record().is_none()
            && [".json", ".jinja", ".txt"].iter().any(|end| self.file.ends_with(end))
            && !BASIC_FILES.contains(&self.file.as_str())
    }

    /// Records what the server has, beside the files that the load has `taken` from it. Also removes
    /// the parts of the file's other versions.
    pub async fn set_record(&mut self, record: Record, taken: &[Taken]) -> Thrown<()> {
        if self.record() == Some(&record) && self.belongs_with(taken) {
            return Ok(());
        }
        let index = &self.index;
        let peers: Vec<_> = taken.iter().filter(|it| index.holds(it)).map(|it| &it.file).collect();
        let newest = index.groups.values().copied().max().unwrap_or(0);
        let group = match self.record() {
            None => peers.last().map_or(newest, |file| index.group(file)),
            Some(old) if old.stamp() == record.stamp() && self.belongs_with(taken) => {
                index.group(&self.file)
            }
            // The files that the server has not confirmed stay behind.
            Some(_) => newest + 1,
        };
        for file in peers.into_iter().chain([&self.file]) {
            self.index.groups.insert(file.clone(), group);
        }
        self.index.files.insert(self.file.clone(), record);
        let (any_version, this_version) = (hash(&self.file), self.key());
        for name in self.folder.names().await? {
            if name.starts_with(&any_version) && !name.starts_with(&this_version) {
                self.folder.remove(&name).await?;
            }
        }
        let text = serde_json::json!(self.index).to_string();
        let text = Blob::new_with_str_sequence(&Array::of1(&text.into()))?;
        self.folder.write(INDEX, &text).await.map(drop)
    }

    fn key(&self) -> String {
        let stamp = self.record().and_then(Record::stamp).unwrap_or_default();
        format!("{}-{}", hash(&self.file), hash(stamp))
    }

    /// The parts from the first on, as far as they are whole, and whether that is all of them.
    pub async fn parts(&self) -> Thrown<(Vec<Blob>, bool)> {
        let Some(&Record::Present { size, .. }) = self.record() else {
            return Ok((Vec::new(), false));
        };
        let (mut parts, mut left) = (Vec::new(), size.unwrap_or(u64::MAX));
        while left > 0 {
            let wanted = left.min(PART_BYTES);
            let part = self.folder.read(&format!("{}.{}", self.key(), parts.len())).await?;
            let Some(part) = part.filter(|part| part.size() as u64 == wanted) else { break };
            parts.push(part);
            left -= wanted;
        }
        Ok((parts, left == 0))
    }

    /// Returns the same data as it is on disk.
    pub async fn write_part(&self, number: usize, data: &Blob) -> Thrown<Blob> {
        self.folder.write(&format!("{}.{number}", self.key()), data).await
    }
}
