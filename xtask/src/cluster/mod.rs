//! The checks that run under Open MPI.

mod sites;

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

pub use self::sites::{check_images, check_namespaces, check_slurm};
use crate::{
    shell::{cargo, command, output, root, run},
    skipped,
    test::Checks,
    tools,
};

pub const WITH_MPI: &str = "--features coracle-native/mpi";

pub fn check(checks: &Checks) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skipped::note("the stage mpi", "it needs Linux");
    }
    let mpirun = tools::open_mpi()?;
    let tests = |arguments: &str| {
        let mut tests = checks.tests(arguments);
        tests.env("CORACLE_MPIRUN", &mpirun).env("CORACLE_TEST_REQUIRE", "gpu,mpirun");
        tests
    };
    run(&mut tests("--test cli -- ranks::a_build_without_mpi"))?;
    run(&mut tests(&format!("{WITH_MPI} --test cli -- ranks::")))?;
    check_example(&mpirun)
}

/// It starts on two ranks, and goes on with three.
fn check_example(mpirun: &Path) -> Result<()> {
    run(&mut cargo(&format!("build --locked {WITH_MPI} --example fashion_mnist")))?;
    let (data, out) = (tools::fashion_mnist()?, root().join("target/tmp/ranks"));
    let _ = fs::remove_dir_all(&out);
    let train = |flags: &str| -> Command {
        let mut job = command(
            mpirun,
            "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader",
        );
        job.args(flags.split(' ')).arg("--data").arg(data).arg("--out").arg(&out);
        job
    };
    let example = "target/debug/examples/fashion_mnist --device cpu";
    run(&mut train(&format!("-np 2 {example} --steps 20")))?;
    let printed = output(&mut train(&format!("-np 3 {example} --steps 60 --resume")))
        .context("it does not resume")?;
    eprintln!("fashion_mnist on three ranks: {printed}");
    let accuracy: f64 =
        printed.rsplit(' ').next().unwrap_or_default().trim_end_matches('%').parse()?;
    ensure!(
        printed.lines().count() == 1 && accuracy >= 70.0,
        "it does not learn, or every rank prints"
    );
    Ok(())
}
