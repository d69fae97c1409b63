//! Builds for other systems: type checks for macOS and Windows, and ARM and ppc64le under qemu.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};
use serde_json::json;

use crate::{
    shell::{cargo, root, run},
    skipped,
    test::Checks,
    tools,
};

/// The cross compilers, and the drivers that stand in for other chips, are for this host.
pub const CAN_EMULATE: bool = cfg!(all(target_os = "linux", target_arch = "x86_64"));
pub const NEEDS_EMULATION: &str = "it needs Linux on x86-64";

/// A kind of Linux machine.
#[derive(Clone, Copy, PartialEq)]
pub struct Linux {
    pub name: &'static str,
    pub target: &'static str,
    /// The conda package with an old glibc, and its folder.
    pub old_sysroot: (&'static str, &'static str),
}

pub const X86_64: Linux = Linux {
    name: "x86_64",
    target: "x86_64-unknown-linux-gnu",
    old_sysroot: ("sysroot_linux-64=2.28", "x86_64-conda-linux-gnu"),
};

pub const POWER: Linux = Linux {
    name: "ppc64le",
    target: "powerpc64le-unknown-linux-gnu",
    old_sysroot: ("sysroot_linux-ppc64le=2.17", "powerpc64le-conda-linux-gnu"),
};

impl Linux {
    /// `cargo build` for it, with flags for the C compiler, which links too.
    pub fn build(self, profile: &str, what: &str, c_flags: &[String]) -> Result<Command> {
        let (target, prefix) = (self.target, tools::c_compiler(self)?);
        tools::rust_target(target)?;
        let mut build =
            cargo(&format!("build --locked --target {target} --profile {profile} {what}"));
        let mut flags = tools::hidden_paths();
        flags.extend(c_flags.iter().map(|it| format!("-Clink-arg={it}")));
        for (key, value) in [("linker", json!(format!("{prefix}gcc"))), ("rustflags", json!(flags))]
        {
            build.arg("--config").arg(format!("target.{target}.{key}={value}"));
        }
        // For the C in ring.
        for (key, value) in [
            ("CC", format!("{prefix}gcc")),
            ("AR", format!("{prefix}ar")),
            ("CFLAGS", c_flags.join(" ")),
        ] {
            build.env(format!("{key}_{target}"), value);
        }
        Ok(build)
    }

    pub fn folder(self, profile: &str) -> PathBuf {
        root().join("target").join(self.target).join(profile)
    }
}

pub fn check_other_systems() -> Result<()> {
    // The build scripts of ring and zstd want the system's C compiler, and a type check does not need what they make.
    let lock = fs::read_to_string("Cargo.lock")?.replace('\r', "");
    let version =
        lock.split("name = \"ring\"\nversion = \"").nth(1).and_then(|it| it.split('"').next());
    let links =
        format!("ring_core_{}_", version.context("Cargo.lock has no ring")?.replace('.', "_"));
    for target in ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"] {
        tools::rust_target(target)?;
        let no_script = [&links, "zstd"]
            .map(|it| format!("--config target.{target}.{it}.rustc-link-lib=[]"))
            .join(" ");
        let what =
            format!("--workspace --all-targets --profile quick --target {target} {no_script}");
        run(&mut cargo(&format!("check --locked {what}")))?;
    }
    Ok(())
}

/// The CPU's products of bytes, with and without the instruction for those.
pub fn test_neon() -> Result<()> {
    const TARGET: &str = "aarch64-unknown-linux-gnu";
    if !CAN_EMULATE {
        return skipped::note("the stage neon", NEEDS_EMULATION);
    }
    tools::rust_target(TARGET)?;
    let mut tests = cargo(&format!(
        "test --locked --profile quick --target {TARGET} -p coracle --no-default-features --lib"
    ));
    for (key, value) in tools::arm_linker_and_emulator()? {
        tests.arg("--config").arg(format!("target.{TARGET}.{key}={}", json!(value)));
    }
    run(tests.arg("cpu::bytes"))
}

pub fn test_on_power(checks: &Checks) -> Result<()> {
    if !CAN_EMULATE {
        return skipped::note("the stage ppc64le", NEEDS_EMULATION);
    }
    let what = "-p coracle-native -p coracle-examples --bin coracle --example smoke";
    run(&mut POWER.build("quick", what, &[])?)?;
    let mut tests = checks.tests("--test cli -- power::");
    run(tests
        .env("CORACLE_POWER", POWER.folder("quick"))
        .env("QEMU_LD_PREFIX", tools::power_sysroot()?))
}
