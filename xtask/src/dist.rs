//! `cargo xtask dist`: archives for people who have no Rust.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};

use crate::{
    cross::{CAN_EMULATE, Linux, NEEDS_EMULATION, POWER, X86_64},
    shell::{command, root, run},
    skipped,
    test::Checks,
    tools::{self, NPM},
    web,
};

const NAME: &str = concat!("coracle-", env!("CARGO_PKG_VERSION"));
const VARIANTS: [(&str, &str); 2] = [("gpu", "cli,gpu"), ("cpu", "cli")];
/// RHEL 8 has glibc 2.28.
const NEWEST_GLIBC: u32 = 28;

/// The x of the newest `GLIBC_2.x` that a program names.
fn glibc_needed(program: &[u8]) -> Option<u32> {
    let text = String::from_utf8_lossy(program);
    let minor = |rest: &str| rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok();
    text.split("GLIBC_2.").skip(1).filter_map(minor).max()
}

/// Makes an archive of a folder, with the licences in it.
fn archive(out: &Path, name: &str, fill: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = out.join(name);
    fs::create_dir_all(&folder)?;
    fill(&folder)?;
    for file in ["README.md", "LICENSE-MIT", "LICENSE-APACHE"] {
        fs::copy(file, folder.join(file))?;
    }
    run(command("tar", &format!("--owner=0 --group=0 -czf {name}.tar.gz {name}")).current_dir(out))?;
    Ok(fs::remove_dir_all(folder)?)
}

fn command_line(out: &Path, linux: Linux, profile: &str) -> Result<()> {
    let old_glibc = tools::old_glibc(linux)?;
    for (variant, features) in VARIANTS {
        let what = format!("-p coracle-native --no-default-features --features {features}");
        run(&mut linux.build(profile, &what, &old_glibc)?)?;
        let program = linux.folder(profile).join("coracle");
        let glibc = glibc_needed(&fs::read(&program)?).context("the program names no glibc")?;
        eprintln!("It needs glibc 2.{glibc}.");
        ensure!(glibc <= NEWEST_GLIBC, "that is newer than 2.{NEWEST_GLIBC}");
        archive(out, &format!("{NAME}-{variant}-{}", linux.name), |folder| {
            fs::copy(&program, folder.join("coracle"))?;
            run(command("cp", "-r docs").arg(folder))
        })?;
    }
    Ok(())
}

fn make(profile: &str, folder: &str) -> Result<PathBuf> {
    ensure!(CAN_EMULATE, "the archives are made on Linux on x86-64");
    env::set_current_dir(root())?;
    let out = root().join(folder);
    let _ = fs::remove_dir_all(&out);
    [X86_64, POWER].into_iter().try_for_each(|linux| command_line(&out, linux, profile))?;
    web::build(web::Build::Small)?;
    run(command(NPM, "pack --silent ./wasm/pkg --pack-destination").arg(&out))?;
    archive(&out, &format!("{NAME}-web"), |it| run(command("cp", "-r target/site/.").arg(it)))?;
    Ok(out)
}

pub fn release() -> Result<()> {
    println!("The archives are in {}.", make("dist", "target/archives")?.display());
    Ok(())
}

/// Makes them without optimisation, and runs what is in them.
pub fn check(checks: &Checks) -> Result<()> {
    if !CAN_EMULATE {
        return skipped::note("the stage dist", NEEDS_EMULATION);
    }
    let out = make("quick", "target/tmp/archives")?;
    let unpack = |name: &str| {
        run(command("tar", &format!("-xzf {NAME}-{name}.tar.gz")).current_dir(&out))?;
        anyhow::Ok(out.join(format!("{NAME}-{name}")))
    };
    for (variant, _) in VARIANTS {
        checks.try_command(
            &unpack(&format!("{variant}-x86_64"))?.join("coracle"),
            variant == "gpu",
        )?;
        let mut qemu = command("qemu-ppc64le", "-cpu power9");
        qemu.arg(unpack(&format!("{variant}-ppc64le"))?.join("coracle"));
        qemu.args(["check", "--device", "cpu", "--only", "gradient"]);
        run(qemu.env("QEMU_LD_PREFIX", tools::power_sysroot()?))?;
    }
    let script = "const { init, ones } = await import('./coracle/index.js'); await init({ device: 'cpu' }); \
                  process.exit((await ones([3]).sum().item()) - 3)";
    let site = unpack("web")?;
    fs::write(site.join("package.json"), r#"{ "type": "module" }"#)?;
    run(command("node", "--input-type=module --eval").arg(script).current_dir(site))?;
    run(command("tar", &format!("-tzf {NAME}.tgz package/gpu.wasm")).current_dir(out))
}
