//! Checks that the examples do what they say.

use std::{ffi::OsStr, fs, io::Cursor, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    shell::{cargo, command, output, root, run},
    skipped::{self, NO_REFERENCE},
    tools,
};

/// `prepare` gives a command its GPU driver.
pub fn check(full: bool, prepare: impl Fn(Command) -> Command) -> Result<()> {
    run(&mut prepare(cargo("run --locked --example smoke gpu")))?;
    run(&mut cargo("run --locked --example regression cpu"))?;

    run(&mut prepare(cargo("run --locked --example custom_op gpu")))?;
    run(&mut cargo("run --locked --example custom_op cpu"))?;
    check_picture(prepare(cargo("run --locked --example render")))?;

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
        last_percentage(&mut command)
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
    check_science(full, &runs, &prepare)?;
    check_own_family(&runs, &prepare)?;
    check_pretrained(full, &runs, &prepare)?;
    check_graphs(full, &runs, prepare)
}

/// The number that an example prints last.
fn last_percentage(example: &mut Command) -> Result<f64> {
    let printed = output(example).with_context(|| format!("{example:?} failed"))?;
    eprintln!("{printed}");
    Ok(printed.rsplit(' ').next().unwrap_or_default().trim_end_matches('%').parse()?)
}

/// Each fails by itself if it is too far from the truth.
fn check_science(full: bool, runs: &Path, prepare: impl Fn(Command) -> Command) -> Result<()> {
    for name in ["gaussian_process", "oscillator"] {
        for device in ["cpu", "gpu"].into_iter().take(1 + usize::from(full)) {
            let plot = runs.join(format!("{name}-{device}.svg"));
            run(prepare(cargo(&format!(
                "run --locked --example {name} -- --device {device} --out"
            )))
            .arg(&plot))?;
            ensure!(fs::read_to_string(plot)?.contains("midnightblue"), "{name} drew no curve");
        }
    }
    Ok(())
}

fn check_graphs(full: bool, runs: &Path, prepare: impl Fn(Command) -> Command) -> Result<()> {
    let profile = if full { "--release" } else { "" };
    let example = |call: &str| prepare(cargo(&format!("run --locked {profile} --example {call}")));
    let pointnet =
        |flags: &str| last_percentage(example(&format!("pointnet -- {flags} --out")).arg(runs));
    if full {
        ensure!(pointnet("--device cpu")? > 90.0, "PointNet++ does not pass 90%");
        pointnet("--device gpu --gpu-memory 8MiB --steps 2 --test-batches 1")?;
    } else {
        ensure!(
            pointnet("--device cpu --steps 120 --test-batches 8")? > 35.0,
            "PointNet++ does not learn"
        );
    }
    ensure!(fs::read_to_string(runs.join("pointnet.svg"))?.contains("<circle"), "it drew no point");

    let Some(folder) = skipped::reference_folder() else {
        return skipped::note("the example gcn", NO_REFERENCE);
    };
    let cora = folder.join("data/cora.npz");
    let gcn = |flags: &str| last_percentage(example(&format!("gcn -- {flags} --data")).arg(&cora));
    if full {
        ensure!(gcn("--device cpu --runs 5")? >= 81.0, "the GCN averages less than 81%");
        ensure!(
            gcn("--device gpu --gpu-memory 16MiB --epochs 60")? >= 70.0,
            "it does not learn on the GPU"
        );
    }
    ensure!(gcn("--device cpu --epochs 60")? >= 70.0, "the GCN does not learn");
    Ok(())
}

/// A quantised model with random weights learns a text through its adapter, and then recites it.
fn check_own_family(runs: &Path, prepare: impl Fn(Command) -> Command) -> Result<()> {
    const TEXT: &str = "A coracle floats.";
    let model = runs.join("olmo");
    run(cargo("run --locked --example tiny_model olmo2").arg(&model))?;
    let flags = "--device gpu --gpu-memory 2MiB --quantize q8_0 --steps 120 --max-tokens 12";
    let mut olmo = prepare(cargo(&format!("run --quiet --locked --example olmo -- {flags}")));
    olmo.args([&TEXT[..5], "--learn", TEXT, "--model"]).arg(model);
    let printed = output(&mut olmo).context("the example olmo failed")?;
    ensure!(printed == TEXT, "the example olmo recites {printed:?}, and not {TEXT:?}");
    Ok(())
}

fn check_pretrained(full: bool, runs: &Path, prepare: impl Fn(Command) -> Command) -> Result<()> {
    if skipped::reference_folder().is_none() {
        return skipped::note("the examples that download a model", NO_REFERENCE);
    }
    let answer = |call: &str, subject: &OsStr, word: &str| {
        let mut example = prepare(cargo(&format!("run --quiet --locked --example {call}")));
        let printed =
            output(example.arg(subject)).with_context(|| format!("{example:?} failed"))?;
        let best = printed.lines().next().unwrap_or_default();
        eprintln!("{}: {best}", subject.display());
        ensure!(best.contains(word), "that should be about {word}");
        Ok(printed)
    };
    answer("search -- --device cpu", "how do I stay dry?".as_ref(), "umbrella")?;
    answer("classify -- --device cpu", "docs/chat.png".as_ref(), "web site")?;
    if !full {
        return Ok(());
    }
    let folder = runs.join("photos");
    run(command(tools::python()?, "tests/python/photos.py").arg(tools::photos()?).arg(&folder))?;
    let plain = folder.join("same.png");
    answer("classify -- --device gpu --gpu-memory 16MiB", plain.as_ref(), "cat")?;
    let upright = answer("classify -- --device cpu", plain.as_ref(), "cat")?;
    for photo in fs::read_dir(folder)?.flatten() {
        let printed = answer("classify -- --device cpu", photo.path().as_ref(), "cat")?;
        let must_match = photo.file_name().to_string_lossy().starts_with("same");
        ensure!(!must_match || printed == upright, "it should look like the upright one");
    }
    Ok(())
}

fn check_picture(mut render: Command) -> Result<()> {
    let path = root().join("target/tmp/attractor.png");
    let printed = output(render.arg(&path)).context("the example render failed")?;
    eprintln!("render: {printed}");
    ensure!(
        printed.contains("read back 0 bytes") && !printed.starts_with("0 "),
        "it copied, or did not yield"
    );

    let mut picture = png::Decoder::new(Cursor::new(fs::read(path)?)).read_info()?;
    let mut pixels = vec![0; picture.output_buffer_size().context("the picture is too large")?];
    picture.next_frame(&mut pixels)?;
    // The particles start on a line, which lights 0.2% of the pixels.
    let lit = pixels.chunks(4).filter(|it| it[2] > 0).count() as f64 / (pixels.len() / 4) as f64;
    ensure!((0.1..0.6).contains(&lit), "{lit} of the pixels are lit");
    Ok(())
}
