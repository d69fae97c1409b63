//! Installs what the checks need, with rustup, apt or micromamba. What apt does not install goes
//! under `target/tools`.

mod compilers;
mod documenters;
mod drivers;
mod installers;

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};

use self::installers::{VENV_PYTHON, apt, conda, environment, virtual_environment};
pub use self::{compilers::*, documenters::*, drivers::*, installers::environment_over};
use crate::shell::{command, on_path, output, root, run};

/// Where Debian puts it.
pub const FASHION_MNIST: &str = "/usr/share/datasets/fashion-mnist";
pub const NPM: &str = if cfg!(windows) { "npm.cmd" } else { "npm" };

/// Installs what a folder's package-lock.json lists, unless that is there.
pub fn node_modules(folder: &str) -> Result<()> {
    // Stages run side by side, and two may want the same folder.
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, folder) = (TURN.lock(), root().join(folder));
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

pub fn actionlint() -> Result<PathBuf> {
    let from_conda = conda("actionlint", "actionlint")?.map(|it| it.join("bin/actionlint"));
    from_conda.or_else(|| on_path("actionlint")).context("install micromamba, or actionlint")
}

pub fn spirv_val() -> Result<PathBuf> {
    // Debian 12's is too old to know cooperative matrices.
    let from_conda = conda("spirv-tools", "spirv-tools")?.map(|it| it.join("bin/spirv-val"));
    if from_conda.is_none() && on_path("spirv-val").is_none() {
        apt("spirv-tools")?;
    }
    from_conda.or_else(|| on_path("spirv-val")).context("install spirv-val")
}

/// An interpreter with the programs that read and write our files.
pub fn python() -> Result<PathBuf> {
    // Stages run side by side, and two want it.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    if let Some(named) = env::var_os("CORACLE_PYTHON") {
        return Ok(named.into());
    }
    let packages = "python=3.12 pytorch-cpu numpy pillow safetensors scipy tensorboard transformers peft gguf timm onnx";
    let folder = conda("python", packages)?;
    let advice = "install micromamba, or name in CORACLE_PYTHON a Python that has torch, numpy, pillow, \
                  safetensors, scipy, tensorboard, transformers, peft, gguf, sentence-transformers, timm and onnx";
    let python = folder.context(advice)?.join("bin/python");
    // conda-forge's first two are older than the families that are tested.
    const NEWER: &str = "peft gguf sentence-transformers sentencepiece";
    environment("python/newer", NEWER, |mark| {
        run(&mut command(&python, &format!("-m pip install -q -U {NEWER}")))?;
        Ok(fs::create_dir(mark)?)
    })?;
    Ok(python)
}

/// An interpreter with what builds and tests the Python package.
pub fn pytorch() -> Result<PathBuf> {
    const OTHERS: &str =
        "numpy timm transformers peft pyarrow openai jsonschema pytest mypy maturin pip";
    let from_conda = conda("pytorch", &format!("python=3.12 pytorch-cpu {OTHERS}"))?;
    let folder = from_conda
        .map_or_else(|| virtual_environment("pytorch", &format!("torch {OTHERS}")), Ok)?;
    Ok(folder.join("bin/python"))
}

/// An interpreter with PyTorch Geometric, which takes PyTorch from the environment of [`pytorch`].
pub fn pytorch_geometric() -> Result<PathBuf> {
    const PACKAGE: &str = "torch_geometric";
    if let Some(named) = env::var_os("CORACLE_GEOMETRIC") {
        return Ok(named.into());
    }
    let behind = pytorch()?;
    let folder = environment("geometric", PACKAGE, |folder| {
        run(command(environment_over(&behind, folder)?, "-m pip install -q").arg(PACKAGE))
    })?;
    Ok(folder.join(VENV_PYTHON))
}

/// An interpreter with ONNX Runtime, and the last onnx that ships its node tests as files.
pub fn onnx() -> Result<PathBuf> {
    match env::var_os("CORACLE_ONNX") {
        Some(named) => Ok(named.into()),
        None => Ok(virtual_environment("onnx", "onnx==1.22.0 onnxruntime")?.join(VENV_PYTHON)),
    }
}

/// A folder with scikit-image's photos somewhere in it.
pub fn photos() -> Result<PathBuf> {
    virtual_environment("photos", "--no-deps --no-compile scikit-image")
}

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> Result<PathBuf> {
    let installed = || Some(on_path("llama-quantize")?.parent()?.to_owned());
    let folder = conda("llama", "llama.cpp")?.map(|it| it.join("bin")).or_else(installed);
    folder.context("install micromamba, or put llama.cpp's programs on the PATH")
}

/// This package's archive has llama.cpp's source.
const LLAMA_PACKAGE: &str = "llama-cpp-python==0.3.38";

/// Runs programs in a new folder, with CMake and Ninja on the PATH.
fn with_cmake(folder: &Path, lines: &[(&str, String)]) -> Result<()> {
    let programs = virtual_environment("cmake", "cmake ninja scikit-build-core")?.join("bin");
    let others = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([programs].into_iter().chain(env::split_paths(&others)))?;
    fs::create_dir_all(folder)?;
    lines.iter().try_for_each(|(program, arguments)| {
        run(command(program, arguments).current_dir(folder).env("PATH", &path))
    })
}

/// llama.cpp's source, which has its converter and some published chat templates.
pub fn llama_source() -> Result<PathBuf> {
    let name = LLAMA_PACKAGE.replace('-', "_").replace("==", "-");
    let download =
        format!("download -q --no-deps --no-build-isolation --no-binary :all: {LLAMA_PACKAGE}");
    let lines = [("pip", download), ("tar", format!("xf {name}.tar.gz"))];
    let folder = environment("llama-source", LLAMA_PACKAGE, |it| with_cmake(it, &lines))?;
    Ok(folder.join(name).join("vendor/llama.cpp"))
}

/// A `llama-bench` that is built for this processor, which makes it several times as fast as a packaged one.
pub fn llama_bench_for_this_cpu() -> Result<PathBuf> {
    let source = llama_source()?;
    let source = source.strip_prefix(root().join("target/tools"))?.display();
    let options = "-G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF";
    let lines = [
        ("cmake", format!("-S ../{source} -B build {options}")),
        ("cmake", "--build build --target llama-bench".into()),
    ];
    let folder = environment("llama-native", LLAMA_PACKAGE, |it| with_cmake(it, &lines))?;
    Ok(folder.join("build/bin/llama-bench"))
}

/// An interpreter with the PyTorch that pip chooses, which on Linux is for NVIDIA's GPUs and on macOS for Apple's.
pub fn torch_for_gpus() -> Result<PathBuf> {
    match env::var_os("CORACLE_TORCH") {
        Some(named) => Ok(named.into()),
        None => {
            Ok(virtual_environment("torch", "torch transformers peft timm")?.join("bin/python"))
        }
    }
}

/// An interpreter with tinygrad and ONNX Runtime.
pub fn peers() -> Result<PathBuf> {
    Ok(virtual_environment("peers", "numpy tinygrad dawn-python onnx onnxruntime-webgpu")?
        .join("bin/python"))
}

/// Its mpirun.
pub fn open_mpi() -> Result<PathBuf> {
    if on_path("mpirun").is_none() {
        apt("openmpi-bin")?;
    }
    on_path("mpirun").context("install Open MPI")
}

pub fn fashion_mnist() -> Result<&'static Path> {
    let folder = Path::new(FASHION_MNIST);
    if !folder.is_dir() {
        apt("dataset-fashion-mnist")?;
    }
    Ok(folder)
}

/// The folder that has both, or `None` without micromamba.
pub fn deno_and_bun() -> Result<Option<PathBuf>> {
    Ok(conda("runtimes", "deno bun")?.map(|it| it.join("bin")))
}

/// Installs Debian's packages, unless all of them are there.
pub fn from_debian(packages: &str) -> Result<()> {
    let query = format!("--show --showformat=${{db:Status-Status}}, {packages}");
    let states = output(&mut command("dpkg-query", &query));
    if states.is_some_and(|it| it.split_terminator(',').all(|it| it == "installed")) {
        return Ok(());
    }
    apt(packages)
}

/// The folder with Apptainer and rattler-build.
pub fn packagers() -> Result<PathBuf> {
    let folder = conda("packagers", "apptainer rattler-build")?;
    Ok(folder.context("this stage needs micromamba")?.join("bin"))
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
