//! `cargo xtask test`

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};

use crate::{
    cluster, cross, dist, docs, examples, failed, lint, packages, python,
    shell::{cargo, command, root, run},
    skipped::{self, NO_REFERENCE},
    tools, validation, web,
};

/// What runs on an older driver too, unless all of it does. It has the loops that are long.
const SAMPLE: &[&str] =
    &["matmul::", "rows::", "attention::", "large_ops::", "long_loops", "llama3", "gpt2"];

type Stage = (&'static str, fn(&Checks) -> Result<()>);

const STAGES: &[Stage] = &[("lint", |it| lint::check(it.is_full)), ("tests", Checks::all_tests)];

/// These mostly wait, or keep to one core, so they run beside those above.
const SIDE_STAGES: &[Stage] = &[
    ("browsers", Checks::in_browsers),
    ("amd", |checks| match cross::CAN_EMULATE {
        true => run(amd_stats()?.args((!checks.is_full).then_some("--defaults"))),
        false => skipped::note("the stage amd", cross::NEEDS_EMULATION),
    }),
    ("examples", |checks| {
        examples::check(checks.is_full, |it| checks.prepare(it, checks.newest()))
    }),
    ("conformance", Checks::conformance),
    ("python", python::check),
];

/// It changes which build of the command there is, so nothing runs beside it.
const LAST_STAGES: &[Stage] = &[("mpi", cluster::check)];

const SLOW_STAGES: &[Stage] = &[
    ("subgroups", Checks::other_subgroup_widths),
    ("older-driver", Checks::older_drivers),
    ("macos-windows", |_| cross::check_other_systems()),
    ("neon", |_| cross::test_neon()),
    ("ppc64le", cross::test_on_power),
    ("sizes", |_| web::build(web::Build::Small).and_then(|()| web::check_sizes())),
    ("validation", validation::check),
    ("msrv", |_| packages::check_oldest_rust()),
    ("packages", packages::check),
    ("pip", python::check_installs),
    ("dist", dist::check),
    ("docs", |it| docs::build(it.is_full)),
    ("namespaces", cluster::check_namespaces),
    ("slurm", cluster::check_slurm),
    ("image", cluster::check_images),
];

pub struct Checks {
    pub is_full: bool,
    /// Newest first.
    drivers: Vec<PathBuf>,
    onnx: PathBuf,
}

/// It takes paths from the caller's folder.
fn program(name: &str) -> Command {
    let mut command = cargo(&format!("run --quiet --locked --example {name} --manifest-path"));
    command.arg(root().join("Cargo.toml")).arg("--");
    command
}

pub fn conformance() -> Command {
    program("conformance")
}

pub fn amd_stats() -> Result<Command> {
    let mut command = program("amd-stats");
    command.envs(tools::radv()?);
    Ok(command)
}

/// `only` names stages, with commas between them.
pub fn run_all(is_full: bool, only: Option<&str>) -> Result<()> {
    let all = [STAGES, SIDE_STAGES, LAST_STAGES, SLOW_STAGES].concat();
    let names: Vec<_> = all.iter().map(|(name, _)| *name).collect();
    let usual = &names[..names.len() - if is_full { 0 } else { SLOW_STAGES.len() }];
    let wanted = only.map_or(usual.into(), |it| it.split(',').collect::<Vec<_>>());
    ensure!(wanted.iter().all(|it| names.contains(it)), "the stages are {}", names.join(","));

    env::set_current_dir(root())?;
    skipped::start()?;
    failed::start()?;
    for name in names.iter().filter(|name| !wanted.contains(name)) {
        let why = if usual.contains(name) { "--only leaves it out" } else { skipped::NOT_FULL };
        skipped::note(&format!("the stage {name}"), why)?;
    }
    tools::rust()?;
    let checks = Checks { is_full, drivers: tools::lavapipes()?, onnx: tools::onnx()? };
    // The stages are long, so one run should find all that is wrong.
    let run_stage = |(name, stage): &Stage| {
        let started = Instant::now();
        let failure = stage(&checks).err().map(|error| format!("in the stage {name}: {error:#}"));
        failure.iter().for_each(|it| eprintln!("\nerror: {it}"));
        (format!("{name} {} s", started.elapsed().as_secs()), failure)
    };
    let in_turn = |stages: &[Stage]| -> Vec<_> {
        stages.iter().filter(|(name, _)| wanted.contains(name)).map(run_stage).collect()
    };
    let mut outcomes = Vec::new();
    thread::scope(|scope| {
        let beside = scope.spawn(|| in_turn(SIDE_STAGES));
        outcomes.extend(in_turn(STAGES));
        outcomes.extend(beside.join().expect("no stage panics"));
    });
    outcomes.extend(in_turn(&[LAST_STAGES, SLOW_STAGES].concat()));
    let (times, failures): (Vec<_>, Vec<_>) = outcomes.into_iter().unzip();
    let failures: Vec<_> = failures.into_iter().flatten().collect();
    eprintln!("\nThe stages took: {}.", times.join(", "));
    let skips = skipped::summary()?;
    skips.iter().chain(&failed::summary()?).for_each(|line| eprintln!("{line}"));
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    match skips.is_empty() {
        true => eprintln!("All checks passed."),
        false => eprintln!("No check failed, but those above were skipped."),
    }
    Ok(())
}

impl Checks {
    fn newest(&self) -> Option<&Path> {
        self.drivers.first().map(AsRef::as_ref)
    }

    fn prepare(&self, mut command: Command, driver: Option<&Path>) -> Command {
        let required = env::var("CORACLE_TEST_REQUIRE").unwrap_or_default();
        command.env("CORACLE_TEST_REQUIRE", format!("gpu,chromium,spirvval,onnx,{required}"));
        command.env("CORACLE_ONNX", &self.onnx).env("CORACLE_TEST_LOG", skipped::log());
        command.env("CORACLE_TEST_FAILURES", failed::log());
        // Tuning would change the last bits of what the examples give.
        command.env("CORACLE_AUTOTUNE", "0").env("CORACLE_CACHE", root().join("target/tmp/cache"));
        command.envs(self.is_full.then_some(("CORACLE_TEST_FULL", "1")));
        let both = env::join_paths(&self.drivers).ok().filter(|_| self.drivers.len() > 1);
        command.envs(both.map(|it| ("CORACLE_TWO_DRIVERS", it)));
        tools::use_driver(&mut command, driver);
        command
    }

    pub fn on_newest_driver(&self, command: Command) -> Command {
        self.prepare(command, self.newest())
    }

    /// `cargo test` on the newest driver.
    pub fn tests(&self, arguments: &str) -> Command {
        self.prepare(cargo(&format!("test --locked {arguments}")), self.newest())
    }

    /// Has another build of the command generate text, on the GPU too if it has that.
    pub fn try_command(&self, program: &Path, has_gpu: bool) -> Result<()> {
        let mut tests = self.tests("--test cli -- generate_streams");
        run(tests.env("CORACLE_PROGRAM", program))?;
        let mut on_gpu = self.tests("--test cli -- a_budget_changes_no_token");
        if has_gpu { run(on_gpu.env("CORACLE_PROGRAM", program)) } else { Ok(()) }
    }

    fn all_tests(&self) -> Result<()> {
        let mut tests = self.tests("--no-fail-fast");
        tests
            .env("CORACLE_CHROMIUM", tools::chromium()?)
            .env("CORACLE_SPIRV_VAL", tools::spirv_val()?);
        if self.is_full {
            tests
                .env("CORACLE_PYTHON", tools::python()?)
                .env("CORACLE_LLAMA_CPP", tools::llama_cpp()?)
                .env("CORACLE_LLAMA_SOURCE", tools::llama_source()?);
        }
        run(&mut tests)
    }

    /// Lavapipe's subgroups are as wide as its vectors, which have 8 lanes otherwise.
    fn other_subgroup_widths(&self) -> Result<()> {
        let filter = if self.is_full { "candidates::" } else { "candidates::subgroups::" };
        if self.newest().is_none() {
            return skipped::note("the stage subgroups", "it needs lavapipe");
        }
        for bits in ["128", "512"] {
            run(self
                .tests(&format!("--test suite -- {filter}"))
                .env("LP_NATIVE_VECTOR_WIDTH", bits))?;
        }
        Ok(())
    }

    fn older_drivers(&self) -> Result<()> {
        if self.drivers.len() < 2 {
            return skipped::note("the stage older-driver", "it needs two versions of lavapipe");
        }
        let (filters, left_out) = match self.is_full {
            true => (&[""][..], "more_random"),
            false => (SAMPLE, "hardware --skip splitting::"),
        };
        let skips = format!("--skip browser:: --skip translation:: --skip cpu --skip {left_out}");
        for older in self.drivers.iter().skip(1) {
            for filter in filters {
                let tests = cargo(&format!("test --locked --test suite -- {skips} {filter}"));
                run(&mut self.prepare(tests, Some(older)))?;
            }
        }
        Ok(())
    }

    fn conformance(&self) -> Result<()> {
        let Some(folder) = skipped::reference_folder() else {
            return skipped::note("the stage conformance", NO_REFERENCE);
        };
        let sample = if self.is_full { "--every 5" } else { "--every 29" };
        let on_newest = [
            "--device cpu".into(),
            "--device gpu".into(),
            format!("--device gpu --hardware-kernels {sample}"),
            "--device cpu --tiles-of 32".into(),
            "--device gpu --tiles-of 256 --every 29".into(),
        ];
        let older = self.drivers.iter().skip(1);
        let on_older = older.map(|it| (format!("--device gpu {sample}"), Some(it.as_path())));
        for (arguments, driver) in
            on_newest.map(|it| (it, self.newest())).into_iter().chain(on_older)
        {
            for file in ["ops.jsonl.gz", "ops-more.jsonl.gz"] {
                let cases = folder.join("conformance").join(file);
                // Tiny tiles make thousands of dispatches of a factorisation.
                let is_slow =
                    file.contains("more") && arguments.ends_with("--tiles-of 32") && !self.is_full;
                let fewer = if is_slow { &["--every", "11"][..] } else { &[] };
                run(self
                    .prepare(conformance(), driver)
                    .arg(cases)
                    .args(arguments.split(' '))
                    .args(fewer))?;
            }
        }
        Ok(())
    }

    /// The tests compare with the native programs.
    fn in_browsers(&self) -> Result<()> {
        web::build(if self.is_full { web::Build::Small } else { web::Build::Quick })?;
        web::build_benchmark()?;
        tools::node_modules("tests/browser")?;
        tools::fashion_mnist()?;
        run(&mut cargo("build --locked --bins --examples"))?;
        let timeout = if self.is_full { 60 } else { 8 } * 60_000;
        let reporters = "--test-reporter=spec --test-reporter-destination=stdout \
            --test-reporter=./support/reporter.js --test-reporter-destination=stderr";
        let node = format!("--test --test-concurrency=1 {reporters} --test-timeout={timeout}");
        let mut tests = self.prepare(command("node", &node), self.newest());
        tests.env("CORACLE_CHROMIUM", tools::chromium()?).env("CORACLE_FIREFOX", tools::firefox()?);
        tests.envs(tools::deno_and_bun()?.map(|it| ("CORACLE_RUNTIMES", it)));
        if self.is_full {
            tests.env("CORACLE_PYTHON", tools::python()?);
        }
        run(tests.current_dir("tests/browser"))
    }
}
