//! The origin private file system as a place for data that fits neither the GPU nor wasm memory.
//!
//! Each spill has a folder, and holds a Web Lock of that name. So a folder whose lock is free is
//! left over from a tab that is gone, and is removed when the site next begins to spill.

use std::{
    borrow::Cow,
    cell::{Cell, OnceCell},
    ops::Range,
    rc::Rc,
    sync::Arc,
};

use coracle::{BoxFuture, ByteSource, Error, Result, Spill};
use js_sys::{Array, Math, Uint8Array};
use wasm_bindgen_futures::spawn_local;
use web_sys::Blob;

use crate::{
    BlobSource,
    js::{Thrown, describe},
    lock::Lock,
    opfs::Directory,
};

const PREFIX: &str = "coracle-spill-";
const NAME: &str = "the browser's storage";

/// A [`Spill`] in the origin private file system. Where there is none, as in Node, it keeps Blobs,
/// which are at least outside wasm memory.
#[derive(Default)]
pub struct OpfsSpill {
    folder: OnceCell<Option<Rc<Folder>>>,
    files: Cell<u32>,
}

struct Folder {
    name: String,
    directory: Directory,
    _lock: Lock,
}

/// It is removed once this is dropped.
struct Spilled {
    data: BlobSource,
    file: Option<(Rc<Folder>, String)>,
}

async fn remove_abandoned() -> Thrown<()> {
    let root = Directory::root().await?;
    for name in root.names().await?.iter().filter(|name| name.starts_with(PREFIX)) {
        if let Some(_lock) = Lock::try_acquire(name).await? {
            root.remove(name).await?;
        }
    }
    Ok(())
}

impl Folder {
    async fn create() -> Thrown<Rc<Self>> {
        let _ = remove_abandoned().await;
        let name = format!("{PREFIX}{}", (Math::random() * 9e15) as u64);
        let lock = Lock::acquire(&name, None).await?;
        Ok(Rc::new(Self {
            directory: Directory::root().await?.folder(&name).await?,
            name,
            _lock: lock,
        }))
    }
}

impl OpfsSpill {
    /// It leaves the storage alone until data spills, and then removes what closed tabs left behind.
    pub fn new() -> Self {
        Self::default()
    }

    async fn write(&self, bytes: Vec<u8>) -> Thrown<Spilled> {
        let blob = Blob::new_with_u8_array_sequence(&Array::of1(&Uint8Array::from(&bytes[..])))?;
        if self.folder.get().is_none() {
            let _ = self.folder.set(Folder::create().await.ok());
        }
        let name = self.files.replace(self.files.get().wrapping_add(1)).to_string();
        let file = self.folder.get().cloned().flatten().map(|folder| (folder, name));
        let mut spilled = Spilled { data: BlobSource::new(NAME, blob.clone()), file };
        if let Some((folder, name)) = &spilled.file {
            spilled.data = BlobSource::new(NAME, folder.directory.write(name, &blob).await?);
        }
        Ok(spilled)
    }
}

impl Spill for OpfsSpill {
    fn store(&self, bytes: Vec<u8>) -> BoxFuture<'_, Result<Arc<dyn ByteSource>>> {
        Box::pin(async move {
            let failure =
                |thrown| Error::file(NAME, format!("cannot spill to it ({})", describe(&thrown)));
            Ok(Arc::new(self.write(bytes).await.map_err(failure)?) as _)
        })
    }
}

impl ByteSource for Spilled {
    fn name(&self) -> &str {
        NAME
    }

    fn size(&self) -> u64 {
        self.data.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        self.data.read(range)
    }

    fn will_read(&self, range: Range<u64>) {
        self.data.will_read(range);
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        if let Some((folder, name)) = self.file.take() {
            spawn_local(async move { drop(folder.directory.remove(&name).await) });
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        let name = std::mem::take(&mut self.name);
        spawn_local(async move {
            if let Ok(root) = Directory::root().await {
                let _ = root.remove(&name).await;
            }
        });
    }
}
