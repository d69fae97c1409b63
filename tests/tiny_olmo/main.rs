//! Writes a tiny OLMo 2 to the folder that it is given, for `examples/olmo` to run.

use std::{env, fs, path::PathBuf};

use coracle_tests::{harness::Outcome, tiny::Tiny};

fn main() -> Outcome {
    let folder = PathBuf::from(env::args_os().nth(1).ok_or("name a folder")?);
    let written = Tiny::olmo().write()?;
    fs::create_dir_all(&folder)?;
    for file in fs::read_dir(&written)? {
        let file = file?;
        fs::copy(file.path(), folder.join(file.file_name()))?;
    }
    Ok(())
}
