//! Uses the crates as others get them: packaged, from git, and with the oldest Rust.

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    shell::{cargo, command, output, root, run},
    test::Checks,
    tools,
};

const PUBLISHED: [&str; 6] = [
    "coracle-shaders",
    "coracle-dense",
    "coracle-derive",
    "coracle",
    "coracle-native",
    "coracle-wasm",
];
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn check_oldest_rust() -> Result<()> {
    let rust = tools::oldest_rust()?;
    let mut check =
        command(rust.join("cargo"), "check --locked --workspace --all-targets --profile quick");
    run(check.env("RUSTC", rust.join("rustc")).env("CARGO_TARGET_DIR", "target/oldest-rust"))
}

/// These builds share what they compile.
fn cargo_outside(arguments: &str, folder: &Path) -> Command {
    let mut command = cargo(arguments);
    command.env("CARGO_TARGET_DIR", root().join("target/outside")).env("CARGO_INCREMENTAL", "0");
    command.env("CARGO_PROFILE_DEV_DEBUG", "0").current_dir(folder);
    command
}

/// A new project that trains a model. `source` says where the crates come from.
fn train(folder: &Path, source: &str) -> Result<()> {
    fs::create_dir_all(folder.join("src"))?;
    fs::copy("examples/regression.rs", folder.join("src/main.rs"))?;
    let manifest = format!(
        "[package]\nname = \"outside\"\nedition = \"2024\"\n\n[dependencies]\ncoracle = {{ {source} }}\n\
         coracle-native = {{ {source}, default-features = false }}\n"
    );
    fs::write(folder.join("Cargo.toml"), manifest)?;
    run(&mut cargo_outside("run cpu", folder))
}

pub fn check(checks: &Checks) -> Result<()> {
    let outside = tempfile::tempdir()?;
    let [packaged, cloned] = ["packaged", "cloned"].map(|it| outside.path().join(it));
    let install = |folder: &Path, source: &[&str]| {
        run(cargo_outside("install --debug --root installed", folder).args(source))?;
        checks.try_command(
            &folder.join(format!("installed/bin/coracle{}", env::consts::EXE_SUFFIX)),
            true,
        )
    };

    let crates = PUBLISHED.map(|it| format!("-p {it}")).join(" ");
    run(&mut cargo_outside(&format!("package --locked --allow-dirty {crates}"), root()))?;
    fs::create_dir_all(packaged.join(".cargo"))?;
    let mut patches = String::from("[patch.crates-io]\n");
    for name in PUBLISHED {
        let package = root().join(format!("target/outside/package/{name}-{VERSION}.crate"));
        run(command("tar", "-xzf").arg(package).current_dir(&packaged))?;
        patches += &format!("{name}.path = \"{name}-{VERSION}\"\n");
    }
    fs::write(packaged.join(".cargo/config.toml"), patches)?;
    train(&packaged.join("project"), &format!("version = \"{VERSION}\""))?;
    install(&packaged, &["--path", &format!("coracle-native-{VERSION}")])?;

    // That has what is committed.
    let commit =
        output(&mut command("git", "rev-parse HEAD")).context("this is no git checkout")?;
    let url = format!("file://{}", root().display());
    train(&cloned, &format!("git = {}, rev = \"{commit}\"", json!(url)))?;
    install(&cloned, &["--git", &url, "--rev", &commit, "coracle-native"])
}
