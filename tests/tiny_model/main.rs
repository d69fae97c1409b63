//! Writes a recorded tiny model to a folder, for the examples and the browsers to run.

use std::{env, fs, path::PathBuf};

use coracle_tests::{harness::Outcome, tiny::Tiny};

fn main() -> Outcome {
    let name = env::args().nth(1).ok_or("name a model")?;
    let folder = PathBuf::from(env::args_os().nth(2).ok_or("name a folder")?);
    let written = Tiny::named(&name).write()?;
    fs::create_dir_all(&folder)?;
    for file in fs::read_dir(&written)? {
        let file = file?;
        fs::copy(file.path(), folder.join(file.file_name()))?;
    }
    Ok(())
}
