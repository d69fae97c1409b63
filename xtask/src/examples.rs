//! Checks that the examples do what they say.

use std::{fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    shell::{cargo, output, root, run},
    tools,
};

/// `prepare` gives a command its GPU driver.
pub fn check(full: bool, prepare: impl Fn(Command) -> Command) -> Result<()> {
    run(&mut prepare(cargo("run --locked --example smoke gpu")))?;
    run(&mut cargo("run --locked --example regression cpu"))?;

    let unet = "run --locked --example unet -- --device gpu --gpu-memory 3MiB --side 24 --steps 2";
    run(&mut prepare(cargo(unet)))?;
    if full {
        run(&mut prepare(cargo("run --locked --example paging reach")))?;
    }

    let (data, runs) = (tools::fashion_mnist()?, root().join("target/example-runs"));
    let _ = fs::remove_dir_all(&runs);
    let train = |out: &str, flags: &str| {
        let profile = if full { "--release" } else { "" };
        let mut command =
            prepare(cargo(&format!("run --locked {profile} --example fashion_mnist -- {flags}")));
        command.arg("--data").arg(data).arg("--out").arg(runs.join(out));
        let printed = output(&mut command).with_context(|| format!("{command:?} failed"))?;
        eprintln!("fashion_mnist {flags}: {printed}");
        let accuracy = printed.rsplit(' ').next().unwrap_or_default().trim_end_matches('%');
        anyhow::Ok(accuracy.parse::<f64>()?)
    };
    train("broken", "--device cpu --steps 5")?;
    train("broken", "--device cpu --steps 12 --resume")?;
    train("unbroken", "--device cpu --steps 12")?;
    let saved = |out| fs::read(runs.join(Path::new(out).join("checkpoint.safetensors")));
    ensure!(saved("broken")? == saved("unbroken")?, "a resumed run differs from an unbroken one");
    if full {
        ensure!(train("cpu", "--device cpu")? >= 89.0, "two epochs reach less than 89%");
        ensure!(train("gpu", "--device gpu --steps 60")? >= 70.0, "it does not learn on the GPU");
    }
    Ok(())
}
