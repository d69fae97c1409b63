//! apt, micromamba and pip.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::Mutex,
};

use anyhow::{Context, Result};

use crate::shell::{command, on_path, output, root, run};

pub fn apt(packages: &str) -> Result<()> {
    // Stages run side by side, and a second apt would fail.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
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
pub fn environment(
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
pub fn conda(name: &str, packages: &str) -> Result<Option<PathBuf>> {
    let create = format!("create -y -q --override-channels -c conda-forge {packages} -p");
    let install =
        |micromamba| environment(name, packages, |it| run(command(micromamba, &create).arg(it)));
    on_path("micromamba").map(install).transpose()
}

/// Where a virtual environment has its interpreter.
pub const VENV_PYTHON: &str = if cfg!(windows) { "Scripts/python" } else { "bin/python" };

/// Makes a virtual environment that sees the packages of `behind` too, and returns its interpreter.
pub fn environment_over(behind: &Path, folder: &Path) -> Result<PathBuf> {
    let packages_of = |python: &Path| {
        let script = "import sysconfig; print(sysconfig.get_path('purelib'))";
        output(command(python, "-c").arg(script)).context("Python did not name its packages")
    };
    run(command(behind, "-m venv").arg(folder))?;
    let python = folder.join(VENV_PYTHON);
    // `--system-site-packages` would look past `behind` if that is a virtual environment itself.
    fs::write(Path::new(&packages_of(&python)?).join("behind.pth"), packages_of(behind)?)?;
    Ok(python)
}

pub fn virtual_environment(name: &str, packages: &str) -> Result<PathBuf> {
    environment(name, packages, |folder| {
        let create = || {
            run(command(if cfg!(windows) { "python" } else { "python3" }, "-m venv").arg(folder))
        };
        create().or_else(|_| apt("python3-venv").and_then(|()| create()))?;
        let pip = folder.join(if cfg!(windows) { "Scripts/pip" } else { "bin/pip" });
        run(&mut command(pip, &format!("install -q {packages}")))
    })
}
