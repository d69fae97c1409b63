//! Builds the wasm modules, and their glue.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::Result;
use serde_json::json;
use wasm_bindgen_cli_support::Bindgen;

use super::{node_tool, order};
use crate::{
    shell::{cargo, root, run},
    tools::{WASM, hidden_paths},
};

/// The package's wasm files, and the feature of `coracle-wasm` that makes each. The slowest is first.
pub(super) const MODULES: [(&str, &str); 6] = [
    ("science", "science-bindings"),
    ("models", "model-bindings"),
    ("extras", "extra-bindings"),
    ("gpu", "gpu-bindings"),
    ("cpu", "cpu-bindings"),
    ("schema", "schema-bindings"),
];

/// The Rust programs behind example pages.
const PAGES: [&str; 2] = ["portable", "check_page"];

/// gzip gains more from code that repeats than from passes that merge it. Sorting by name is the start for [`order`].
const WASM_OPT: &str = "wasm-opt --one-caller-inline-max-function-size=30 --low-memory-unused \
    --zero-filled-memory --skip-pass=merge-similar-functions --skip-pass=local-cse \
    -Oz --gufa --flatten --rereloop -Oz --flatten --rereloop -Oz -Oz \
    --reorder-functions-by-name --strip-debug --strip-producers";

/// It cancels the bonus of a function with one caller at link time, since small functions compress better.
/// Within the core crate, where the kernels are, inlining is as usual.
const LITTLE_INLINING: &str = "-Cllvm-args=-inline-threshold=-14950";

/// All that any module or page asks of the core crate.
const CORE_FEATURES: &str = "coracle/anomaly,coracle/autotune,coracle/check,coracle/compile,coracle/fft,coracle/gpu,\
     coracle/linalg,coracle/models,coracle/onnx,coracle/optimizers,coracle/schema";

#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    /// What ships. Each module has a core of its own, with only the features that it needs.
    Small,
    /// For tests. The modules have the same exports, but they and the pages share one core.
    Quick,
}

impl Build {
    fn profile(self) -> &'static str {
        match self {
            Self::Small => "web",
            Self::Quick => "web-quick",
        }
    }

    /// A cargo command for wasm. Those of one build share what they compile.
    fn cargo(self, what: &str) -> Command {
        match self {
            Self::Small => self.lean_cargo(what),
            Self::Quick => self.lean_cargo(&format!("{what} --features {CORE_FEATURES}")),
        }
    }

    /// The same with no feature of the core that `what` does not ask for.
    fn lean_cargo(self, what: &str) -> Command {
        let profile = self.profile();
        let mut command = cargo(&format!(
            "{what} --locked --target {WASM} --profile {profile} --target-dir target"
        ));
        // Names of the newer scheme tell instances of a generic function apart, so sorting by them works better.
        let mangling = (self == Self::Small).then(|| "-Csymbol-mangling-version=v0".into());
        let flags: Vec<String> = hidden_paths().into_iter().chain(mangling).collect();
        command.arg("--config").arg(format!("target.{WASM}.rustflags={}", json!(flags)));
        command
    }

    /// Returns for each of the [`MODULES`] the folder that has `{name}_bg.wasm` and its glue.
    pub(super) fn modules(self) -> Result<Vec<PathBuf>> {
        // Most of the work keeps to one core, so one module is finished while the next compiles.
        thread::scope(|scope| {
            let mut finishing = Vec::new();
            for (name, feature) in MODULES {
                let built = self.compile_module(feature)?;
                finishing.push(scope.spawn(move || self.finish_module(name, &built)));
            }
            finishing.into_iter().map(|it| it.join().expect("no thread panics")).collect()
        })
    }

    fn compile_module(self, feature: &str) -> Result<Vec<u8>> {
        let mut compile =
            self.cargo(&format!("rustc {} --crate-type cdylib", select_module(feature)));
        if self == Self::Small {
            // Only warnings reach the console, so the code that formats other events can go.
            compile.args(["--features", "tracing/release_max_level_warn", "--", LITTLE_INLINING]);
        }
        run(&mut compile)?;
        Ok(fs::read(self.target().join("coracle_wasm.wasm"))?)
    }

    fn finish_module(self, name: &str, built: &[u8]) -> Result<PathBuf> {
        self.unless_done(name, built, |folder| {
            // The TypeScript finds the file, and wasm-opt needs the functions' names.
            bindgen(name, built)?.omit_default_module_path(true).generate(folder)?;
            let module = folder.join(format!("{name}_bg.wasm"));
            if self == Self::Small {
                run(node_tool(WASM_OPT).arg(&module).arg("-o").arg(&module))?;
                fs::write(&module, order::with_like_functions_together(&fs::read(&module)?)?)?;
            }
            Ok(())
        })
    }

    /// Returns a folder for each of the [`PAGES`]. They do not go through wasm-opt.
    pub(super) fn pages(self) -> Result<Vec<PathBuf>> {
        run(&mut self.cargo(&format!("build {}", select_pages())))?;
        let bind = |name: &&str| {
            let built = fs::read(self.target().join(format!("examples/{name}.wasm")))?;
            self.unless_done(name, &built, |folder| {
                let mut bindgen = bindgen(name, &built)?;
                bindgen.omit_default_module_path(false).remove_name_section(true).generate(folder)
            })
        };
        PAGES.iter().map(bind).collect()
    }

    fn target(self) -> PathBuf {
        root().join("target").join(WASM).join(self.profile())
    }

    /// Has `finish` fill a folder from what cargo built, unless it has done so from the same bytes.
    fn unless_done(
        self,
        name: &str,
        built: &[u8],
        finish: impl FnOnce(&Path) -> Result<()>,
    ) -> Result<PathBuf> {
        let folder = self.target().join("bound").join(name);
        let done = folder.with_extension("input");
        let modified = |file: &Path| fs::metadata(file).and_then(|it| it.modified()).ok();
        let is_current = modified(&done) > modified(&root().join(file!()));
        if !is_current || fs::read(&done)? != built {
            let _ = (fs::remove_file(&done), fs::remove_dir_all(&folder));
            fs::create_dir_all(&folder)?;
            finish(&folder)?;
            fs::write(done, built)?;
        }
        Ok(folder)
    }
}

/// One pass sees all the code. Only `each_module` sees them with the cores that they ship with.
pub fn clippy(each_module: bool) -> Result<()> {
    let features = MODULES.map(|(_, feature)| format!("coracle-wasm/{feature}")).join(",");
    let all = format!("clippy -p coracle-wasm --lib --features {features} {}", select_pages());
    let module =
        |(_, feature)| Build::Quick.lean_cargo(&format!("clippy {}", select_module(feature)));
    let modules = MODULES.into_iter().filter(|_| each_module).map(module);
    let mut commands = [Build::Quick.cargo(&all)].into_iter().chain(modules);
    commands.try_for_each(|mut clippy| run(clippy.args(["--", "-D", "warnings"])))
}

fn select_module(feature: &str) -> String {
    format!("-p coracle-wasm --no-default-features --features {feature}")
}

fn select_pages() -> String {
    format!("-p coracle-examples --example {}", PAGES.join(" --example "))
}

fn bindgen(name: &str, built: &[u8]) -> Result<Bindgen> {
    let mut bindgen = Bindgen::new();
    bindgen.input_bytes(name, built.into()).out_name(name).web(true)?.typescript(true);
    Ok(bindgen)
}
