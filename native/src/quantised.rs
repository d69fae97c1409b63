//! Quantised copies of models, in coracle's cache:
//!
//! ```text
//! models/<stamp>-<format>.gguf   a copy, named by the state of the files that it was made from
//! origins/<stamp>                the path of those files, by which a copy is found to be stale
//! ```

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use coracle::{
    BlockFormat, Device, Error, Result,
    formats::{Files, Gguf},
    models::{GgufModel, optional_files},
};
use sha2::{Digest, Sha256};

use crate::{
    CacheFolder, Folder, LocalModel, Wait, model::files_under, write_atomically,
    write_atomically_with,
};

/// A quantised copy of a model, in coracle's cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct QuantisedCopy {
    /// Its file.
    pub path: PathBuf,
    /// The size of that.
    pub bytes: u64,
    /// Such as `q4_k`.
    pub format: String,
    /// The folder or file that it was made from, if that was noted.
    pub origin: Option<PathBuf>,
}

impl CacheFolder {
    /// All that [`LocalModel::quantize`] has left there.
    pub fn quantised_copies(&self) -> Vec<QuantisedCopy> {
        let copies = Copies::in_cache(self);
        let describe = |name: &String| {
            let ((stamp, format), path) =
                (name.strip_suffix(".gguf")?.split_once('-')?, copies.models.join(name));
            Some(QuantisedCopy {
                bytes: fs::metadata(&path).ok()?.len(),
                path,
                format: format.into(),
                origin: copies.origin(stamp),
            })
        };
        files_under(&copies.models, 0).iter().filter_map(describe).collect()
    }
}

impl LocalModel {
    /// The same language model with quantised weights, as [`GgufModel::quantize`] makes them. The
    /// result is cached until one of the model's files changes. `on_start` is told where it goes, if
    /// there is anything to convert.
    ///
    /// It also removes the copies of models that have changed or are gone, unless they are in use.
    pub fn quantize(
        &self,
        format: BlockFormat,
        cache: &CacheFolder,
        on_start: impl FnOnce(&Path),
    ) -> Result<Self> {
        let stamp = stamp_of(self.path())?;
        let copies = Copies::in_cache(cache);
        if let Some(origin) = absolute(self.path()) {
            copies.note_origin(&stamp, &origin);
            copies.remove_stale(&origin);
        }
        let path = copies.models.join(format!("{stamp}-{format}.gguf"));
        let open = || Self::gguf(&Folder::locking(&copies.models), &path);
        if let Some(cached) = open().ok().filter(|copy| self.is_whole_in(copy)) {
            return Ok(cached);
        }
        on_start(&path);
        write_atomically_with(&path, |sink| GgufModel::quantize(self, format, sink).wait())?;
        open()
    }

    /// A copy may be cut short, or lack a file that was not yet read when it was made.
    fn is_whole_in(&self, copy: &Self) -> bool {
        let has = |model: &Self, file: &str| model.open(file).wait().is_ok_and(|it| it.is_some());
        let files = optional_files(self).wait().unwrap_or_default();
        copy.weights(&Device::cpu()).is_some_and(|it| it.is_ok())
            && files.iter().all(|file| has(copy, file) || !has(self, file))
    }
}

/// A hash of where a model's files lie, their sizes, and when they were written. Stored copies are
/// found by it, so it must stay as it is.
fn stamp_of(model: &Path) -> Result<String> {
    let paths: Vec<PathBuf> = if model.is_dir() {
        let is_read =
            |it: &&String| [".json", ".jinja", ".safetensors"].iter().any(|end| it.ends_with(end));
        files_under(model, 0).iter().filter(is_read).map(|it| model.join(it)).collect()
    } else {
        Gguf::part_names(&model.to_string_lossy()).into_iter().map(Into::into).collect()
    };
    let mut hash = Sha256::new();
    for path in paths {
        let facts =
            fs::metadata(&path).and_then(|it| Ok((path.canonicalize()?, it.len(), it.modified()?)));
        hash.update(format!("{:?}", facts.map_err(|error| Error::file(path.display(), error))?));
    }
    Ok(format!("{:.32x}", hash.finalize()))
}

/// A file keeps its own name, since the names of its other parts follow from it.
fn absolute(model: &Path) -> Option<PathBuf> {
    if model.is_dir() {
        return model.canonicalize().ok();
    }
    Some(Path::new(".").join(model.parent()?).canonicalize().ok()?.join(model.file_name()?))
}

/// Whether `model` is a hub model's main revision, and `other` is another of its revisions.
fn supersedes(model: &Path, other: &Path) -> bool {
    let snapshots = model.parent().filter(|it| it.ends_with("snapshots"));
    let main = snapshots.and_then(|it| fs::read_to_string(it.with_file_name("refs/main")).ok());
    main.is_some_and(|commit| model.ends_with(commit.trim()))
        && other != model
        && other.parent() == snapshots
}

struct Copies {
    models: PathBuf,
    origins: PathBuf,
}

impl Copies {
    fn in_cache(cache: &CacheFolder) -> Self {
        Self { models: cache.path().join("models"), origins: cache.path().join("origins") }
    }

    fn origin(&self, stamp: &str) -> Option<PathBuf> {
        fs::read_to_string(self.origins.join(stamp)).ok().map(Into::into)
    }

    /// A cache that cannot be written may still have the copy.
    fn note_origin(&self, stamp: &str, origin: &Path) {
        if let Some(text) =
            origin.to_str().filter(|_| self.origin(stamp).as_deref() != Some(origin))
            && let Err(error) = write_atomically(self.origins.join(stamp), text.as_bytes())
        {
            tracing::debug!("the origin of a quantised copy is not noted: {error}");
        }
    }

    /// `model` is the one that is wanted now.
    fn remove_stale(&self, model: &Path) {
        let copies = files_under(&self.models, 0);
        for stamp in files_under(&self.origins, 0).iter().filter(|it| !it.starts_with('.')) {
            let Some(origin) = self.origin(stamp) else { continue };
            // Of a model that this user may not look at, nothing is known.
            let has_changed = || stamp_of(&origin).ok().as_ref() != Some(stamp);
            if !(supersedes(model, &origin) || (origin.try_exists().is_ok() && has_changed())) {
                continue;
            }
            let stale = copies.iter().filter(|it| it.starts_with(&format!("{stamp}-")));
            if stale.filter(|copy| !remove_unless_in_use(&self.models.join(copy))).count() == 0 {
                let _ = fs::remove_file(self.origins.join(stamp));
            }
        }
    }
}

/// Says whether it is gone. Each process that uses a copy holds a shared lock on it.
fn remove_unless_in_use(copy: &Path) -> bool {
    // NFS locks only a file that is open for writing.
    let file = File::options().read(true).write(true).open(copy);
    file.is_ok_and(|file| file.try_lock().is_ok() && fs::remove_file(copy).is_ok())
}
