//! Saving and loading by path.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use coracle::{
    Checkpoint, Device, Error, Result, Tensor,
    formats::{Npz, read_idx, read_npy, write_npy},
};

use crate::{MappedFile, Wait};

/// Writes a file so that its path always shows all of the old contents or all of the new, even after
/// a crash. It makes the folder if need be.
pub fn write_atomically(path: impl AsRef<Path>, bytes: &[u8]) -> Result<()> {
    static DRAFTS: AtomicU64 = AtomicU64::new(0);
    // Through a link, it is the file behind it that is replaced.
    let path = fs::canonicalize(&path).unwrap_or_else(|_| path.as_ref().into());
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let draft = folder.join(format!(
        ".coracle-{}-{}.incomplete",
        std::process::id(),
        DRAFTS.fetch_add(1, Ordering::Relaxed)
    ));
    let write = || -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut file = File::create(&draft)?;
        if let Ok(old) = fs::metadata(&path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(bytes)?;
        file.sync_all()?;
        fs::rename(&draft, &path)?;
        // This makes the new name last, where a folder can be synced at all.
        let _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().map_err(|error| {
        let _ = fs::remove_file(&draft);
        Error::file(
            path.display(),
            format!("cannot write it ({error}); what was there is unchanged"),
        )
    })
}

/// Saves a checkpoint atomically.
pub fn save_checkpoint(path: impl AsRef<Path>, checkpoint: &Checkpoint) -> Result<()> {
    write_atomically(path, &checkpoint.to_bytes().wait()?)
}

/// Opens a checkpoint, or any safetensors file with a state dict. It is mapped, so it must not be
/// changed in place while its tensors are in use; [`save_checkpoint`] may replace it.
pub fn load_checkpoint(path: impl AsRef<Path>, device: &Device) -> Result<Checkpoint> {
    Checkpoint::open(Arc::new(MappedFile::open(path)?), device).wait()
}

/// Saves an .npy file atomically.
pub fn save_npy(path: impl AsRef<Path>, tensor: &Tensor) -> Result<()> {
    write_atomically(path, &write_npy(tensor).wait()?)
}

/// See [`read_npy`].
pub fn load_npy(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    read_npy(&MappedFile::open(path)?, device).wait()
}

/// See [`Npz`].
pub fn load_npz(path: impl AsRef<Path>, device: &Device) -> Result<Npz> {
    Npz::read(&MappedFile::open(path)?, device).wait()
}

/// See [`read_idx`].
pub fn load_idx(path: impl AsRef<Path>, device: &Device) -> Result<Tensor> {
    read_idx(&MappedFile::open(path)?, device).wait()
}
