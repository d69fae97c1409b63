//! A file for the data that fits neither the GPU nor the host.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    env,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use coracle::{BoxFuture, ByteSource, Error, Result, Spill};

use crate::sync::lock;

const BLOCK: u64 = 4096;

/// A [`Spill`] in one file that has no name, so no other user can open it, and the system removes it
/// however the process ends.
#[derive(Default)]
pub struct SpillFile(Mutex<Option<Arc<Store>>>);

struct Store {
    folder: PathBuf,
    name: String,
    space: Mutex<Space>,
}

struct Space {
    file: File,
    len: u64,
    /// The lengths of the holes before `len`, by their starts. No two touch.
    holes: BTreeMap<u64, u64>,
}

/// Bytes in the file, whose place is free again once this is dropped.
struct Extent {
    store: Arc<Store>,
    start: u64,
    len: u64,
}

impl SpillFile {
    /// One that is made when it is first needed, in the first of these folders that is on a disk: the
    /// temporary folder, `/var/tmp`, the home folder and the current one.
    pub fn new() -> Self {
        Self::default()
    }

    /// One that is made at once in a folder, which is itself made if need be.
    pub fn in_folder(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let store = fs::create_dir_all(folder).and_then(|()| Store::create(folder));
        let failure =
            |error| Error::file(folder.display(), format!("cannot spill there ({error})"));
        Ok(Self(Mutex::new(Some(store.map_err(failure)?))))
    }

    /// The folder that it is in. That makes it, if it was not needed yet.
    pub fn folder(&self) -> Result<PathBuf> {
        Ok(self.open()?.folder.clone())
    }

    fn open(&self) -> Result<Arc<Store>> {
        let mut store = lock(&self.0);
        if store.is_none() {
            let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
            let folders =
                [Some(env::temp_dir()), Some("/var/tmp".into()), env::home_dir(), Some(".".into())];
            *store = (folders.into_iter().flatten().filter_map(|it| it.canonicalize().ok()))
                .filter(|folder| !is_in_memory(folder, &mounts))
                .find_map(|folder| Store::create(&folder).ok());
        }
        let problem = "no usual folder is both on a disk and writable; name one";
        store.clone().ok_or_else(|| Error::file("the spill file", problem))
    }
}

/// By Linux's table of mounts, in which later ones hide earlier ones.
fn is_in_memory(folder: &Path, mounts: &str) -> bool {
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.next()?, fields.next()?.replace("\\040", " "), fields.next()?))
    });
    let own = mounts.filter(|(_, place, _)| folder.starts_with(place)).max_by_key(|it| it.1.len());
    own.is_some_and(|(device, _, kind)| {
        ["tmpfs", "ramfs", "devtmpfs"].contains(&kind) || device.starts_with("/dev/zram")
    })
}

impl Store {
    fn create(folder: &Path) -> io::Result<Arc<Self>> {
        let file = tempfile::tempfile_in(folder)?;
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600));
        let space = Mutex::new(Space { file, len: 0, holes: BTreeMap::new() });
        Ok(Arc::new(Self {
            name: format!("the spill file in {}", folder.display()),
            folder: folder.into(),
            space,
        }))
    }
}

impl Space {
    fn take(&mut self, len: u64) -> u64 {
        let Some((&start, &room)) = self.holes.iter().find(|(_, room)| **room >= len) else {
            self.len += len;
            return self.len - len;
        };
        self.holes.remove(&start);
        self.holes.extend((room > len).then_some((start + len, room - len)));
        start
    }

    fn give_back(&mut self, mut start: u64, len: u64) {
        let end = start + len + self.holes.remove(&(start + len)).unwrap_or(0);
        if let Some((&before, _)) =
            self.holes.range(..start).next_back().filter(|(at, len)| *at + *len == start)
        {
            self.holes.remove(&before);
            start = before;
        }
        if end < self.len {
            self.holes.insert(start, end - start);
        } else {
            self.len = start;
            let _ = self.file.set_len(start);
        }
    }
}

impl Spill for SpillFile {
    fn store(&self, bytes: Vec<u8>) -> BoxFuture<'_, Result<Arc<dyn ByteSource>>> {
        Box::pin(async move {
            let (store, len) = (self.open()?, bytes.len() as u64);
            let start = lock(&store.space).take(len.next_multiple_of(BLOCK));
            let extent = Extent { store, start, len };
            extent.at(0, |file| file.write_all(&bytes)).map_err(|error| {
                let problem = format!(
                    "cannot write to it ({error}); free some space, or spill to another folder"
                );
                Error::file(extent.name(), problem)
            })?;
            Ok(Arc::new(extent) as _)
        })
    }
}

impl Extent {
    fn at(&self, offset: u64, work: impl FnOnce(&mut File) -> io::Result<()>) -> io::Result<()> {
        let file = &mut lock(&self.store.space).file;
        file.seek(SeekFrom::Start(self.start + offset))?;
        work(file)
    }
}

impl ByteSource for Extent {
    fn name(&self) -> &str {
        &self.store.name
    }

    fn size(&self) -> u64 {
        self.len
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let outcome = self.at(range.start, |file| file.read_exact(&mut bytes));
        let outcome =
            outcome.map(|()| Cow::Owned(bytes)).map_err(|error| Error::file(self.name(), error));
        Box::pin(std::future::ready(outcome))
    }

    #[cfg(target_os = "linux")]
    fn will_read(&self, range: Range<u64>) {
        use std::os::fd::AsRawFd;

        /// The system reads at most about so much for one piece of advice.
        const PIECE: u64 = 128 << 10;
        let (store, start) = (Arc::downgrade(&self.store), self.start);
        crate::read_ahead::start(move || {
            let Some(store) = store.upgrade() else { return };
            let file = lock(&store.space).file.as_raw_fd();
            for at in range.step_by(PIECE as usize) {
                // SAFETY: the store keeps the file open, and advice changes no data.
                unsafe {
                    libc::posix_fadvise(
                        file,
                        (start + at) as _,
                        PIECE as _,
                        libc::POSIX_FADV_WILLNEED,
                    )
                };
            }
        });
    }
}

impl Drop for Extent {
    fn drop(&mut self) {
        lock(&self.store.space).give_back(self.start, self.len.next_multiple_of(BLOCK));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Wait;

    #[test]
    fn folders_in_memory_are_told_from_those_on_a_disk() {
        let mounts = "/dev/sda1 / ext4 rw\ntmpfs /tmp tmpfs rw\n/dev/sdb /tmp/my\\040disk xfs rw\n\
                      /dev/sdc /over ext4 rw\nnone /over ramfs rw\n/dev/zram1 /z ext4 rw\n";
        let folders = ["/tmp", "/tmp/a", "/over", "/z", "/tmp/my disk/a", "/tmp2", "/var/tmp"];
        let found = folders.map(|folder| is_in_memory(folder.as_ref(), mounts));
        assert_eq!(found, [true, true, true, true, false, false, false]);
    }

    #[test]
    fn space_is_reused_and_given_back() {
        let folder = tempfile::tempdir().unwrap();
        let (spill, mut held) = (SpillFile::in_folder(folder.path()).unwrap(), Vec::new());
        let size = || lock(&spill.open().unwrap().space).file.metadata().unwrap().len();
        for round in 0..500 {
            let bytes = vec![round as u8; 1 + round * 7919 % 30_000];
            held.push((spill.store(bytes.clone()).wait().unwrap(), bytes));
            if held.len() > 10 {
                let (source, bytes) = held.swap_remove(round * 31 % 11);
                assert_eq!(source.read(0..source.size()).wait().unwrap(), bytes);
            }
            assert!(size() < 20 * 32_768);
        }
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        held.clear();
        assert_eq!(size(), 0);
    }
}
