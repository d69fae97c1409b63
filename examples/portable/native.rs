//! The checkpoint is a file, which is made if it is not there.

use std::{env, path::PathBuf, sync::Arc};

use coracle::{ByteSource, Result};
use coracle_native::{MappedFile, Wait, native_options, write_atomically};

use crate::training::train;

pub fn start() -> Result<()> {
    let path = PathBuf::from(env::args_os().nth(1).unwrap_or("portable.safetensors".into()));
    let options = native_options(env::args().nth(2).as_deref().unwrap_or("auto").parse()?);
    let file = path.exists().then(|| MappedFile::open(&path)).transpose()?;
    let saved = file.map(|it| Arc::new(it) as Arc<dyn ByteSource>);
    write_atomically(&path, &train(options, saved, |line| println!("{line}")).wait()?)
}
