//! Folders on disk.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};

use crate::MappedFile;

/// It marks the folder of blobs that all models in Hugging Face's cache share.
const SHARED_BLOBS_MARK: &str = "blobs/.huggingface-shared-blobs";

/// A folder whose files are mapped when opened.
#[derive(Clone, Debug)]
pub struct Folder {
    name: String,
    path: PathBuf,
    locks_files: bool,
}

impl Folder {
    /// It touches nothing until a file is opened.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { name: path.display().to_string(), path, locks_files: false }
    }

    /// One whose files have a shared lock while they are in use.
    #[cfg(feature = "models")]
    pub(crate) fn locking(path: impl Into<PathBuf>) -> Self {
        Self { locks_files: true, ..Self::new(path) }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

/// The folders that links may lead into, for the files that `file` names.
fn homes_of(file: &Path) -> Vec<PathBuf> {
    let folder = file.parent().and_then(|it| it.canonicalize().ok());
    let folder_of_target = file.canonicalize().ok().and_then(|it| Some(it.parent()?.to_owned()));
    let own: Vec<PathBuf> = folder.into_iter().chain(folder_of_target).collect();
    // The hub's cache is made of links: to a model's blobs, and from there to shared ones.
    let has_blobs = |folder: &&Path| {
        let is_model =
            folder.file_name().is_some_and(|it| it.to_string_lossy().starts_with("models--"));
        is_model || folder.join(SHARED_BLOBS_MARK).is_file()
    };
    let blobs =
        own.iter().flat_map(|it| it.ancestors()).filter(has_blobs).map(|it| it.join("blobs"));
    blobs.chain(own.iter().cloned()).collect()
}

impl Files for Folder {
    fn name(&self) -> &str {
        &self.name
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async move {
            let path = self.path.join(file);
            if !path.try_exists().map_err(|error| Error::file(path.display(), error))? {
                return Ok(None);
            }
            Ok(Some(Arc::new(MappedFile::open_with(&path, self.locks_files)?) as _))
        })
    }

    fn open_named_in<'a>(
        &'a self,
        file: &'a str,
        other: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        let path = self.path.join(file);
        let homes = homes_of(&Path::new(".").join(&self.path).join(other));
        let is_away = |target: &PathBuf| !homes.iter().any(|it| target.starts_with(it));
        let Some(target) = path.canonicalize().ok().filter(is_away) else { return self.open(file) };
        let problem = format!(
            "it links to {}, which is not within the model's folder; copy it",
            target.display()
        );
        Box::pin(std::future::ready(Err(Error::file(path.display(), problem))))
    }
}
