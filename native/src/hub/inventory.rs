//! Lists and removes the models in the cache.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use coracle::{Error, ErrorKind, Result, formats::Gguf};

use super::{Hub, cache::Repository, without_tag};
use crate::model::files_under;

/// No repository has folders within folders so deep.
const LEVELS: usize = 16;

/// A model in the hub's cache.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CachedModel {
    /// Such as `owner/name`.
    pub id: String,
    /// The commits that have files there.
    pub revisions: Vec<String>,
    /// What they take on the disk. A file that they share counts once.
    pub bytes: u64,
    /// Its folder.
    pub path: PathBuf,
}

fn paths_under(folder: &Path) -> impl Iterator<Item = PathBuf> {
    files_under(folder, LEVELS).into_iter().map(|it| folder.join(it))
}

fn bytes_under(folder: &Path) -> u64 {
    let files: BTreeSet<_> = paths_under(folder).filter_map(|it| it.canonicalize().ok()).collect();
    files.iter().filter_map(|it| fs::metadata(it).ok()).map(|it| it.len()).sum()
}

fn names_in(folder: &Path) -> BTreeSet<String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|it| it.file_name().into_string().ok())
        .collect()
}

/// Removes files of snapshots, and those of their blobs that no other file shows.
fn remove_files(repository: &Repository, files: &[PathBuf]) -> io::Result<()> {
    let blob_of =
        |file: &PathBuf| Some(fs::read_link(file).ok()?.file_name()?.to_str()?.to_owned());
    let mut blobs: BTreeSet<_> = files.iter().filter_map(blob_of).collect();
    files.iter().try_for_each(fs::remove_file)?;
    for kept in paths_under(&repository.root.join("snapshots")).filter_map(|it| blob_of(&it)) {
        blobs.remove(&kept);
    }
    blobs.iter().try_for_each(|it| fs::remove_file(repository.blob(it)))
}

fn remove_revision(repository: &Repository, commit: &str) -> io::Result<()> {
    let snapshot = repository.snapshot(commit);
    remove_files(repository, &paths_under(&snapshot).collect::<Vec<_>>())?;
    fs::remove_dir_all(snapshot)?;
    let names_it = |path: &PathBuf| fs::read_to_string(path).is_ok_and(|it| it.trim() == commit);
    paths_under(&repository.root.join("refs")).filter(names_it).try_for_each(fs::remove_file)
}

impl Hub {
    /// All models in the cache, with those that other programs have put there.
    pub fn cached(&self) -> Vec<CachedModel> {
        let Some(cache) = &self.settings.cache else { return Vec::new() };
        let model = |name: String| {
            let (id, path) = (name.strip_prefix("models--")?.replace("--", "/"), cache.join(&name));
            let revisions = names_in(&path.join("snapshots")).into_iter().collect();
            Some(CachedModel { id, revisions, bytes: bytes_under(&path), path })
        };
        names_in(cache).into_iter().filter_map(model).collect()
    }

    /// Removes a model from the cache, or only what `@revision` or `:tag` names. Gives the bytes that are freed.
    pub fn remove(&self, model: &str) -> Result<u64> {
        let (id, tag) = without_tag(model);
        let repository = self.repository(&id)?;
        let absent = || {
            Error::from(ErrorKind::Model(format!(
                "{model} is not cached; `coracle models` lists what is"
            )))
        };
        let (root, before) = (&repository.root, bytes_under(&repository.root));
        let (path, outcome) = match tag {
            _ if !root.is_dir() => return Err(absent()),
            Some(tag) => {
                let find = |it: PathBuf| {
                    Some(it.join(Gguf::choose(model, &files_under(&it, 2), Some(tag)).ok()?))
                };
                let first =
                    repository.candidates().into_iter().find_map(find).ok_or_else(absent)?;
                let parts =
                    Gguf::part_names(&first.to_string_lossy()).into_iter().map(PathBuf::from);
                (
                    first,
                    remove_files(&repository, &parts.filter(|it| it.exists()).collect::<Vec<_>>()),
                )
            }
            None if id.contains('@') => {
                let commit = repository.commit().ok_or_else(absent)?;
                (repository.snapshot(&commit), remove_revision(&repository, &commit))
            }
            None => (root.clone(), fs::remove_dir_all(root)),
        };
        outcome
            .map_err(|error| Error::file(path.display(), format!("cannot remove it ({error})")))?;
        if root.is_dir() && names_in(&root.join("snapshots")).is_empty() {
            fs::remove_dir_all(root).map_err(|error| Error::file(root.display(), error))?;
        }
        Ok(before.saturating_sub(bytes_under(root)))
    }
}
