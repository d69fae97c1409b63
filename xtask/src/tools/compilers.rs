//! Rust's components and targets, and C compilers for other machines.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use super::installers::{apt, conda};
use crate::{
    cross::{Linux, POWER},
    shell::{cargo, command, on_path, output, run},
};

pub const WASM: &str = "wasm32-unknown-unknown";

fn rustup(arguments: &str) -> Result<()> {
    run(&mut command("rustup", arguments)).with_context(|| format!("run `rustup {arguments}`"))
}

pub fn rust() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(cargo(subcommand).arg("--version")).is_none() {
            rustup(&format!("component add {component}"))?;
        }
    }
    rust_target(WASM)
}

pub fn rust_target(target: &str) -> Result<()> {
    let libraries = output(command("rustc", "--print target-libdir --target").arg(target));
    match libraries.is_some_and(|folder| Path::new(&folder).is_dir()) {
        true => Ok(()),
        false => rustup(&format!("target add {target}")),
    }
}

/// The folder with the `cargo` and `rustc` of the oldest version that we support.
pub fn oldest_rust() -> Result<PathBuf> {
    let version = env!("CARGO_PKG_RUST_VERSION");
    if let Some(folder) = conda("oldest-rust", &format!("rust={version}"))? {
        return Ok(folder.join("bin"));
    }
    rustup(&format!("toolchain install {version} --profile minimal"))?;
    let sysroot = output(&mut command("rustup", &format!("run {version} rustc --print sysroot")));
    Ok(Path::new(&sysroot.context("rustup does not run it")?).join("bin"))
}

/// The flags that keep the builder's folders out of panic messages, which name source files.
pub fn hidden_paths() -> Vec<String> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).unwrap_or_default();
    let crates = fs::read_dir(home.join("registry/src")).into_iter().flatten().flatten();
    let toolchain = output(&mut command("rustc", "--print sysroot"));
    let folders = crates.map(|it| it.path().display().to_string()).chain(toolchain);
    folders.map(|folder| format!("--remap-path-prefix={folder}=")).collect()
}

/// The start of the names of `gcc` and `ar` for a machine.
pub fn c_compiler(linux: Linux) -> Result<&'static str> {
    if linux == POWER && on_path("powerpc64le-linux-gnu-gcc").is_none() {
        apt("gcc-powerpc64le-linux-gnu libc6-dev-ppc64el-cross")?;
    }
    Ok(if linux == POWER { "powerpc64le-linux-gnu-" } else { "" })
}

/// Cargo's settings for 64-bit ARM.
pub fn arm_linker_and_emulator() -> Result<[(&'static str, &'static str); 2]> {
    if on_path("aarch64-linux-gnu-gcc").and(on_path("qemu-aarch64")).is_none() {
        apt("gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user")?;
    }
    Ok([
        ("linker", "aarch64-linux-gnu-gcc"),
        ("runner", "qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu"),
    ])
}

/// The flags that have that compiler take an old glibc before its own.
pub fn old_glibc(linux: Linux) -> Result<Vec<String>> {
    let (package, folder) = linux.old_sysroot;
    let environment =
        conda(&format!("{}-glibc", linux.name), package)?.context("install micromamba")?;
    let sysroot = format!("{}/{folder}/sysroot", environment.display());
    let flags = [
        ("--sysroot=", ""),
        ("-isystem", "/usr/include"),
        ("-B", "/usr/lib64"),
        ("-L", "/usr/lib64"),
        ("-L", "/lib64"),
    ];
    let flags = flags.iter().map(|(flag, folder)| format!("{flag}{sysroot}{folder}"));
    // The compiler's libgcc_s wants a newer glibc, but a user's machine has its own.
    Ok(flags.chain(["-Wl,--allow-shlib-undefined".into()]).collect())
}
