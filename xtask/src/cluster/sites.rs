//! The stages that set up what a cluster has: images, Slurm, and a network. Their tests are in
//! `tests/cluster`.

use std::{env, process::Command};

use anyhow::Result;

use super::WITH_MPI;
use crate::{
    shell::{cargo, command, output, root, run},
    skipped,
    test::Checks,
    tools,
};

pub fn check_images(checks: &Checks) -> Result<()> {
    as_root("image", || {
        tools::from_debian("buildah debootstrap")?;
        let others = env::var_os("PATH").unwrap_or_default();
        let path = env::join_paths(env::split_paths(&others).chain([tools::packagers()?]))?;
        run(pytest(checks, "test_conda.py test_images.py")?.env("PATH", path))
    })
}

pub fn check_slurm(checks: &Checks) -> Result<()> {
    as_root("slurm", || {
        // The plug-ins have PMIx, which loads the library by its name for developers.
        tools::from_debian(
            "iproute2 libpmix-dev munge openmpi-bin slurm-wlm-plugins slurmctld slurmd",
        )?;
        run(&mut pytest(checks, "test_slurm.py")?)
    })
}

pub fn check_namespaces(checks: &Checks) -> Result<()> {
    as_root("namespaces", || {
        tools::from_debian("iproute2 openmpi-bin")?;
        run(&mut pytest(checks, "test_namespaces.py")?)
    })
}

fn as_root(stage: &str, check: impl FnOnce() -> Result<()>) -> Result<()> {
    if cfg!(target_os = "linux") && output(&mut command("id", "-u")).as_deref() == Some("0") {
        return check();
    }
    skipped::note(&format!("the stage {stage}"), "it needs root on Linux")
}

fn pytest(checks: &Checks, files: &str) -> Result<Command> {
    run(&mut cargo(&format!("build --locked {WITH_MPI} --bin coracle --example tiny_model")))?;
    let (built, model) = (root().join("target/debug"), root().join("target/tmp/cluster-model"));
    run(command(built.join("examples/tiny_model"), "llama3").arg(&model))?;
    let mut pytest =
        command(tools::pytorch()?, &format!("-m pytest -q -p no:cacheprovider {files}"));
    pytest.env("CORACLE_PROGRAM", built.join("coracle")).env("CORACLE_TINY_MODEL", model);
    pytest.current_dir(root().join("tests/cluster"));
    Ok(checks.on_newest_driver(pytest))
}
