//! The layout of one model in the Hugging Face cache:
//!
//! ```text
//! models--owner--name/
//!     refs/<name>                 the commit that a branch or a tag points to
//!     blobs/<etag>                a file's contents, or a link to a blob that models share
//!     snapshots/<commit>/<file>   a link to a blob
//!     .no_exist/<commit>/<file>   an empty mark: the commit has no such file
//!     trees/<commit>.json         all files of the commit, as huggingface_hub lists them
//!     .coracle/<commit>.json      their names, as coracle lists them
//! .locks/models--owner--name/<etag>.lock
//! ```

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use coracle::{Error, Result};
use serde_json::{Value, json};

use crate::{replace::replace, write_atomically};

/// By this, backup programs pass a folder over.
const CACHE_TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55\n";

pub(super) const MAIN: &str = "main";

pub(super) struct Repository {
    pub id: String,
    /// A branch, a tag or a commit.
    pub revision: String,
    pub root: PathBuf,
    locks: PathBuf,
    makes_links: bool,
}

/// Whether a commit or an etag, which come from a server or a file, is safe as a file's name.
pub(super) fn is_plain(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}

/// Whether a revision looks like a commit's hash, or the start of one.
pub(super) fn is_hash(revision: &str) -> bool {
    revision.len() >= 7 && revision.chars().all(|c| c.is_ascii_hexdigit())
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
    pub fn new(cache: &Path, (id, revision): (&str, &str), makes_links: bool) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        let (root, locks) = (cache.join(&name), cache.join(".locks").join(name));
        Self { id: id.into(), revision: revision.into(), root, locks, makes_links }
    }

    fn reference(&self) -> PathBuf {
        self.root.join("refs").join(&self.revision)
    }

    /// What the revision stands for, as far as the cache knows. It may be the start of a commit's hash.
    pub fn commit(&self) -> Option<String> {
        let Ok(commit) = fs::read_to_string(self.reference()) else {
            let cached = fs::read_dir(self.root.join("snapshots")).ok()?.flatten();
            let mut commits = cached.filter_map(|it| it.file_name().into_string().ok());
            return commits.find(|it| is_hash(&self.revision) && it.starts_with(&self.revision));
        };
        Some(commit.trim().to_owned()).filter(|commit| is_plain(commit))
    }

    pub fn set_commit(&self, commit: &str) -> Result<()> {
        if self.commit().as_deref() == Some(commit) {
            return Ok(());
        }
        let _lock = self.lock("main")?;
        let draft = self.locks.join("main.incomplete");
        write_at(&self.reference(), |path| {
            fs::write(&draft, commit).and_then(|()| replace(&draft, path))
        })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    /// Other programs take a model that has blobs and no snapshot for corrupt.
    pub fn prepare(&self, commit: &str) -> Result<()> {
        write_at(&self.snapshot(commit), |path| fs::create_dir_all(path))?;
        let tag = self.root.with_file_name("CACHEDIR.TAG");
        if !tag.exists() {
            let _ = fs::write(tag, CACHE_TAG);
        }
        Ok(())
    }

    /// That of the revision comes first.
    pub fn snapshots(&self) -> Vec<PathBuf> {
        let all = fs::read_dir(self.root.join("snapshots")).into_iter().flatten().flatten();
        self.commit()
            .map(|it| self.snapshot(&it))
            .into_iter()
            .chain(all.map(|it| it.path()))
            .collect()
    }

    /// The snapshots whose files will do. Any does, unless a revision is pinned.
    pub fn candidates(&self) -> Vec<PathBuf> {
        if self.revision == MAIN {
            self.snapshots()
        } else {
            self.commit().iter().map(|it| self.snapshot(it)).collect()
        }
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

    /// Every program that shares the cache believes a mark, so only the hub's own word earns one.
    pub fn mark_absent(&self, commit: &str, file: &str) {
        if let Err(error) = write_at(&self.absence(commit, file), |path| fs::write(path, "")) {
            tracing::debug!("the absence of a file is not kept: {error}");
        }
    }

    /// For a mark that has proved false.
    pub fn unmark(&self, commit: &str, file: &str) {
        let _ = fs::remove_file(self.absence(commit, file));
    }

    fn own_listing(&self, commit: &str) -> PathBuf {
        self.root.join(".coracle").join(format!("{commit}.json"))
    }

    /// The names of all files of a commit, if any program has recorded them.
    pub fn listing(&self, commit: &str) -> Option<BTreeSet<String>> {
        let read = |path: PathBuf| {
            let json: Value = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
            let files = json["files"].as_object().filter(|_| json["format_version"] == 1)?;
            Some(files.keys().cloned().collect())
        };
        read(self.own_listing(commit))
            .or_else(|| read(self.root.join("trees").join(format!("{commit}.json"))))
    }

    /// It goes beside huggingface_hub's, which needs sizes and hashes that a mirror may not tell.
    pub fn record_listing(&self, commit: &str, files: &BTreeSet<String>) {
        let files: Value = files.iter().map(|name| (name, json!({}))).collect();
        let text = json!({ "format_version": 1, "files": files }).to_string();
        if let Err(error) = write_atomically(self.own_listing(commit), text.as_bytes()) {
            tracing::debug!("the list of files is not kept: {error}");
        }
    }

    /// Keeps other processes away from a blob until the returned file is dropped.
    pub fn lock(&self, name: &str) -> Result<File> {
        // Another user's file can be locked without being written.
        let open =
            |path: &Path| File::create(path).or_else(|error| File::open(path).or(Err(error)));
        let file = write_at(&self.locks.join(format!("{name}.lock")), open)?;
        // huggingface_hub must write to it, also for the others of a group that shares the cache.
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
        // Some network file systems have no locks. The hash still catches a clash there.
        if let Err(error) = file.lock() {
            tracing::debug!("cannot lock the model cache: {error}");
        }
        Ok(file)
    }

    /// Makes a snapshot's file show a blob. One that `is_new` has no other links yet.
    pub fn link(&self, commit: &str, file: &str, etag: &str, is_new: bool) -> Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let up = std::iter::repeat_n("..", 1 + file.split('/').count());
        let target: PathBuf = up.chain(["blobs", etag]).collect();
        write_at(&self.snapshot(commit).join(file), |path| {
            if fs::read_link(path).is_ok_and(|it| it == target) {
                return Ok(());
            }
            let _ = fs::remove_file(path);
            if self.makes_links && symlink(&target, path).is_ok() {
                return Ok(());
            }
            // Where links are not allowed, the snapshot holds the file itself.
            if is_new {
                return replace(&self.blob(etag), path);
            }
            let draft = self.blob(&format!("{etag}.incomplete"));
            fs::copy(self.blob(etag), &draft).and_then(|_| replace(&draft, path))
        })
    }
}
