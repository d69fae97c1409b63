//! A model on disk.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use coracle::{
    BlockFormat, BoxFuture, ByteSource, Device, Error, Result, Tensor,
    formats::{Files, Gguf},
    models::GgufModel,
};
use sha2::{Digest, Sha256};

use crate::{CacheFolder, Folder, Wait, write_atomically_with};

/// The files of a model: a folder in the Hugging Face layout, or a GGUF file that stands for one.
pub struct LocalModel {
    path: PathBuf,
    files: Box<dyn Files>,
}

/// The files in a folder, and so many levels of folders below, by their relative names.
pub(crate) fn files_under(folder: &Path, levels: usize) -> Vec<String> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let (name, path) = (entry.file_name().to_string_lossy().into_owned(), entry.path());
        if path.is_file() {
            found.push(name);
        } else if levels > 0 {
            found.extend(files_under(&path, levels - 1).iter().map(|it| format!("{name}/{it}")));
        }
    }
    found.sort();
    found
}

impl LocalModel {
    /// A folder, or a GGUF file, or any part of a split one. A folder that has no config.json, but
    /// does have a GGUF file, means that file.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        if !path.is_dir() {
            fs::metadata(path).map_err(|error| Error::file(path.display(), error))?;
            let (folder, name) =
                (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
            let model = GgufModel::open(&Folder::new(folder), &name.to_string_lossy()).wait()?;
            return Ok(Self { path: path.into(), files: Box::new(model) });
        }
        let files = files_under(path, 0);
        if !files.iter().any(|it| it == "config.json")
            && files.iter().any(|it| it.ends_with(".gguf"))
        {
            return Self::open(path.join(Gguf::choose(&path.to_string_lossy(), &files, None)?));
        }
        Ok(Self { path: path.into(), files: Box::new(Folder::new(path)) })
    }

    /// The folder, or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The same language model with quantised weights, as [`GgufModel::quantize`] makes them. The
    /// result is cached until one of the model's files changes. `on_start` is told where it goes, if
    /// there is anything to convert.
    pub fn quantize(
        &self,
        format: BlockFormat,
        cache: &CacheFolder,
        on_start: impl FnOnce(&Path),
    ) -> Result<Self> {
        let path = cache.path().join("models").join(format!("{}-{format}.gguf", self.stamp()?));
        let is_whole = |it: &Self| it.weights(&Device::cpu()).is_some_and(|it| it.is_ok());
        if let Some(cached) = Self::open(&path).ok().filter(is_whole) {
            return Ok(cached);
        }
        on_start(&path);
        write_atomically_with(&path, |sink| GgufModel::quantize(self, format, sink).wait())?;
        Self::open(path)
    }

    /// A hash of where its files lie, their sizes, and when they were written.
    fn stamp(&self) -> Result<String> {
        let paths: Vec<PathBuf> = if self.path.is_dir() {
            let is_read = |it: &&String| {
                [".json", ".jinja", ".safetensors"].iter().any(|end| it.ends_with(end))
            };
            files_under(&self.path, 0).iter().filter(is_read).map(|it| self.path.join(it)).collect()
        } else {
            Gguf::part_names(&self.path.to_string_lossy()).into_iter().map(Into::into).collect()
        };
        let mut hash = Sha256::new();
        for path in paths {
            let facts = fs::metadata(&path)
                .and_then(|it| Ok((path.canonicalize()?, it.len(), it.modified()?)));
            hash.update(format!(
                "{:?}",
                facts.map_err(|error| Error::file(path.display(), error))?
            ));
        }
        Ok(format!("{:.32x}", hash.finalize()))
    }
}

impl Files for LocalModel {
    fn name(&self) -> &str {
        self.files.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        self.files.open(file)
    }

    fn open_named_in<'a>(
        &'a self,
        file: &'a str,
        other: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        self.files.open_named_in(file, other)
    }

    fn weights(&self, device: &Device) -> Option<Result<BTreeMap<String, Tensor>>> {
        self.files.weights(device)
    }
}
