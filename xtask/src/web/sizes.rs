//! What a visitor downloads.

use std::{fs, io::Write, path::Path};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};

use super::PACKAGE;

/// What a visitor uses, the files that they do not load, and the most bytes that the rest may take.
const ENTRIES: [(&str, &[&str], usize); 3] = [
    ("tensors on the GPU", &["models.js", "models.wasm", "cpu.wasm"], 334_000),
    ("tensors on the CPU", &["models.js", "models.wasm", "gpu.wasm"], 285_000),
    ("models and tensors", &["cpu.wasm", "gpu.wasm"], 1_200_000),
];

fn gzipped(file: &Path) -> Result<usize> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&fs::read(file)?)?;
    Ok(encoder.finish()?.len())
}

/// Prints them too.
pub fn check_sizes() -> Result<()> {
    let mut all_fit = true;
    for (name, left_out, limit) in ENTRIES {
        let [mut js, mut wasm] = [0; 2];
        for file in fs::read_dir(PACKAGE)?.flatten().map(|it| it.path()) {
            match file.extension().and_then(|it| it.to_str()) {
                _ if left_out.iter().any(|it| file.ends_with(it)) => {}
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
