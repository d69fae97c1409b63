//! Copies the WGSL files without their comments and most of their indents, which every visitor of a web page would download, and
//! lists the kernels among them.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=wgsl");
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    let mut kernels = Vec::new();
    for folder in ["wgsl", "wgsl/blocks", "wgsl/dense", "wgsl/parts"] {
        fs::create_dir_all(Path::new(&out).join(folder))?;
        for file in fs::read_dir(folder)? {
            let file = file?;
            let name = file.file_name();
            let Some(name) = name.to_str().and_then(|it| it.strip_suffix(".wgsl")) else {
                continue;
            };
            let text = fs::read_to_string(file.path())?;
            fs::write(Path::new(&out).join(file.path()), compacted(&text))?;
            if folder == "wgsl" {
                kernels.push(row(name, &text));
            }
        }
    }
    kernels.sort();
    fs::write(Path::new(&out).join("kernels.rs"), format!("kernels! {{\n{}}}\n", kernels.concat()))
}

/// A comment at the end of a line stays, since it can mark a loop for unrolling.
fn compacted(text: &str) -> String {
    let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
    code.filter(|line| !line.is_empty()).map(|line| line.replace("    ", "\t") + "\n").collect()
}

/// A kernel's row for the macro `kernels!`.
fn row(name: &str, text: &str) -> String {
    let parts = text.lines().filter_map(|it| it.strip_prefix("// Parts: "));
    let parts: String = parts.flat_map(|it| it.split(", ")).flat_map(|it| [" + ", it]).collect();
    format!("{} = {name:?}{};\n", name.to_uppercase(), parts.to_uppercase())
}
