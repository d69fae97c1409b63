//! Copies the kernel files without their comments, which every visitor of a web page would download.

use std::{env, fs, io, path::Path};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=wgsl");
    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    for folder in ["wgsl", "wgsl/blocks", "wgsl/parts"] {
        let to = Path::new(&out).join(folder);
        fs::create_dir_all(&to)?;
        for file in fs::read_dir(folder)? {
            let file = file?;
            if file.path().extension().is_some_and(|it| it == "wgsl") {
                let text = fs::read_to_string(file.path())?;
                // A comment at the end of a line can mark a loop for unrolling.
                let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
                fs::write(
                    to.join(file.file_name()),
                    code.flat_map(|it| [it, "\n"]).collect::<String>(),
                )?;
            }
        }
    }
    Ok(())
}
