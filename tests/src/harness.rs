//! Lists and runs tests. The built-in harness cannot report a test as skipped when the machine
//! turns out to lack what it needs.

use std::{
    env,
    fs::File,
    io::Write,
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    process::{Command, ExitCode},
    sync::LazyLock,
};

use coracle::{Device, DeviceChoice, DeviceKind};
use coracle_native::Wait;
use libtest_mimic::{Arguments, Trial};

use crate::devices::Setup;

/// What a test returns.
pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

/// Something without which a test is skipped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    /// Any GPU adapter.
    Gpu,
    /// The folder that `CORACLE_REFERENCE_DIR` names, and the network for the models in it.
    Reference,
    /// The browser that `CORACLE_CHROMIUM` names.
    Chromium,
    /// The interpreter that `CORACLE_PYTHON` names, with PyTorch, transformers, PEFT, sentence-transformers, timm, gguf, SciPy and TensorBoard.
    Python,
    /// The interpreter that `CORACLE_ONNX` names, with onnx 1.22.0 and ONNX Runtime.
    Onnx,
    /// The folder of llama.cpp's programs, which `CORACLE_LLAMA_CPP` names.
    LlamaCpp,
    /// The folder of llama.cpp's source, which `CORACLE_LLAMA_SOURCE` names.
    LlamaSource,
    /// The `spirv-val` that `CORACLE_SPIRV_VAL` names.
    SpirvVal,
    /// The folder that `CORACLE_POWER` names, with a build for ppc64le. `QEMU_LD_PREFIX` is its sysroot.
    Power,
    /// The launcher that `CORACLE_MPIRUN` names, which is Open MPI's.
    Mpirun,
    /// `CORACLE_TEST_FULL`, for tests that are too slow for every run.
    Full,
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// A file of the reference material.
pub fn reference(file: &str) -> PathBuf {
    variable("CORACLE_REFERENCE_DIR").expect("the test declares its need").join(file)
}

/// The browser's executable.
pub fn chromium() -> PathBuf {
    variable("CORACLE_CHROMIUM").expect("the test declares its need")
}

/// Python's executable.
pub fn python() -> PathBuf {
    variable("CORACLE_PYTHON").expect("the test declares its need")
}

/// Runs a script of `tests/python`, and gives what it prints.
pub fn run_python(script: &str, arguments: &[&Path]) -> Outcome<Vec<u8>> {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("python").join(script);
    let output = Command::new(python()).arg(script).args(arguments).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

/// The interpreter that has onnx.
pub fn onnx_python() -> PathBuf {
    variable("CORACLE_ONNX").expect("the test declares its need")
}

/// The folder of llama.cpp's programs.
pub fn llama_cpp() -> PathBuf {
    variable("CORACLE_LLAMA_CPP").expect("the test declares its need")
}

/// The folder of llama.cpp's source.
pub fn llama_source() -> PathBuf {
    variable("CORACLE_LLAMA_SOURCE").expect("the test declares its need")
}

/// The validator's executable.
pub fn spirv_val() -> PathBuf {
    variable("CORACLE_SPIRV_VAL").expect("the test declares its need")
}

/// Open MPI's launcher.
pub fn mpirun() -> PathBuf {
    variable("CORACLE_MPIRUN").expect("the test declares its need")
}

/// The folder of the build for ppc64le.
pub fn power() -> PathBuf {
    variable("CORACLE_POWER").expect("the test declares its need")
}

impl Need {
    fn is_met(self) -> bool {
        static HAS_GPU: LazyLock<bool> =
            LazyLock::new(|| Device::list().wait().iter().any(|it| it.kind != DeviceKind::Cpu));
        match self {
            Self::Gpu => *HAS_GPU,
            Self::Reference => variable("CORACLE_REFERENCE_DIR").is_some(),
            Self::Chromium => variable("CORACLE_CHROMIUM").is_some(),
            Self::Python => variable("CORACLE_PYTHON").is_some(),
            Self::Onnx => variable("CORACLE_ONNX").is_some(),
            Self::LlamaCpp => variable("CORACLE_LLAMA_CPP").is_some(),
            Self::LlamaSource => variable("CORACLE_LLAMA_SOURCE").is_some(),
            Self::SpirvVal => variable("CORACLE_SPIRV_VAL").is_some(),
            Self::Power => variable("CORACLE_POWER").is_some(),
            Self::Mpirun => variable("CORACLE_MPIRUN").is_some(),
            Self::Full => variable("CORACLE_TEST_FULL").is_some(),
        }
    }

    /// Why a test is skipped without it.
    fn lack(self) -> &'static str {
        match self {
            Self::Gpu => "there is no GPU",
            Self::Reference => "CORACLE_REFERENCE_DIR is not set",
            Self::Chromium => "CORACLE_CHROMIUM is not set",
            Self::Onnx => "CORACLE_ONNX is not set",
            Self::SpirvVal => "CORACLE_SPIRV_VAL is not set",
            Self::Power => "it runs in the stage ppc64le",
            Self::Mpirun => "it runs in the stage mpi",
            Self::Python | Self::LlamaCpp | Self::LlamaSource | Self::Full => {
                "it runs under --full"
            }
        }
    }

    /// `CORACLE_TEST_REQUIRE` lists the needs whose lack is a failure, such as `gpu,reference`.
    fn is_required(self) -> bool {
        let list = env::var("CORACLE_TEST_REQUIRE").unwrap_or_default();
        list.split(',').any(|name| name.eq_ignore_ascii_case(&format!("{self:?}")))
    }
}

/// The tests of one binary.
#[derive(Default)]
pub struct Suite {
    /// Each with what it lacks, if it is skipped for that.
    trials: Vec<(Trial, Option<Need>)>,
}

/// A function's path without its crate.
pub fn name_of<F>(function: &F) -> &'static str {
    let path = std::any::type_name_of_val(function);
    path.split_once("::").map_or(path, |(_, rest)| rest)
}

impl Suite {
    /// Adds a test under its function's name.
    pub fn add(&mut self, needs: &[Need], test: impl FnOnce() -> Outcome + Send + 'static) {
        self.add_named(name_of(&test).into(), needs, test);
    }

    /// Adds a test once for each set-up, which share their devices with other tests.
    pub fn add_on(
        &mut self,
        setups: &[Setup],
        test: impl Fn(&Device) -> Outcome + Copy + Send + 'static,
    ) {
        for &setup in setups {
            let name = format!("{}::{}", name_of(&test), setup.name());
            self.add_named(name, setup.needs(), move || test(&setup.shared()));
        }
    }

    /// Adds a test for the CPU and for the best GPU, which it opens as it likes.
    pub fn add_on_both(&mut self, test: impl Fn(DeviceChoice) -> Outcome + Copy + Send + 'static) {
        self.add_named(format!("{}::cpu", name_of(&test)), &[], move || test(DeviceChoice::Cpu));
        self.add_named(format!("{}::gpu", name_of(&test)), &[Need::Gpu], move || {
            test(DeviceChoice::Gpu(0))
        });
    }

    /// Adds a test under any name.
    pub fn add_named(
        &mut self,
        name: String,
        needs: &[Need],
        test: impl FnOnce() -> Outcome + Send + 'static,
    ) {
        let lacking: Vec<Need> = needs.iter().copied().filter(|need| !need.is_met()).collect();
        let skipped_for = lacking.iter().copied().find(|need| !need.is_required());
        let trial = Trial::test(name.clone(), move || {
            let outcome = match lacking.is_empty() {
                true => run_catching(test),
                false => Err(format!("this machine lacks {lacking:?}")),
            };
            Ok(outcome.inspect_err(|message| note_failure(&name, message))?)
        });
        self.trials.push((trial.with_ignored_flag(skipped_for.is_some()), skipped_for));
    }

    /// For tests that must have the process to themselves.
    pub fn run_one_by_one(self) -> ExitCode {
        self.run_with(&Arguments { test_threads: Some(1), ..Arguments::from_args() })
    }

    /// Takes the usual arguments of a test binary.
    pub fn run(self) -> ExitCode {
        self.run_with(&Arguments::from_args())
    }

    fn run_with(self, arguments: &Arguments) -> ExitCode {
        if !arguments.list {
            let chosen = self.trials.iter().filter(|(trial, _)| !arguments.is_filtered_out(trial));
            let line = |(trial, need): &(Trial, Option<Need>)| {
                format!("{}\t{}\n", trial.name(), need.map_or("", Need::lack))
            };
            append_to("CORACLE_TEST_LOG", &chosen.map(line).collect::<String>());
        }
        let trials = self.trials.into_iter().map(|(trial, _)| trial).collect();
        libtest_mimic::run(arguments, trials).exit_code()
    }
}

/// The error is the message of the test's error or panic.
fn run_catching(test: impl FnOnce() -> Outcome) -> Result<(), String> {
    let outcome = catch_unwind(AssertUnwindSafe(test)).map_err(|panic| {
        let formatted = panic.downcast_ref::<String>().map(String::as_str);
        format!("it panicked: {}", formatted.or(panic.downcast_ref().copied()).unwrap_or_default())
    })?;
    outcome.map_err(|error| error.to_string())
}

fn note_failure(name: &str, message: &str) {
    append_to("CORACLE_TEST_FAILURES", &format!("{name}: {}\n", message.replace('\n', " ")));
}

/// Adds to the log that an environment variable names, if it is set.
fn append_to(log: &str, lines: &str) {
    if let Some(path) = variable(log) {
        let file = File::options().create(true).append(true).open(path);
        file.and_then(|mut it| it.write_all(lines.as_bytes())).expect("the log can be written");
    }
}

/// Checks that a message holds each of some words.
#[track_caller]
pub fn assert_mentions(message: &str, words: &[&str]) {
    for word in words {
        assert!(message.contains(word), "{word:?} is not in: {message}");
    }
}

/// Checks that a call failed with a message that holds each of some words.
#[track_caller]
pub fn assert_refused<T>(outcome: coracle::Result<T>, words: &[&str]) {
    match outcome {
        Ok(_) => panic!("it succeeded, and should have said {words:?}"),
        Err(error) => assert_mentions(&error.to_string(), words),
    }
}
