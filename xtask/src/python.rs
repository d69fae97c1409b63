//! The checks of the Python package.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    shell::{command, output, root, run},
    test::Checks,
    tools,
};

/// Builds the wheel with a cargo profile, and unpacks it into a folder for `PYTHONPATH`.
pub fn build(python: &Path, profile: &str) -> Result<PathBuf> {
    let folder = root().join("target/python").join(profile);
    let _ = fs::remove_dir_all(&folder);
    let options =
        format!("--profile {profile} --auditwheel skip --manifest-path python/Cargo.toml --out");
    let mut maturin = command(python.with_file_name("maturin"), &format!("build {options}"));
    maturin.arg(&folder).args((profile == "dev").then_some("--features=like-tests"));
    run(maturin.env("PYO3_PYTHON", python))?;
    let install =
        "-m pip install -q --no-deps --no-index --root-user-action ignore coracle --find-links";
    run(command(python, install).arg(&folder).arg("--target").arg(folder.join("site")))?;
    Ok(folder.join("site"))
}

fn pytest(checks: &Checks, python: &Path, tests: &str) -> Result<Command> {
    let mut pytest = command(python, &format!("-m pytest -q -p no:cacheprovider {tests}"));
    pytest.current_dir(root().join("python/tests"));
    let mut pytest = checks.on_newest_driver(pytest);
    if cfg!(target_os = "linux") {
        pytest.env("CORACLE_MPIRUN", tools::open_mpi()?);
    }
    Ok(pytest)
}

pub fn check(checks: &Checks) -> Result<()> {
    let python = tools::pytorch()?;
    let site = build(&python, if checks.is_full { "release" } else { "dev" })?;
    // Some of its modules are made by the build, so the types are checked in what ships.
    let mut mypy = command(&python, "-m mypy --strict coracle --cache-dir");
    run(mypy.arg(root().join("target/python/mypy")).current_dir(&site))?;
    let mut tests = pytest(checks, &python, "")?;
    // The server is tested with OpenAI's client for Node too.
    tools::node_modules("tests/browser")?;
    if checks.is_full {
        tests.env("CORACLE_LLAMA_CPP", tools::llama_cpp()?);
        tests.env("CORACLE_GEOMETRIC", tools::pytorch_geometric()?);
    }
    run(tests.env("PYTHONPATH", &site))
}

/// Installs the package as users do, into new environments outside the checkout, and runs the guide there.
pub fn check_installs(checks: &Checks) -> Result<()> {
    let (python, outside) = (tools::pytorch()?, tempfile::tempdir()?);
    let commit =
        output(&mut command("git", "rev-parse HEAD")).context("this is no git checkout")?;
    let url = format!("git+file://{}@{commit}#subdirectory=python", root().display());
    let wheels = outside.path().join("wheels");
    let mut build = command(&python, "-m pip wheel -q --no-deps ./python --wheel-dir");
    run(build.arg(&wheels))?;
    let wheel = fs::read_dir(wheels)?.next().context("pip made no wheel")??.path();

    for (name, source) in [("wheel", wheel.into_os_string()), ("git", url.into())] {
        // It takes PyTorch from the environment behind it, which has no coracle.
        let folder = outside.path().join(name);
        let fresh = tools::environment_over(&python, &folder)?;
        let mut install = command(&fresh, "-m pip install -q");
        install.env("CARGO_TARGET_DIR", root().join("target/outside"));
        run(install.arg(source).current_dir(&folder))?;
        let mut guide = pytest(checks, &fresh, "test_guide.py")?;
        run(guide.env("CORACLE_TEST_FULL", "1"))?;
        checks.try_command(
            &fresh.with_file_name(format!("coracle{}", env::consts::EXE_SUFFIX)),
            true,
        )?;
    }
    Ok(())
}
