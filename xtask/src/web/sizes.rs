//! What a visitor downloads.

use std::{collections::BTreeSet, fs, io::Write, path::Path};

use anyhow::{Result, ensure};
use flate2::{Compression, write::GzEncoder};

use super::PACKAGE;

/// What a visitor uses, the script and the module that they load, and the most bytes that all may take.
const ENTRIES: [(&str, &str, &str, usize); 6] = [
    ("tensors on the GPU", "index.js", "gpu.wasm", 522_000),
    ("tensors on the CPU", "index.js", "cpu.wasm", 459_000),
    ("graphs and tensors", "graphs.js", "extras.wasm", 816_000),
    ("ONNX and tensors", "onnx.js", "extras.wasm", 816_000),
    ("science and tensors", "science.js", "science.wasm", 1_220_000),
    ("models and tensors", "models.js", "models.wasm", 1_622_000),
];

fn gzipped(file: &str) -> Result<usize> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(&fs::read(Path::new(PACKAGE).join(file))?)?;
    Ok(encoder.finish()?.len())
}

/// Says whether all are within their limits.
pub fn print_sizes() -> Result<bool> {
    let mut all_fit = true;
    for (name, script, module, limit) in ENTRIES {
        // An entry imports each shared script that it needs itself. Those in an `import(...)` come only
        // with a JSON schema, or in Node.
        let text = fs::read_to_string(Path::new(PACKAGE).join(script))?;
        let text = text.replace("import(\"./", "import(\"");
        let quoted = text.split('"').filter_map(|it| it.strip_prefix("./"));
        let scripts: BTreeSet<_> =
            quoted.filter(|it| it.starts_with("shared-")).chain([script]).collect();
        let (js, wasm) =
            (scripts.into_iter().map(gzipped).sum::<Result<usize>>()?, gzipped(module)?);
        println!(
            "{name}, gzipped: {wasm} bytes of wasm + {js} of JS = {} (at most {limit})",
            wasm + js
        );
        all_fit &= wasm + js <= limit;
    }
    println!("JSON schemas, gzipped: {} bytes of wasm more", gzipped("schema.wasm")?);
    Ok(all_fit)
}

pub fn check_sizes() -> Result<()> {
    ensure!(print_sizes()?, "the npm package is too large");
    Ok(())
}
