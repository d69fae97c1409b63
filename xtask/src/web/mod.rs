//! `cargo xtask web`: builds the npm package into `wasm/pkg`, and the example pages into `target/site`.

mod module;
mod ops;
mod order;
mod server;
mod sizes;

use std::{env, fs, path::Path, process::Command};

use anyhow::Result;

pub use self::{
    module::{Build, clippy},
    ops::has_row,
    server::serve,
    sizes::{check_sizes, print_sizes},
};
use crate::{
    shell::{command, root, run},
    tools::{self, NPM},
};

const GENERATED: &str = "wasm/ts/generated";
const PACKAGE: &str = "wasm/pkg";
const SITE: &str = "target/site";

/// The oldest browsers with wasm SIMD and module workers. No newer syntax is shipped.
const ESBUILD: &str =
    "esbuild --bundle --format=esm --target=safari16.4,firefox114,chrome91 --log-level=warning";

/// The glue takes these for globals, which in Node they are not.
const ERROR_CLASSES: &str =
    r#"import { GPUInternalError, GPUOutOfMemoryError, GPUValidationError } from "../webgpu.js";"#;

/// A page finds the package in a folder beside it.
const LINK_PACKAGE: &str = "--alias:coracle=./coracle/index.js \
    --alias:coracle/graphs=./coracle/graphs.js --alias:coracle/models=./coracle/models.js --external:./coracle/* \
    --alias:rust/portable=./rust/portable.js --alias:rust/check_page=./rust/check_page.js --external:./rust/*";

/// One of the programs that `wasm/package.json` lists.
pub fn node_tool(arguments: &str) -> Command {
    let mut command = command(NPM, &format!("exec --no -- {arguments}"));
    command.current_dir(root().join("wasm"));
    command
}

pub fn build(build: Build) -> Result<()> {
    env::set_current_dir(root())?;
    tools::rust()?;
    tools::node_modules("wasm")?;
    for folder in [GENERATED, PACKAGE, SITE] {
        let _ = fs::remove_dir_all(folder);
        fs::create_dir_all(folder)?;
    }
    ops::generate(Path::new(GENERATED))?;
    for ((name, _), module) in module::MODULES.into_iter().zip(build.modules()?) {
        let glue = fs::read_to_string(module.join(format!("{name}.js")))?;
        fs::write(format!("{GENERATED}/{name}.js"), format!("{ERROR_CLASSES}\n{glue}"))?;
        fs::copy(module.join(format!("{name}.d.ts")), format!("{GENERATED}/{name}.d.ts"))?;
        fs::copy(module.join(format!("{name}_bg.wasm")), format!("{PACKAGE}/{name}.wasm"))?;
    }
    package()?;
    site(build)
}

fn package() -> Result<()> {
    run(&mut node_tool("tsc"))?;
    // Not with --line-limit: that can break the `new URL(...)` by which bundlers find wasm files.
    let entries = "ts/index.ts ts/graphs.ts ts/models.ts ts/onnx.ts ts/science.ts --outdir=pkg --splitting --chunk-names=shared-[hash]";
    run(&mut node_tool(&format!("{ESBUILD} --minify {entries}")))?;
    // The guide for browsers is the package's README, and the manual goes along for its links.
    copy_files("docs", &format!("{PACKAGE}/docs"), &["md", "png"])?;
    let guide = fs::read_to_string("docs/browser.md")?.replace("](", "](docs/");
    fs::write(format!("{PACKAGE}/README.md"), guide.replace("](docs/#", "](#"))?;
    for file in ["LICENSE-MIT", "LICENSE-APACHE"] {
        fs::copy(file, format!("{PACKAGE}/{file}"))?;
    }
    let manifest = fs::read_to_string("wasm/package.template.json")?;
    let manifest = manifest.replace("$VERSION", env!("CARGO_PKG_VERSION"));
    Ok(fs::write(format!("{PACKAGE}/package.json"), manifest)?)
}

/// Any static server can host the result.
fn site(build: Build) -> Result<()> {
    for folder in build.pages()? {
        copy_files(folder, &format!("{SITE}/rust"), &["js", "ts", "wasm"])?;
    }
    run(&mut node_tool("tsc --project ../examples/web"))?;
    run(&mut node_tool("tsc --project ../native/src/cli/serve/page"))?;
    let scripts = ["chat", "chat-worker", "train", "check", "check-worker", "portable"]
        .map(|it| format!("../examples/web/{it}.ts"))
        .join(" ");
    run(&mut node_tool(&format!("{ESBUILD} {scripts} {LINK_PACKAGE} --outdir=../{SITE}")))?;
    copy_files("examples/web", SITE, &["html", "css"])?;
    copy_files(PACKAGE, &format!("{SITE}/coracle"), &["js", "wasm"])
}

/// Builds the benchmark, which also checks its types.
pub fn build_benchmark() -> Result<()> {
    tools::node_modules("bench/web")?;
    run(&mut node_tool("tsc --project ../bench/web"))?;
    let out = "--bundle --format=esm --log-level=error --outdir=../target/web-bench";
    run(&mut node_tool(&format!("esbuild ../bench/web/page.ts {out} {LINK_PACKAGE}")))?;
    // Node finds playwright-core from where the script lies.
    let driver = "--format=esm --log-level=error --outfile=../bench/web/node_modules/.main.mjs";
    run(&mut node_tool(&format!("esbuild ../bench/web/main.ts {driver}")))
}

pub fn benchmark(arguments: &[String]) -> Result<()> {
    build_benchmark()?;
    let mut node = command("node", "bench/web/node_modules/.main.mjs");
    run(node.args(arguments).env("CORACLE_CHROMIUM", tools::chromium()?))
}

fn copy_files(from: impl AsRef<Path>, to: &str, extensions: &[&str]) -> Result<()> {
    fs::create_dir_all(to)?;
    for file in fs::read_dir(from)?.flatten() {
        if extensions.iter().any(|it| file.path().extension() == Some(it.as_ref())) {
            fs::copy(file.path(), Path::new(to).join(file.file_name()))?;
        }
    }
    Ok(())
}
