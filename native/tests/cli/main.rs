//! Tests of the `coracle` command, on tiny models and a hub of their own.

mod changed_files;
mod check;
mod commands;
mod downloads;
mod failures;
mod families;
mod finetune;
mod full_size;
mod input;
mod lost_work;
mod manual;
mod memory;
mod model_files;
mod onnx;
mod placement;
mod power;
mod quantised;
mod rank_programs;
mod ranks;
mod released;

use std::{
    io::Write,
    path::Path,
    process::{Command, ExitCode, Stdio},
};

use coracle_tests::harness::{Outcome, Suite, assert_mentions};
use serde_json::Value;

fn main() -> ExitCode {
    if let Ok(name) = std::env::var(rank_programs::VARIABLE) {
        return rank_programs::main(&name);
    }
    let mut suite = Suite::default();
    commands::register(&mut suite);
    check::register(&mut suite);
    power::register(&mut suite);
    failures::register(&mut suite);
    families::register(&mut suite);
    finetune::register(&mut suite);
    manual::register(&mut suite);
    memory::register(&mut suite);
    onnx::register(&mut suite);
    placement::register(&mut suite);
    ranks::register(&mut suite);
    quantised::register(&mut suite);
    full_size::register(&mut suite);
    downloads::register(&mut suite);
    changed_files::register(&mut suite);
    released::register(&mut suite);
    lost_work::register(&mut suite);
    input::register(&mut suite);
    model_files::register(&mut suite);
    suite.run()
}

/// One run of the command. It stays off the network, and away from the user's cache and token.
struct Run {
    command: Command,
    input: String,
}

fn coracle(arguments: &[&str]) -> Run {
    let other_build = std::env::var_os("CORACLE_PROGRAM");
    let mut command = Command::new(other_build.unwrap_or(env!("CARGO_BIN_EXE_coracle").into()));
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        if upper.starts_with("HF_") || upper.ends_with("_PROXY") || upper == "CORACLE_LOG" {
            command.env_remove(name);
        }
    }
    let home = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-models");
    command.args(arguments).env("HF_HUB_OFFLINE", "1").env("HF_HOME", &home);
    command.env("CORACLE_CACHE", home.with_file_name("cache")).env("CORACLE_AUTOTUNE", "0");
    Run { command, input: String::new() }
}

/// `generate`, with the model in a folder.
fn generate(model: &Path) -> Run {
    let mut run = coracle(&["generate", "--prompt", "Hello", "--max-tokens", "6"]);
    run.command.arg(model);
    run
}

impl Run {
    fn args(mut self, arguments: &[&str]) -> Self {
        self.command.args(arguments);
        self
    }

    fn path(mut self, flag: &str, path: &Path) -> Self {
        self.command.arg(flag).arg(path);
        self
    }

    /// Starts it, and kills it once it `is_ripe`, given its process id.
    fn kill_when(mut self, is_ripe: impl Fn(u32) -> bool) -> Outcome {
        let mut child = self.command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        while !is_ripe(child.id()) {
            assert_eq!(child.try_wait()?, None, "it ended before it could be killed");
            std::thread::yield_now();
        }
        child.kill()?;
        Ok(child.wait().map(drop)?)
    }

    /// As on a full disk, no file can grow past a few hundred kilobytes.
    fn with_small_files(self) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", "trap '' XFSZ; ulimit -f 500; exec \"$@\"", "sh"]);
        command.arg(self.command.get_program());
        self.through(command)
    }

    /// Gives its arguments and variables to another command.
    fn through(self, mut command: Command) -> Self {
        command.args(self.command.get_args());
        command.envs(self.command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        Self { command, ..self }
    }

    fn env(mut self, name: &str, value: impl AsRef<std::ffi::OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    /// The exit code, stdout and stderr.
    fn output(mut self) -> Outcome<(Option<i32>, String, String)> {
        let piped =
            self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn()?;
        child.stdin.take().ok_or("it has no stdin")?.write_all(self.input.as_bytes())?;
        let output = child.wait_with_output()?;
        let (stdout, stderr) =
            (String::from_utf8(output.stdout)?, String::from_utf8(output.stderr)?);
        Ok((output.status.code(), stdout, stderr))
    }

    /// Its stdout and stderr.
    fn succeeds(self) -> Outcome<(String, String)> {
        let (code, stdout, stderr) = self.output()?;
        assert_eq!(code, Some(0), "{stderr}");
        Ok((stdout, stderr))
    }

    fn json(self) -> Outcome<Value> {
        Ok(serde_json::from_str(&self.args(&["--json"]).succeeds()?.0)?)
    }

    /// Checks for a plain failure whose message has some words, and returns stderr.
    fn fails_with(self, words: &[&str]) -> Outcome<String> {
        let (code, stdout, stderr) = self.output()?;
        assert!(matches!(code, Some(1 | 2)) && !stderr.contains("panicked"), "{code:?}: {stderr}");
        assert_eq!(stdout, "");
        assert_mentions(&stderr, words);
        Ok(stderr)
    }
}
