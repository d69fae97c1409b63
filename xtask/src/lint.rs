//! The checks that run none of the code.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::{
    cluster::WITH_MPI,
    layers, methods,
    shell::{cargo, command, output, root, run},
    tools, web,
};

const MAX_CRATES: usize = 130;

/// It needs none of the drivers that the tests do.
pub fn run_alone() -> Result<()> {
    std::env::set_current_dir(root())?;
    tools::rust()?;
    check(false)
}

pub fn check(is_full: bool) -> Result<()> {
    run(&mut cargo("test --locked --quiet --profile quick --package xtask"))?;
    layers::check(&root().join("core/src"))?;
    let [ruff, mypy] = tools::python_linters()?;
    tools::node_modules("wasm")?;
    run(&mut cargo("fmt --all --check"))?;
    run(&mut command(&ruff, "check"))?;
    run(&mut command(&ruff, "format --check"))?;
    run(&mut command(&mypy, ""))?;
    run(&mut command(tools::actionlint()?, ".github/workflows/ci.yml"))?;
    run(&mut web::node_tool("biome ci --error-on-warnings .."))?;
    check_dependencies()?;
    // The workspace has tests/outsider, which holds `models` and `onnx` to the public API.
    // The build for the CPU alone has the code that stands in for MPI.
    for what in [
        &format!("--workspace --all-targets {WITH_MPI}"),
        "-p coracle -p coracle-native --no-default-features --features cli",
    ] {
        run(&mut cargo(&format!("clippy --locked {what} -- -D warnings")))?;
    }
    web::clippy(is_full)?;
    run(cargo("doc --locked --no-deps --features coracle/ndarray")
        .env("RUSTDOCFLAGS", "-D warnings"))?;
    methods::check()
}

/// All that a build compiles, as names with versions.
fn crates(selection: &str) -> Result<BTreeSet<String>> {
    let tree = format!("tree --locked --edges normal,build --prefix none {selection}");
    let lines = output(&mut cargo(&tree)).with_context(|| format!("`cargo {tree}` failed"))?;
    let listed = lines.lines().filter(|it| !it.is_empty());
    Ok(listed.map(|it| it.split(' ').take(2).collect::<Vec<_>>().join(" ")).collect())
}

fn check_dependencies() -> Result<()> {
    let count = crates("-p coracle -p coracle-native --no-default-features --features gpu")?.len();
    let alone = crates("-p coracle")?;
    eprintln!("\nTensors take {} crates, and {count} with blocking calls and files.", alone.len());
    ensure!(alone.len().max(count) <= MAX_CRATES, "that is more than {MAX_CRATES}");

    let has_wgpu =
        |it: &BTreeSet<String>| it.iter().any(|it| it.contains("wgpu") || it.contains("naga"));
    let for_cpu = crates("-p coracle-native --no-default-features --features cli --target all")?;
    ensure!(has_wgpu(&alone) && !has_wgpu(&for_cpu), "the build for the CPU alone has wgpu");
    Ok(())
}
