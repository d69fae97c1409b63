//! `cargo xtask test`

use std::{env, path::Path, process::Command};

use anyhow::Result;

use crate::{
    examples,
    shell::{cargo, command, root, run},
    tools::{self, WASM},
    web,
};

/// What runs on an older driver too, unless all of it does. It has the loops that are long.
const SAMPLE: &[&str] = &["matmul::", "rows::", "attention::", "large_ops::", "llama3", "gpt2"];

/// It takes paths from the caller's folder.
fn program(name: &str) -> Command {
    let mut command = cargo(&format!("run --quiet --locked --bin {name} --manifest-path"));
    command.arg(root().join("Cargo.toml")).arg("--");
    command
}

pub fn conformance() -> Command {
    program("conformance")
}

pub fn amd_stats() -> Result<Command> {
    let mut command = program("amd-stats");
    tools::use_driver(&mut command, Some(&tools::radv()?));
    Ok(command)
}

pub fn run_all(full: bool) -> Result<()> {
    env::set_current_dir(root())?;
    tools::rust()?;
    let ([ruff, mypy], chromium, drivers) =
        (tools::python_linters()?, tools::chromium()?, tools::lavapipes()?);
    tools::node_modules("wasm")?;

    run(&mut cargo("fmt --all --check"))?;
    run(&mut command(&ruff, "check"))?;
    run(&mut command(&ruff, "format --check"))?;
    run(&mut command(&mypy, ""))?;
    run(&mut web::node_tool("biome ci --error-on-warnings .."))?;
    run(&mut cargo("clippy --locked --workspace --all-targets -- -D warnings"))?;
    for features in ["", "--features model-bindings"] {
        let crates = format!("-p coracle -p coracle-wasm --no-default-features {features}");
        run(&mut cargo(&format!("clippy --locked {crates} --target {WASM} -- -D warnings")))?;
    }
    run(cargo("doc --locked --no-deps").env("RUSTDOCFLAGS", "-D warnings"))?;
    web::check_every_method_is_bound()?;

    let tests = |arguments: &str, driver| with_driver(cargo(arguments), driver, full);
    let newest = drivers.first().map(AsRef::as_ref);
    let mut peers = Vec::new();
    if full {
        peers =
            vec![("CORACLE_PYTHON", tools::python()?), ("CORACLE_LLAMA_CPP", tools::llama_cpp()?)];
    }
    let mut all = tests("test --locked --no-fail-fast", newest);
    run(all.env("CORACLE_CHROMIUM", &chromium).envs(peers))?;
    // Lavapipe's subgroups are as wide as its vectors, and it had 8 lanes so far.
    for bits in ["128", "512"].into_iter().filter(|_| newest.is_some()) {
        let filter = if full { "candidates::" } else { "candidates::subgroups::" };
        let mut cases = tests(&format!("test --locked --test suite -- {filter}"), newest);
        run(cases.env("LP_NATIVE_VECTOR_WIDTH", bits))?;
    }
    if cfg!(all(target_os = "linux", target_arch = "x86_64")) {
        run(&mut amd_stats()?)?;
    }
    examples::check(full, |command| with_driver(command, newest, full))?;
    for older in drivers.iter().skip(1) {
        let (filters, left_out) =
            if full { (&[""][..], "more_random") } else { (SAMPLE, "hardware --skip splitting::") };
        for filter in filters {
            let skips = format!("--skip browser:: --skip cpu --skip {left_out}");
            run(&mut tests(
                &format!("test --locked --test suite -- {skips} {filter}"),
                Some(older),
            ))?;
        }
    }
    if let Some(folder) = env::var_os("CORACLE_REFERENCE_DIR").filter(|it| !it.is_empty()) {
        let sample = if full { "--every 5" } else { "--every 29" };
        let everywhere = [("--device cpu".into(), newest), ("--device gpu".into(), newest)];
        let hardware = (format!("--device gpu --hardware-kernels {sample}"), newest);
        let in_tiles = [
            ("--device cpu --tiles-of 32".into(), newest),
            ("--device gpu --tiles-of 256 --every 29".into(), newest),
        ];
        let older =
            drivers.iter().skip(1).map(|it| (format!("--device gpu {sample}"), Some(it.as_path())));
        for (arguments, driver) in
            everywhere.into_iter().chain([hardware]).chain(in_tiles).chain(older)
        {
            let mut command = with_driver(conformance(), driver, full);
            run(command
                .arg(Path::new(&folder).join("conformance/ops.jsonl.gz"))
                .args(arguments.split(' ')))?;
        }
    } else {
        eprintln!("\nThe conformance cases are skipped: CORACLE_REFERENCE_DIR is not set.");
    }
    in_browsers(&chromium, newest, full)?;
    eprintln!("\nAll checks passed.");
    Ok(())
}

/// The tests compare with the native programs, which are built by now.
fn in_browsers(chromium: &Path, driver: Option<&Path>, full: bool) -> Result<()> {
    web::build()?;
    web::check_sizes()?;
    web::build_benchmark()?;
    tools::node_modules("tests/browser")?;
    run(&mut cargo("build --locked --bins --examples"))?;
    let minutes = if full { 60 } else { 8 };
    let node = format!(
        "--test --test-concurrency=1 --test-reporter=spec --test-timeout={}",
        minutes * 60_000
    );
    let node = command("node", &node);
    let mut tests = with_driver(node, driver, full);
    tests.env("CORACLE_CHROMIUM", chromium).env("CORACLE_FIREFOX", tools::firefox()?);
    run(tests.current_dir("tests/browser"))
}

fn with_driver(mut command: Command, driver: Option<&Path>, full: bool) -> Command {
    let required = env::var("CORACLE_TEST_REQUIRE").unwrap_or_default();
    command.env("CORACLE_TEST_REQUIRE", format!("gpu,chromium,{required}"));
    // Tuning would change the last bits of what the examples give.
    command.env("CORACLE_AUTOTUNE", "0").env("CORACLE_CACHE", root().join("target/tmp/cache"));
    command.envs(full.then_some(("CORACLE_TEST_FULL", "1")));
    tools::use_driver(&mut command, driver);
    command
}
