//! Installs what the checks need, with rustup, apt or micromamba. What apt does not install goes
//! under `target/tools`.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, bail};

use crate::shell::{cargo, command, on_path, output, root, run};

pub const WASM: &str = "wasm32-unknown-unknown";

/// Where Debian puts it.
pub const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";
pub const NPM: &str = if cfg!(windows) { "npm.cmd" } else { "npm" };

pub fn rust() -> Result<()> {
    let rustup = |arguments: &str| {
        run(&mut command("rustup", arguments)).with_context(|| format!("run `rustup {arguments}`"))
    };
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(cargo(subcommand).arg("--version")).is_none() {
            rustup(&format!("component add {component}"))?;
        }
    }
    let sysroot = output(&mut command("rustc", "--print sysroot")).unwrap_or_default();
    if !Path::new(&sysroot).join("lib/rustlib/src/rust/library").is_dir() {
        rustup("component add rust-src")?;
    }
    let libraries = output(command("rustc", "--print target-libdir --target").arg(WASM));
    if !libraries.is_some_and(|folder| Path::new(&folder).is_dir()) {
        rustup(&format!("target add {WASM}"))?;
    }
    Ok(())
}

fn apt(packages: &str) -> Result<()> {
    let advice =
        || format!("install these Debian packages, or your system's equivalents: {packages}");
    on_path("apt-get").with_context(advice)?;
    let is_root = output(&mut command("id", "-u")).as_deref() == Some("0");
    for action in
        ["update -qq".into(), format!("install -y -qq --no-install-recommends {packages}")]
    {
        let line = format!("DEBIAN_FRONTEND=noninteractive apt-get {action}");
        run(&mut command(if is_root { "env" } else { "sudo" }, &line)).with_context(advice)?;
    }
    Ok(())
}

/// A folder under `target/tools`, which `install` fills unless it did so for these packages.
fn environment(
    name: &str,
    packages: &str,
    install: impl FnOnce(&Path) -> Result<()>,
) -> Result<PathBuf> {
    let folder = root().join("target/tools").join(name);
    let mark = folder.join("installed");
    if !fs::read_to_string(&mark).is_ok_and(|installed| installed == packages) {
        let _ = fs::remove_dir_all(&folder);
        install(&folder)?;
        fs::write(mark, packages)?;
    }
    Ok(folder)
}

/// `None` without micromamba.
fn conda(name: &str, packages: &str) -> Result<Option<PathBuf>> {
    let create = format!("create -y -q --override-channels -c conda-forge {packages} -p");
    let install =
        |micromamba| environment(name, packages, |it| run(command(micromamba, &create).arg(it)));
    on_path("micromamba").map(install).transpose()
}

fn virtual_environment(name: &str, packages: &str) -> Result<PathBuf> {
    environment(name, packages, |folder| {
        run(command("python3", "-m venv").arg(folder))?;
        run(&mut command(folder.join("bin/pip"), &format!("install -q {packages}")))
    })
}

/// Installs what a folder's package-lock.json lists, unless that is there.
pub fn node_modules(folder: &str) -> Result<()> {
    let folder = root().join(folder);
    let (lock, mark) =
        (fs::read(folder.join("package-lock.json"))?, folder.join("node_modules/.installed"));
    if fs::read(&mark).ok().as_ref() != Some(&lock) {
        if on_path(NPM).is_none() {
            apt("npm").context("install Node.js 20 or newer, with npm")?;
        }
        run(command(NPM, "ci --ignore-scripts --no-audit --no-fund").current_dir(&folder))?;
        fs::write(mark, lock)?;
    }
    Ok(())
}

/// ruff and mypy.
pub fn python_linters() -> Result<[PathBuf; 2]> {
    if let Some(folder) = conda("linters", "ruff mypy")? {
        return Ok(["ruff", "mypy"].map(|it| folder.join("bin").join(it)));
    }
    let find = |name: &str| match on_path(name) {
        Some(program) => Ok(program),
        None => virtual_environment(name, name)
            .map(|folder| folder.join("bin").join(name))
            .with_context(|| format!("install micromamba, or run `pip install {name}`")),
    };
    Ok([find("ruff")?, find("mypy")?])
}

/// An interpreter with the programs that read and write our files.
pub fn python() -> Result<PathBuf> {
    if let Some(named) = env::var_os("CORACLE_PYTHON") {
        return Ok(named.into());
    }
    let packages =
        "python=3.12 pytorch-cpu numpy pillow safetensors tensorboard transformers peft gguf";
    let folder = conda("python", packages)?;
    let advice = "install micromamba, or name in CORACLE_PYTHON a Python that has torch, numpy, pillow, \
                  safetensors, tensorboard, transformers, peft and gguf";
    Ok(folder.context(advice)?.join("bin/python"))
}

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> Result<PathBuf> {
    let installed = || Some(on_path("llama-quantize")?.parent()?.to_owned());
    let folder = conda("llama", "llama.cpp")?.map(|it| it.join("bin")).or_else(installed);
    folder.context("install micromamba, or put llama.cpp's programs on the PATH")
}

/// An interpreter with tinygrad and ONNX Runtime.
pub fn peers() -> Result<PathBuf> {
    Ok(virtual_environment("peers", "numpy tinygrad dawn-python onnx onnxruntime-webgpu")?
        .join("bin/python"))
}

pub fn fashion_mnist() -> Result<&'static Path> {
    let folder = Path::new(FASHION_MNIST);
    if !folder.is_dir() {
        apt("dataset-fashion-mnist")?;
    }
    Ok(folder)
}

pub fn chromium() -> Result<PathBuf> {
    browser("CORACLE_CHROMIUM", &["chromium", "chromium-browser", "google-chrome"])
}

pub fn firefox() -> Result<PathBuf> {
    browser("CORACLE_FIREFOX", &["firefox-esr", "firefox"])
}

/// The first name is that of Debian's package.
fn browser(variable: &str, names: &[&str]) -> Result<PathBuf> {
    let named = || env::var_os(variable).map(PathBuf::from);
    let find = || named().or_else(|| names.iter().copied().find_map(on_path));
    let advice = || format!("install {}, and put its path in {variable}", names[0]);
    if find().is_none() {
        apt(names[0]).with_context(advice)?;
    }
    find().with_context(advice)
}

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
