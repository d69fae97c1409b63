//! The layout of one model in the Hugging Face cache:
//!
//! ```text
//! models--owner--name/
//!     refs/main                   the commit that the branch points to
//!     blobs/<etag>                a file's contents
//!     snapshots/<commit>/<file>   a link to a blob
//!     .no_exist/<commit>/<file>   an empty mark: the commit has no such file
//! .locks/models--owner--name/<etag>.lock
//! ```

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use coracle::{Error, Result};

use crate::replace::replace;

pub(super) struct Repository {
    pub id: String,
    root: PathBuf,
    locks: PathBuf,
}

/// Whether a commit or an etag, which come from a server or a file, is safe as a file's name.
pub(super) fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

/// Runs a file operation on `path`, after making its folder.
pub(super) fn write_at<T>(
    path: &Path,
    operation: impl FnOnce(&Path) -> io::Result<T>,
) -> Result<T> {
    let outcome = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| operation(path));
    outcome.map_err(|error| {
        let remedy = "free some space, or point HF_HOME at a folder that you can write";
        Error::file(path.display(), format!("cannot write to the model cache ({error}); {remedy}"))
    })
}

impl Repository {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { id: id.into(), root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn main(&self) -> Option<String> {
        let commit = fs::read_to_string(self.root.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| is_plain(commit))
    }

    pub fn set_main(&self, commit: &str) -> Result<()> {
        if self.main().as_deref() == Some(commit) {
            return Ok(());
        }
        let _lock = self.lock("main")?;
        let draft = self.locks.join("main.incomplete");
        write_at(&self.root.join("refs/main"), |path| {
            fs::write(&draft, commit).and_then(|()| replace(&draft, path))
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// That of the main branch comes first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(self.root.join("snapshots")).into_iter().flatten().flatten();
        self.main()
            .map(|it| self.snapshot(&it))
            .into_iter()
            .chain(all.map(|it| it.path()))
            .collect()
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.root.join("blobs").join(name)
    }

    fn absence(&self, commit: &str, file: &str) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(file)
    }

    pub fn is_absent(&self, commit: &str, file: &str) -> bool {
        self.absence(commit, file).exists()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) -> Result<()> {
        write_at(&self.absence(commit, file), |path| fs::write(path, ""))
    }

    /// Keeps other processes away from a blob until the returned file is dropped.
    pub fn lock(&self, name: &str) -> Result<File> {
        let file = write_at(&self.locks.join(format!("{name}.lock")), |path| File::create(path))?;
        // Some network file systems have no locks. The hash still catches a clash there.
        if let Err(error) = file.lock() {
            tracing::debug!("cannot lock the model cache: {error}");
        }
        Ok(file)
    }

    /// Makes a snapshot's file show a blob.
    pub fn link(&self, commit: &str, file: &str, etag: &str) -> Result<()> {
        write_at(&self.snapshot(commit).join(file), |path| {
            let _ = fs::remove_file(path);
            #[cfg(unix)]
            {
                let up = "../".repeat(1 + file.split('/').count());
                if std::os::unix::fs::symlink(format!("{up}blobs/{etag}"), path).is_ok() {
                    return Ok(());
                }
            }
            // Where links are not allowed, the snapshot holds the file itself.
            replace(&self.blob(etag), path)
        })
    }
}
