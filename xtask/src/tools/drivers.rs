//! Vulkan drivers that need no GPU, and layers.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::installers::{apt, conda, environment};
use crate::shell::{command, on_path, output, run};

fn manifest_of(driver: &str, prefix: &Path) -> Option<PathBuf> {
    let names = [format!("{driver}_icd.json"), format!("{driver}_icd.{}.json", env::consts::ARCH)];
    names.iter().map(|name| prefix.join("share/vulkan/icd.d").join(name)).find(|it| it.is_file())
}

/// Has a program see only this Vulkan driver.
pub fn use_driver(command: &mut Command, manifest: Option<&Path>) {
    if let Some(manifest) = manifest {
        eprintln!("\nThe Vulkan driver is {}.", manifest.display());
        // Loaders know one name or the other, by their age.
        command.env("VK_ICD_FILENAMES", manifest).env("VK_DRIVER_FILES", manifest);
    }
}

/// The variables by which the loader finds Mesa's driver for AMD GPUs, in version 25. Debian 12 has that
/// among its backports, which are unpacked here and not installed.
pub fn radv() -> Result<Vec<(&'static str, PathBuf)>> {
    const PACKAGES: &str = "mesa-vulkan-drivers libdrm2 libdrm-amdgpu1";
    // The older version brings the libraries that both need.
    if manifest_of("radeon", Path::new("/usr")).is_none() {
        apt("mesa-vulkan-drivers libvulkan1")?;
    }
    let folder = environment("radv", PACKAGES, |folder| {
        let own = private_apt_folder(folder)?;
        let mirror = debian_mirror(&own).context("amd-stats needs the apt sources of Debian 12")?;
        fs::write(own.join("sources.list"), format!("deb {mirror} bookworm-backports main\n"))?;
        for action in ["update".into(), format!("download {PACKAGES}")] {
            let mut apt = private_apt(&own, &format!("-o Dir::Etc::SourceParts=- {action}"));
            apt.arg("-o")
                .arg(format!("Dir::Etc::SourceList={}", own.join("sources.list").display()));
            run(apt.current_dir(own.join("archives")))?;
        }
        unpack_downloads(&own, folder)
    })?;
    let manifest = manifest_of("radeon", &folder.join("usr")).context("Mesa has no RADV")?;
    let libraries = folder.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
    Ok(vec![
        ("VK_ICD_FILENAMES", manifest.clone()),
        ("VK_DRIVER_FILES", manifest),
        ("LD_LIBRARY_PATH", libraries),
    ])
}

/// Where the system gets Debian 12's own packages.
fn debian_mirror(own: &Path) -> Option<String> {
    let mut list = private_apt(own, "indextargets --no-release-info --format $(REPO_URI)");
    output(list.arg("Release: bookworm"))?.lines().next().map(Into::into)
}

/// With folders of its own, apt downloads and installs nothing.
fn private_apt_folder(within: &Path) -> Result<PathBuf> {
    let own = within.join("apt");
    for folder in ["lists/partial", "archives/partial"] {
        fs::create_dir_all(own.join(folder))?;
    }
    fs::write(own.join("status"), "")?;
    Ok(own)
}

fn private_apt(own: &Path, arguments: &str) -> Command {
    let mut apt = command("apt-get", &format!("-qq -o Debug::NoLocking=1 {arguments}"));
    for (key, path) in [("State", own), ("Cache", own), ("State::status", &own.join("status"))] {
        apt.arg("-o").arg(format!("Dir::{key}={}", path.display()));
    }
    apt
}

fn unpack_downloads(own: &Path, to: &Path) -> Result<()> {
    for file in fs::read_dir(own.join("archives"))?.flatten().map(|it| it.path()) {
        if file.extension().is_some_and(|it| it == "deb") {
            let unpacked = command("dpkg", "-x").arg(&file).arg(to).status()?.success();
            anyhow::ensure!(unpacked, "cannot unpack {}", file.display());
        }
    }
    Ok(fs::remove_dir_all(own)?)
}

/// The manifests of the software Vulkan drivers, newest first. Off Linux there are none, and the
/// tests use the machine's GPU.
pub fn lavapipes() -> Result<Vec<PathBuf>> {
    if !cfg!(target_os = "linux") {
        return Ok(Vec::new());
    }
    let manifest = |prefix: &Path| manifest_of("lvp", prefix);
    let system = || manifest(Path::new("/usr"));
    if system().is_none() {
        apt("mesa-vulkan-drivers libvulkan1")?;
    }
    // conda-forge has it for x86-64 alone.
    let newest =
        if cfg!(target_arch = "x86_64") { conda("lavapipe", "mesa-lavapipe")? } else { None };
    let found: Vec<_> = newest.and_then(|it| manifest(&it)).into_iter().chain(system()).collect();
    if found.is_empty() {
        bail!("install lavapipe, Mesa's software Vulkan driver (Debian: mesa-vulkan-drivers)");
    }
    Ok(found)
}

/// The variables by which the loader finds them.
pub fn validation_layers() -> Result<Vec<(&'static str, PathBuf)>> {
    let Some(folder) = conda("validation", "vulkan-validation-layers")? else {
        return apt("vulkan-validationlayers").map(|()| Vec::new());
    };
    let manifests = folder.join("share/vulkan/explicit_layer.d");
    Ok(vec![("VK_LAYER_PATH", manifests), ("LD_LIBRARY_PATH", folder.join("lib"))])
}

/// The libraries of a ppc64le machine with lavapipe, for qemu, which it installs too.
pub fn power_sysroot() -> Result<PathBuf> {
    const PACKAGES: &str = "mesa-vulkan-drivers libvulkan1 libgcc-s1";
    if on_path("qemu-ppc64le").is_none() {
        apt("qemu-user")?;
    }
    environment("ppc64le-sysroot", PACKAGES, |sysroot| {
        let own = private_apt_folder(sysroot)?;
        for action in ["update".into(), format!("install -y -d --no-install-recommends {PACKAGES}")]
        {
            let machine = "-o APT::Architecture=ppc64el -o APT::Architectures=ppc64el";
            run(&mut private_apt(&own, &format!("{machine} {action}")))
                .context("the emulated tests need apt sources that have ppc64el, as Debian's do")?;
        }
        unpack_downloads(&own, sysroot)?;
        // The loader's link is absolute, which would lead out of the sysroot.
        let folders = ["lib", "usr/lib"].map(|it| format!("{it}/powerpc64le-linux-gnu/ld64.so.2"));
        let loader = folders.iter().map(|it| sysroot.join(it)).find(|it| it.is_file());
        let _ = fs::remove_dir_all(sysroot.join("lib64"));
        fs::create_dir(sysroot.join("lib64"))?;
        Ok(fs::copy(loader.context("glibc has no loader")?, sysroot.join("lib64/ld64.so.2"))
            .map(drop)?)
    })
}
