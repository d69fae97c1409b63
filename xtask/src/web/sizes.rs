//! What a visitor downloads.

use std::{fs, io::Write, path::Path};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};

use super::PACKAGE;

/// What a visitor uses, the module that they load, and the most bytes that it may take with the scripts.
const ENTRIES: [(&str, &str, usize); 4] = [
    ("tensors on the GPU", "gpu", 334_000),
    ("tensors on the CPU", "cpu", 285_000),
    ("graphs and tensors", "graphs", 470_000),
    ("models and tensors", "models", 1_200_000),
];

fn gzipped(file: &Path) -> Result<usize> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&fs::read(file)?)?;
    Ok(encoder.finish()?.len())
}

/// Prints them too.
pub fn check_sizes() -> Result<()> {
    let mut all_fit = true;
    for (name, module, limit) in ENTRIES {
        let [mut js, mut wasm] = [0; 2];
        for file in fs::read_dir(PACKAGE)?.flatten().map(|it| it.path()) {
            let is_module = |name: &str| file.file_stem() == Some(name.as_ref());
            match file.extension().and_then(|it| it.to_str()) {
                _ if ENTRIES.iter().any(|it| it.1 != module && is_module(it.1)) => {}
                Some("js") => js += gzipped(&file)?,
                Some("wasm") => wasm += gzipped(&file)?,
                _ => {}
            }
        }
        println!(
            "{name}, gzipped: {wasm} bytes of wasm + {js} of JS = {} (at most {limit})",
            wasm + js
        );
        all_fit &= wasm + js <= limit;
    }
    ensure!(all_fit, "the npm package is too large");
    Ok(())
}
