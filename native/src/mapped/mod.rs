//! Files that are mapped into memory, and that other programs may change meanwhile.

#[cfg(unix)]
mod bus_errors;
mod watch;

use std::{
    borrow::Cow,
    fs::File,
    io::{self, ErrorKind},
    ops::Range,
    path::Path,
    sync::Arc,
};

use coracle::{BoxFuture, ByteSource, Error, Result};
use memmap2::Mmap;

use self::watch::Watch;
use crate::read_ahead;

/// When one byte is touched, the system reads about so many around it.
const READ_AROUND: usize = 64 << 10;

/// A file that is mapped into memory. The system reads it in as it is touched, and can drop it
/// again, so it may be larger than the host's memory.
///
/// If the file is removed, or replaced by a rename, this keeps the old data. If it is truncated or
/// written to, all work that reads it from then on fails, with an error that names it. For that,
/// the first one on Unix installs a handler of `SIGBUS`, which passes other faults on.
#[derive(Debug)]
pub struct MappedFile {
    name: String,
    pages: Arc<Pages>,
    watch: Watch,
}

#[derive(Debug)]
struct Pages {
    /// It comes before the map, so that it is dropped first.
    #[cfg(unix)]
    guard: bus_errors::Guard,
    map: Mmap,
}

impl MappedFile {
    /// Maps a whole file for reading.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_with(path.as_ref(), false)
    }

    /// With `locks` it holds a shared lock, by which other processes can tell that it is in use.
    pub(crate) fn open_with(path: &Path, locks: bool) -> Result<Self> {
        let open = || -> io::Result<Self> {
            let file = File::open(path)?;
            if file.metadata()?.is_dir() {
                return Err(ErrorKind::IsADirectory.into());
            }
            if locks {
                // Where there are no locks, nobody takes the file for unused either.
                let _ = file.try_lock_shared();
            }
            let watch = Watch::start(&file, path, locks)?;
            // SAFETY: it is only read, as plain bytes. No portable call keeps others from changing
            // the file, so `check_unchanged` tells when they did, and the guard survives a cut.
            let map = unsafe { Mmap::map(&file) }?;
            Ok(Self {
                name: path.display().to_string(),
                pages: Arc::new(Pages {
                    #[cfg(unix)]
                    guard: bus_errors::Guard::new(&map),
                    map,
                }),
                watch,
            })
        };
        open().map_err(|error| Error::file(path.display(), error))
    }
}

impl ByteSource for MappedFile {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.pages.map.len() as u64
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        let bytes = self.pages.map.get(range.start as usize..range.end as usize);
        let bytes =
            bytes.ok_or_else(|| Error::file(&self.name, format!("it has no bytes {range:?}")));
        Box::pin(std::future::ready(self.check_unchanged().and(bytes).map(Cow::Borrowed)))
    }

    fn will_read(&self, range: Range<u64>) {
        let pages = Arc::downgrade(&self.pages);
        read_ahead::start(move || {
            let Some(pages) = pages.upgrade() else { return };
            let bytes = pages.map.get(range.start as usize..range.end as usize).unwrap_or_default();
            bytes.iter().step_by(READ_AROUND).for_each(|&it| _ = std::hint::black_box(it));
        });
    }

    fn mapped(&self) -> Option<&[u8]> {
        Some(&self.pages.map)
    }

    fn check_unchanged(&self) -> Result<()> {
        let problem = match self.watch.has_changed() {
            Ok(true) => "the file was changed while it was in use; load it again, and next time \
                         write the new file under another name and rename it"
                .into(),
            Err(error) => format!("the file can no longer be read ({error}); load it again"),
            #[cfg(unix)]
            Ok(false) if self.pages.guard.has_faulted() => {
                "a part of the file could not be read; check its disk, and load it again".into()
            }
            Ok(false) => return Ok(()),
        };
        Err(Error::file(&self.name, problem))
    }
}
