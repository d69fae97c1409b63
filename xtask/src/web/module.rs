//! Builds one wasm module, as small as the toolchain makes it.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::json;
use wasm_bindgen_cli_support::Bindgen;

use super::node_tool;
use crate::{
    shell::{cargo, command, output, root, run},
    tools::WASM,
};

/// Less inlining, and functions of like name side by side, compress better.
const WASM_OPT: &str = "wasm-opt --one-caller-inline-max-function-size=30 --low-memory-unused \
    --zero-filled-memory -Oz --gufa -Oz --reorder-functions-by-name --strip-debug --strip-producers";

/// The standard library is built along, for size, and a panic is a plain trap: the checks stay, and
/// their messages and all that formats them go. The flags for this are unstable, so `RUSTC_BOOTSTRAP`
/// unlocks them for this one build. Drop that when they are stable.
const BUILD_STD: &str = "-Zbuild-std=std,panic_abort -Zbuild-std-features=optimize_for_size";
const TRAP_ON_PANIC: [&str; 2] = ["-Zunstable-options", "-Cpanic=immediate-abort"];

/// Returns the folder that has `small.wasm` and its glue.
pub fn build(name: &str, feature: &str) -> Result<PathBuf> {
    let flags = format!("--target {WASM} --profile web --features {feature} --target-dir target");
    let mut build =
        cargo(&format!("rustc --locked -p coracle-wasm --crate-type cdylib {flags} {BUILD_STD}"));
    run(build
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("--config")
        .arg(format!("target.{WASM}.rustflags={}", json!(flags_for_rustc()))))?;

    let built = fs::read(format!("target/{WASM}/web/coracle_wasm.wasm"))?;
    let folder = root().join("target/web-modules").join(name);
    let (input, small) = (folder.join("built.wasm"), folder.join("small.wasm"));
    let modified = |file: &Path| fs::metadata(file).and_then(|it| it.modified()).ok();
    let is_current = modified(&small) > modified(&root().join(file!()));
    if !is_current || fs::read(&input).ok().as_ref() != Some(&built) {
        let _ = fs::remove_dir_all(&folder);
        fs::create_dir_all(&folder)?;
        fs::write(&input, built)?;
        bind(&input, name, &folder)?;
        run(node_tool(WASM_OPT).arg(folder.join(format!("{name}_bg.wasm"))).arg("-o").arg(small))?;
    }
    Ok(folder)
}

/// Panic messages name source files, and would show visitors the builder's folders. Names of the
/// newer scheme tell instances of a generic function apart, so sorting by them works better.
fn flags_for_rustc() -> Vec<String> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).unwrap_or_default();
    let crates = fs::read_dir(home.join("registry/src")).into_iter().flatten().flatten();
    let toolchain = output(&mut command("rustc", "--print sysroot"));
    let folders = crates.map(|it| it.path().display().to_string()).chain(toolchain);
    let remaps = folders.map(|folder| format!("--remap-path-prefix={folder}="));
    remaps
        .chain(TRAP_ON_PANIC.into_iter().chain(["-Csymbol-mangling-version=v0"]).map(Into::into))
        .collect()
}

/// Writes the glue. Each import's name holds a hash, which does not compress, so they get numbers.
fn bind(input: &Path, name: &str, folder: &Path) -> Result<()> {
    let mut bindgen = Bindgen::new();
    bindgen.input_path(input).out_name(name).web(true)?.typescript(true);
    let mut bound = bindgen.omit_default_module_path(true).generate_output()?;
    let mut glue = bound.js().to_owned();
    for (number, import) in bound.wasm_mut().imports.iter_mut().enumerate() {
        let key = format!("{}: function", import.name);
        if glue.contains(&key) {
            import.name = format!("_{number}");
            glue = glue.replace(&key, &format!("{}: function", import.name));
        }
    }
    bound.emit(folder)?;
    Ok(fs::write(folder.join(format!("{name}.js")), glue)?)
}
