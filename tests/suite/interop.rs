//! Files that go to and come from the real NumPy, PyTorch and TensorBoard.

use std::{path::Path, process::Command};

use coracle::{Checkpoint, DType, Device, Tensor, nn::Module};
use coracle_native::{
    SummaryWriter, load_checkpoint, load_npy, load_npz, save_checkpoint, save_npy,
};
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused, python},
};
use serde_json::{Value, json};

use crate::networks::Trainer;

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Python], numpy_both_ways);
    suite.add(&[Need::Python], pytorch_both_ways);
    suite.add(&[Need::Python], tensorboard_reads_the_logs);
}

fn run(command: &str, folder: &Path) -> Outcome<Vec<u8>> {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/interop.py");
    let output = Command::new(python()).args([script, command]).arg(folder).output()?;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.stdout)
}

fn numpy_both_ways() -> Outcome {
    let (folder, device) = (tempfile::tempdir()?, Device::cpu());
    let (folder, grid) =
        (folder.path(), Array { shape: vec![2, 3, 4], values: (0..24).map(f64::from).collect() });
    run("write_arrays", folder)?;
    let archives = [
        load_npz(folder.join("plain.npz"), &device)?,
        load_npz(folder.join("compressed.npz"), &device)?,
    ];
    assert_eq!(archives[1].names().count(), 19);
    for name in archives[0].names() {
        for loaded in [
            load_npy(folder.join(format!("{name}.npy")), &device),
            archives[0].get(name),
            archives[1].get(name),
        ] {
            match name {
                _ if name.starts_with("grid") => grid.assert_is(&loaded?, 0.0, name),
                "number" => Array::from_fn(&[], |_| 2.5).assert_is(&loaded?, 0.0, name),
                "empty" => assert_eq!(loaded?.shape(), [0, 3]),
                "truths" => grid.map(|it| f64::from(it > 3.0)).assert_is(&loaded?, 0.0, name),
                _ => assert_refused(loaded, &[&format!("it holds {name}")]),
            }
        }
    }
    for dtype in [DType::F32, DType::BF16, DType::F16, DType::I32, DType::U8] {
        save_npy(folder.join(format!("{dtype}.npy")), &grid.strided(dtype, &device)?)?;
    }
    save_npy(folder.join("number.npy"), &Tensor::ones((), DType::F32, &device)?)?;
    run("check_arrays", folder).map(drop)
}

fn pytorch_both_ways() -> Outcome {
    let (folder, device) = (tempfile::tempdir()?, open(Setup::Cpu.options()));
    let (folder, mut trainer) = (folder.path(), Trainer::new("cnn", "adamw", &device)?);
    trainer.train(3)?;
    let logits = |it: &Trainer| {
        it.model.eval();
        it.model.forward(&it.batch(0)?[0])
    };
    save_checkpoint(folder.join("weights.safetensors"), &Checkpoint::of(&trainer.model))?;
    save_checkpoint(
        folder.join("training.safetensors"),
        &Checkpoint::of_training(&trainer.model, &trainer.optimizer)?,
    )?;
    save_npy(folder.join("logits.npy"), &logits(&trainer)?)?;
    run("check_weights", folder)?;

    let fresh = Trainer::new("cnn", "adamw", &device)?;
    fresh.model.load_state_dict(
        &load_checkpoint(folder.join("from_pytorch.safetensors"), &device)?.state_dict(),
    )?;
    Array::read(&logits(&trainer)?)?.assert_is(&logits(&fresh)?, 0.0, "logits");
    Ok(())
}

fn tensorboard_reads_the_logs() -> Outcome {
    let (folder, device) = (tempfile::tempdir()?, Device::cpu());
    let mut log = SummaryWriter::new(folder.path())?;
    log.add_histogram("weights", &Tensor::from_slice(&[-1.0, 0.5, 3.0, f32::NAN], 4, &device)?, 0)?;
    log.add_image(
        "picture",
        &Tensor::from_slice(&[0f32, 1., 0.2, 2., 0.4, -1.], [3, 1, 2], &device)?,
        0,
    )?;
    (1..4).try_for_each(|step| log.add_scalar("loss/träin", 0.5, step))?;
    let mut resumed = SummaryWriter::new(folder.path())?;
    resumed.purge_from(2)?;
    resumed.add_scalar("loss/träin", 0.25, 1 << 40)?;
    let want = json!({
        "scalars": [[1, 0.5], [1u64 << 40, 0.25]],
        "histogram": [-1.0, 3.0, 2.5, 3.0],
        "buckets": [64, 64],
        "pixels": [[[0, 51, 102], [255, 255, 0]]],
    });
    assert_eq!(serde_json::from_slice::<Value>(&run("read_logs", folder.path())?)?, want);
    Ok(())
}
