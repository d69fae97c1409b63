//! A model on disk.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
};

use coracle::{
    BoxFuture, ByteSource, Device, Error, Result, Tensor,
    formats::{Files, Gguf},
    models::GgufModel,
};

use crate::{Folder, Wait};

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
            return Self::gguf(&Folder::new(path.parent().unwrap_or(path)), path);
        }
        let files = files_under(path, 0);
        if !files.iter().any(|it| it == "config.json")
            && files.iter().any(|it| it.ends_with(".gguf"))
        {
            return Self::open(path.join(Gguf::choose(&path.to_string_lossy(), &files, None)?));
        }
        Ok(Self { path: path.into(), files: Box::new(Folder::new(path)) })
    }

    /// The GGUF file at `path`, which lies in `folder`.
    pub(crate) fn gguf(folder: &Folder, path: &Path) -> Result<Self> {
        fs::metadata(path).map_err(|error| Error::file(path.display(), error))?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        Ok(Self { path: path.into(), files: Box::new(GgufModel::open(folder, &name).wait()?) })
    }

    /// The folder, or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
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
