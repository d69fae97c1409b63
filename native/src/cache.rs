//! The folder for what can be made again: tuned kernels, compiled pipelines and quantised models.

use std::{
    fs,
    path::{Path, PathBuf},
};

use coracle::KernelCache;

use crate::{
    places::{path_variable, user_caches},
    write_atomically,
};

/// coracle's own cache. Any of it may be deleted at any time.
#[derive(Clone, Debug)]
pub struct CacheFolder(PathBuf);

impl CacheFolder {
    /// It is made when something is first stored.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    /// `CORACLE_CACHE`, or else `coracle` in `XDG_CACHE_HOME` or in the system's folder for caches:
    /// `~/.cache`, `~/Library/Caches` or `%LOCALAPPDATA%`. It is `None` for a user with no home.
    pub fn from_env() -> Option<Self> {
        path_variable("CORACLE_CACHE").or_else(|| Some(user_caches()?.join("coracle"))).map(Self)
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.0
    }
}

impl KernelCache for CacheFolder {
    fn load(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.0.join("kernels").join(name)).ok()
    }

    fn store(&self, name: &str, bytes: &[u8]) {
        if self.load(name).as_deref() != Some(bytes)
            && let Err(error) = write_atomically(self.0.join("kernels").join(name), bytes)
        {
            tracing::debug!("the kernels are not cached: {error}");
        }
    }
}
