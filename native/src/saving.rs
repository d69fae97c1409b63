//! Saving and loading by path.

use std::{
    fs::{self, DirEntry, File},
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use coracle::{
    ByteSource, Checkpoint, Device, Error, Result, Tensor,
    formats::{Npz, Sink, read_idx, read_npy, write_npy},
};

use crate::{MappedFile, Wait, replace::replace};

/// Writes a file so that its path always shows all of the old contents or all of the new, even after
/// a crash. It makes the folder if need be.
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    write_atomically_with(path, |sink| sink(bytes))
}

/// [`write_atomically`] for contents that come piece by piece.
pub fn write_atomically_with(
    path: impl AsRef<Path>,
    contents: impl FnOnce(&mut Sink<'_>) -> Result<()>,
) -> Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    // Through a link, it is the file behind it that is replaced.
    let path = fs::canonicalize(&path).unwrap_or_else(|_| path.as_ref().into());
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = folder.join(format!(
        ".coracle-{}-{}.incomplete",
        std::process::id(),
        DRAFTS.fetch_add(1, Ordering::Relaxed)
    ));
    let failure = |error: io::Error| {
        Error::file(
            path.display(),
            format!("cannot write it ({error}); what was there is unchanged"),
        )
    };
    let write = || {
        remove_abandoned_drafts(folder);
        let mut file =
            fs::create_dir_all(folder).and_then(|()| File::create(&draft)).map_err(failure)?;
        let _ = file.try_lock();
        if let Ok(old) = fs::metadata(&path) {
            file.set_permissions(old.permissions()).map_err(failure)?;
        }
        contents(&mut |bytes| file.write_all(bytes).map_err(failure))?;
        file.sync_all().and_then(|()| replace(&draft, &path)).map_err(failure)?;
        // This makes the new name last, where a folder can be synced at all.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().inspect_err(|_| drop(fs::remove_file(&draft)))
}

pub(crate) fn drafts(folder: &Path) -> impl Iterator<Item = DirEntry> {
    let is_draft = |name: &str| name.starts_with(".coracle-") && name.ends_with(".incomplete");
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter(move |it| it.file_name().to_str().is_some_and(is_draft))
}

/// The bytes that writers which were killed left in a folder. The next save there removes them.
#[doc(hidden)]
pub fn draft_bytes(folder: &Path) -> u64 {
    drafts(folder).filter_map(|it| Some(it.metadata().ok()?.len())).sum()
}

/// Those of writers that were killed. A live one locks its draft before it writes to it.
fn remove_abandoned_drafts(folder: &Path) {
    for entry in drafts(folder) {
        if entry.metadata().is_ok_and(|it| it.is_file() && it.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Saves a checkpoint atomically.
pub fn save_checkpoint(path: impl AsRef<Path>, checkpoint: &Checkpoint) -> Result<()> {
    write_atomically_with(path, |sink| checkpoint.write(sink).wait())
}

/// Opens a checkpoint, or any safetensors file with a state dict. It is a [`MappedFile`], so its
/// tensors fail once it is changed in place; [`save_checkpoint`] may replace it.
pub fn load_checkpoint(path: impl AsRef<Path>, device: &Device) -> Result<Checkpoint> {
    Checkpoint::open(Arc::new(MappedFile::open(path)?), device).wait()
}

/// Saves an .npy file atomically.
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    write_atomically(path, &write_npy(tensor).wait()?)
}

/// What was copied from a file that changed meanwhile is discarded.
fn read_whole<T>(path: impl AsRef<Path>, read: impl FnOnce(&MappedFile) -> Result<T>) -> Result<T> {
    let file = MappedFile::open(path)?;
    let outcome = read(&file);
    file.check_unchanged().and(outcome)
}

/// See [`read_npy`].
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    read_whole(path, |file| read_npy(file, device).wait())
}

/// See [`Npz`].
pub fn load_npz(path: impl AsRef<Path>, device: &Device) -> Result<Npz> {
    read_whole(path, |file| Npz::read(file, device).wait())
}

/// See [`read_idx`].
pub fn load_idx(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    read_whole(path, |file| read_idx(file, device).wait())
}
