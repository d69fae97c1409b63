//! Installs the programs of a cluster. Only root gets this far.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::shell::{command, output, root, run};

pub fn from_debian(packages: &str) -> Result<()> {
    let states = output(
        command("dpkg-query", "--show --showformat=${db:Status-Status},").args(packages.split(' ')),
    );
    if states.is_some_and(|it| it.split_terminator(',').all(|it| it == "installed")) {
        return Ok(());
    }
    let apt =
        |action: &str| run(command("apt-get", action).env("DEBIAN_FRONTEND", "noninteractive"));
    apt("update -qq")
        .and_then(|()| apt(&format!("install -y -qq --no-install-recommends {packages}")))
        .with_context(|| format!("this stage needs Debian's packages {packages}"))
}

/// The folder with Apptainer and rattler-build.
pub fn packagers() -> Result<PathBuf> {
    let folder = root().join("target/tools/packagers");
    let programs = folder.join("bin");
    if !["apptainer", "rattler-build"].iter().all(|it| programs.join(it).is_file()) {
        let create = "create -y -q --override-channels -c conda-forge apptainer rattler-build -p";
        run(command("micromamba", create).arg(folder)).context("this stage needs micromamba")?;
    }
    Ok(programs)
}
