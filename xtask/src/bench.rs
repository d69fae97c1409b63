//! `cargo xtask bench`

use std::{env, path::Path, process::Command};

use anyhow::{Context, Result};

use crate::{
    python,
    shell::{cargo, command, output, root, run},
    tools,
};

/// `arguments` go to the scripts, which take `--rounds N` and `--only TEXT`.
pub fn run_all(arguments: &[String]) -> Result<()> {
    env::set_current_dir(root())?;
    let (peers, llama_cpp, python) = (tools::peers()?, tools::llama_cpp()?, tools::python()?);
    run(&mut cargo("build --locked --release -p coracle-native -p coracle-worker"))?;
    let burn = "--manifest-path bench/burn/Cargo.toml --target-dir target/tools/burn";
    run(&mut cargo(&format!("build --locked --release {burn}")))?;

    let coracle = Path::new("target/release/coracle");
    let devices = output(&mut command(coracle, "devices")).context("cannot list the devices")?;
    let has_real_gpu = devices.contains("GPU on");
    let driver = if has_real_gpu { None } else { tools::lavapipes()?.into_iter().next() };
    let on_driver = |command: &mut Command| {
        tools::use_driver(command, driver.as_deref());
        run(command)
    };
    let only = arguments.iter().skip_while(|it| *it != "--only").nth(1);
    if only.is_none() {
        on_driver(&mut command(coracle, "bench --device gpu"))?;
    }
    let workers =
        "--coracle target/release/coracle-worker --burn target/tools/burn/release/burn-worker";
    let mut kernels = command(&peers, &format!("bench/peers.py {workers}"));
    // Burn loads the system's X libraries, which a newer driver cannot use, unless its own come first.
    kernels.envs(
        driver
            .as_deref()
            .and_then(|it| Some(("LD_LIBRARY_PATH", it.ancestors().nth(4)?.join("lib")))),
    );
    on_driver(kernels.args(arguments))?;
    if only.is_none_or(|text| "onnx ResNet-18".contains(text)) {
        run(&mut command(&python, "tests/python/resnet.py target/tmp"))?;
    }
    for device in ["gpu", "cpu"] {
        let script =
            format!("bench/onnx_models.py --resnet target/tmp/resnet18.onnx --device {device}");
        on_driver(command(&peers, &script).args(arguments))?;
    }
    run(command(&python, "bench/science.py").args(arguments))?;
    let pytorch = tools::pytorch()?;
    let mut bridge = command(&pytorch, "bench/pytorch_bridge.py");
    on_driver(bridge.args(arguments).env("PYTHONPATH", python::build(&pytorch, "release")?))?;
    let others = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths([llama_cpp].into_iter().chain(env::split_paths(&others)))?;
    if has_real_gpu {
        run(command(&python, "bench/large_models.py").args(arguments).env("PATH", &path))?;
        run(command(tools::torch_for_gpus()?, "bench/pytorch_large.py").args(arguments))?;
    }
    let mut models = command(python, "bench/llama_cpp.py --cpu-peer");
    on_driver(models.arg(tools::llama_bench_for_this_cpu()?).args(arguments).env("PATH", path))
}
