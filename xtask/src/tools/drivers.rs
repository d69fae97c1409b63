//! Vulkan drivers that need no GPU, and layers.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use super::installers::{apt, conda, environment};
use crate::shell::{command, on_path, run};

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

/// The manifest of Mesa's driver for AMD GPUs.
pub fn radv() -> Result<PathBuf> {
    let find = || manifest_of("radeon", Path::new("/usr"));
    if find().is_none() {
        apt("mesa-vulkan-drivers libvulkan1")?;
    }
    find().context("install RADV, Mesa's Vulkan driver for AMD GPUs")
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
        // With folders of its own, apt downloads for another machine and installs nothing.
        let own = sysroot.join("apt");
        for folder in ["lists/partial", "archives/partial"] {
            fs::create_dir_all(own.join(folder))?;
        }
        fs::write(own.join("status"), "")?;
        for action in ["update".into(), format!("install -y -d --no-install-recommends {PACKAGES}")]
        {
            let options = "-qq -o APT::Architecture=ppc64el -o APT::Architectures=ppc64el -o Debug::NoLocking=1";
            let mut apt = command("apt-get", &format!("{options} {action}"));
            for (key, path) in
                [("State", &own), ("Cache", &own), ("State::status", &own.join("status"))]
            {
                apt.arg("-o").arg(format!("Dir::{key}={}", path.display()));
            }
            run(&mut apt)
                .context("the emulated tests need apt sources that have ppc64el, as Debian's do")?;
        }
        for file in fs::read_dir(own.join("archives"))?.flatten().map(|it| it.path()) {
            if file.extension().is_some_and(|it| it == "deb") {
                let unpacked = command("dpkg", "-x").arg(&file).arg(sysroot).status()?.success();
                anyhow::ensure!(unpacked, "cannot unpack {}", file.display());
            }
        }
        fs::remove_dir_all(own)?;
        // The loader's link is absolute, which would lead out of the sysroot.
        let folders = ["lib", "usr/lib"].map(|it| format!("{it}/powerpc64le-linux-gnu/ld64.so.2"));
        let loader = folders.iter().map(|it| sysroot.join(it)).find(|it| it.is_file());
        let _ = fs::remove_dir_all(sysroot.join("lib64"));
        fs::create_dir(sysroot.join("lib64"))?;
        Ok(fs::copy(loader.context("glibc has no loader")?, sysroot.join("lib64/ld64.so.2"))
            .map(drop)?)
    })
}
