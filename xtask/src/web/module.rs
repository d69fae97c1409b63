//! Builds one wasm module, as small as the toolchain makes it.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde_json::json;
use wasm_bindgen_cli_support::Bindgen;

use super::{RUST_PAGES, node_tool};
use crate::{
    shell::{cargo, root, run},
    tools::{WASM, hidden_paths},
};

/// Less inlining and merging, and functions of like name side by side, compress better.
const WASM_OPT: &str = "wasm-opt --one-caller-inline-max-function-size=30 --low-memory-unused \
    --zero-filled-memory --skip-pass=merge-similar-functions -Oz --gufa --flatten --rereloop -Oz -Oz \
    --reorder-functions-by-name --strip-debug --strip-producers";

/// The standard library is built along, for size, and a panic is a plain trap: the checks stay, and
/// their messages and all that formats them go. The flags for this are unstable, so `RUSTC_BOOTSTRAP`
/// unlocks them for this one build. Drop that when they are stable.
const BUILD_STD: &str = "-Zbuild-std=std,panic_abort -Zbuild-std-features=optimize_for_size";
const TRAP_ON_PANIC: [&str; 2] = ["-Zunstable-options", "-Cpanic=immediate-abort"];

/// In place of wasm-bindgen's ways to start a module. The TypeScript has its own, and needs just this.
const START: &str = "export default async function ({ module_or_path }) {
    const { instance, module } = await __wbg_load(module_or_path, __wbg_get_imports());
    return __wbg_finalize_init(instance, module);
}";

fn compile(what: &str) -> Result<()> {
    // Names of the newer scheme tell instances of a generic function apart, so sorting by them works better.
    let own = TRAP_ON_PANIC.into_iter().chain(["-Csymbol-mangling-version=v0"]).map(Into::into);
    let flags: Vec<String> = hidden_paths().into_iter().chain(own).collect();
    let mut build = cargo(&format!(
        "{what} --locked --target {WASM} --profile web --target-dir target {BUILD_STD}"
    ));
    run(build
        .env("RUSTC_BOOTSTRAP", "1")
        .arg("--config")
        .arg(format!("target.{WASM}.rustflags={}", json!(flags))))
}

/// The Rust programs behind example pages. They are not made any smaller.
pub fn build_pages(folder: &Path) -> Result<()> {
    compile(&format!("build {RUST_PAGES}"))?;
    for name in RUST_PAGES.split(" --example ").skip(1) {
        let mut bindgen = Bindgen::new();
        bindgen.input_path(format!("target/{WASM}/web/examples/{name}.wasm")).web(true)?;
        bindgen
            .typescript(true)
            .omit_default_module_path(false)
            .remove_name_section(true)
            .generate(folder)?;
    }
    Ok(())
}

/// Returns the folder that has `small.wasm` and its glue.
pub fn build(name: &str, feature: &str) -> Result<PathBuf> {
    compile(&format!(
        "rustc -p coracle-wasm --crate-type cdylib --no-default-features --features {feature}"
    ))?;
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

/// Writes the glue. Each import's name holds a hash, which does not compress, so they get numbers.
fn bind(input: &Path, name: &str, folder: &Path) -> Result<()> {
    let mut bindgen = Bindgen::new();
    bindgen.input_path(input).out_name(name).web(true)?.typescript(true);
    let mut bound = bindgen.omit_default_module_path(true).generate_output()?;
    let (calls, _) = bound.js().split_once("function initSync").context("the glue has changed")?;
    let mut glue = format!("{calls}{START}");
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
