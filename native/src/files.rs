//! Files and folders on disk.

use std::{
    borrow::Cow,
    fs::File,
    io::ErrorKind,
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use coracle::{BoxFuture, ByteSource, Error, Result, formats::Files};
use memmap2::Mmap;

/// A file that is mapped into memory. The system reads it in as it is touched, and can drop it
/// again, so it may be larger than the host's memory.
///
/// The file must not be changed or truncated while it is mapped. Replacing it by a rename is fine.
#[derive(Debug)]
pub struct MappedFile {
    name: String,
    map: Mmap,
}

impl MappedFile {
    /// Maps a whole file for reading.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let name = path.as_ref().display().to_string();
        let map = File::open(&path).and_then(|file| {
            if file.metadata()?.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            // SAFETY: it is only read, and the type's description asks that nobody changes the
            // file. No portable call can enforce that.
            unsafe { Mmap::map(&file) }
        });
        Ok(Self { map: map.map_err(|error| Error::file(&name, error))?, name })
    }
}

impl ByteSource for MappedFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.map.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        let bytes = self.map.get(range.start as usize..range.end as usize);
        let bytes =
            bytes.ok_or_else(|| Error::file(&self.name, format!("it has no bytes {range:?}")));
        Box::pin(std::future::ready(bytes.map(Cow::Borrowed)))
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(&self.map)
    }
}

/// A folder whose files are mapped when opened.
#[derive(Clone, Debug)]
pub struct Folder {
    name: String,
    path: PathBuf,
}

impl Folder {
    /// It touches nothing until a file is opened.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let path = path.into();
        Self { name: path.display().to_string(), path }
    }

    /// Where it is.
    pub fn path(&self) -> &Path {
        &self.path
    }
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
            Ok(Some(Arc::new(MappedFile::open(path)?) as _))
        })
    }

    fn open_named_in<'a>(
        &'a self,
        file: &'a str,
        other: &'a str,
    ) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        let (path, other) = (self.path.join(file), Path::new(".").join(&self.path).join(other));
        let real = |it: &Path| it.canonicalize().ok();
        // The hub's cache is made of links, into one folder that has all of a model's files.
        let homes =
            [other.parent().and_then(real), real(&other).and_then(|it| Some(it.parent()?.into()))];
        let is_away = |target: &PathBuf| !homes.iter().flatten().any(|it| target.starts_with(it));
        let Some(target) = real(&path).filter(is_away) else { return self.open(file) };
        let problem = format!(
            "it links to {}, which is not within the model's folder; copy it",
            target.display()
        );
        Box::pin(std::future::ready(Err(Error::file(path.display(), problem))))
    }
}
