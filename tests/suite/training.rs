//! Training against PyTorch's losses, and checkpoints.

use std::{fs, sync::Arc};

use coracle::{ByteSize, Checkpoint, Device, formats::SafeTensors, nn::Module};
use coracle_native::{Wait, load_checkpoint, save_checkpoint};
use coracle_tests::{
    array::Array,
    devices::{Setup, gpu, open},
    harness::{Need, Outcome, Suite, assert_refused},
};
use serde_json::{Value, json};

use crate::{networks::Trainer, paging::assert_kept_its_budget};

fn records() -> Vec<Value> {
    include_str!("../python/training.jsonl")
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub fn register(suite: &mut Suite) {
    for record in records() {
        for &setup in &Setup::ALL[..4] {
            let name = format!(
                "training::follows_pytorch::{}_{}::{}",
                record["model"],
                record["recipe"],
                setup.name()
            );
            let record = record.clone();
            suite.add_named(name.replace('"', ""), setup.needs(), move || {
                follows_pytorch(&record, &setup.shared())
            });
        }
    }
    for setup in [Setup::Cpu, Setup::GpuSoftware] {
        let name = format!("training::a_resumed_run_equals_an_unbroken_one::{}", setup.name());
        suite.add_named(name, setup.needs(), move || a_resumed_run_equals_an_unbroken_one(setup));
    }
    suite.add(&[Need::Gpu], training_keeps_a_budget);
    suite.add(&[], a_checkpoint_that_does_not_fit_changes_nothing);
    suite.add(&[], a_failed_save_leaves_what_was_there);
}

fn follows_pytorch(record: &Value, device: &Device) -> Outcome {
    let mut trainer = Trainer::new(
        record["model"].as_str().unwrap(),
        record["recipe"].as_str().unwrap(),
        device,
    )?;
    let shapes: serde_json::Map<_, _> = trainer
        .model
        .state_dict()
        .into_iter()
        .map(|(name, it)| (name, json!(it.shape())))
        .collect();
    assert_eq!(json!(shapes), record["shapes"]);

    let want: Vec<f64> = serde_json::from_value(record["losses"].clone())?;
    let got = trainer.train(want.len())?;
    assert!(
        got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-3),
        "{got:?}\n{want:?}"
    );

    // A bias before a batch norm has a gradient of pure rounding noise, which Adam turns into full
    // steps. It cancels in evaluation only once the running mean has caught up with it.
    for step in 0..30 {
        trainer.loss(step)?.eval().wait()?;
    }
    trainer.model.eval();
    let (got, want) =
        (Array::read(&trainer.loss(0)?)?.values[0], record["evaluation"].as_f64().unwrap());
    assert!((got - want).abs() <= 1e-3, "{got}, {want}");
    Ok(())
}

fn a_resumed_run_equals_an_unbroken_one(setup: Setup) -> Outcome {
    let (folder, device) = (tempfile::tempdir()?, open(setup.options()));
    let path = folder.path().join("new folder/checkpoint.safetensors");
    for (name, recipe) in [("cnn", "adamw"), ("transformer_with_dropout", "sgd")] {
        let mut unbroken = Trainer::new(name, recipe, &device)?;
        unbroken.train(3)?;
        unbroken.optimizer.set_lr(0, 0.002)?;
        save_checkpoint(
            &path,
            &Checkpoint::of_training(&unbroken.model, &unbroken.optimizer)?.with_note("name", name),
        )?;
        let losses = unbroken.train(3)?;
        let bytes =
            |it: &Trainer| Checkpoint::of_training(&it.model, &it.optimizer)?.to_bytes().wait();
        let ending = bytes(&unbroken)?;

        device.manual_seed(99);
        let (mut resumed, checkpoint) =
            (Trainer::new(name, recipe, &device)?, load_checkpoint(&path, &device)?);
        checkpoint.resume(&resumed.model, &mut resumed.optimizer)?;
        assert_eq!(checkpoint.note("name"), Some(name));
        assert_eq!(resumed.train(3)?, losses);
        assert!(bytes(&resumed)? == ending);
    }
    Ok(())
}

fn training_keeps_a_budget() -> Outcome {
    let device = open(gpu().gpu_memory(ByteSize::mib(12)).audit_allocator(true));
    let got = Trainer::new("cnn", "adamw", &device)?.train(3)?;
    assert!((got[2] - records()[0]["losses"][2].as_f64().unwrap()).abs() <= 1e-3);
    assert_kept_its_budget(&device);
    Ok(())
}

fn a_checkpoint_that_does_not_fit_changes_nothing() -> Outcome {
    let device = Device::cpu();
    let mut saved = Trainer::new("transformer", "adamw", &device)?;
    saved.train(1)?;
    let checkpoint = Checkpoint::of_training(&saved.model, &saved.optimizer)?;
    for (name, recipe, checkpoint, words) in [
        ("transformer", "sgd", &checkpoint, "another optimizer"),
        ("cnn", "adamw", &checkpoint, "did not train 0.weight"),
        ("transformer", "adamw", &Checkpoint::of(&saved.model), "only weights"),
    ] {
        let mut other = Trainer::new(name, recipe, &device)?;
        let before = Checkpoint::of(&other.model).to_bytes().wait()?;
        assert_refused(checkpoint.resume(&other.model, &mut other.optimizer), &[words]);
        assert!(Checkpoint::of(&other.model).to_bytes().wait()? == before);
    }

    let mut bytes = checkpoint.to_bytes().wait()?;
    let file = SafeTensors::open(Arc::new(bytes.clone())).wait()?;
    let tensors =
        file.names().map(|name| file.load(name, &device).wait()).collect::<Result<Vec<_>, _>>()?;
    let named: Vec<_> =
        file.names().zip(&tensors).chain([("optimizer/stray/exp_avg", &tensors[0])]).collect();
    let larger = Checkpoint::open(
        Arc::new(SafeTensors::serialize(&named, file.metadata()).wait()?),
        &device,
    );
    assert_refused(
        larger.wait()?.resume(&saved.model, &mut saved.optimizer),
        &["another optimizer"],
    );

    let key = br#"version\":"#;
    let at = bytes.windows(key.len()).position(|it| it == key).unwrap() + key.len();
    assert_eq!(std::mem::replace(&mut bytes[at], b'2'), b'1');
    assert_refused(Checkpoint::open(Arc::new(bytes), &device).wait(), &["version 2", "newer"]);
    Ok(())
}

fn a_failed_save_leaves_what_was_there() -> Outcome {
    let folder = tempfile::tempdir()?;
    fs::create_dir_all(folder.path().join("taken/inside"))?;
    assert_refused(
        coracle_native::write_atomically(folder.path().join("taken"), b"new"),
        &["taken", "unchanged"],
    );
    assert!(folder.path().join("taken/inside").is_dir());
    assert_eq!(fs::read_dir(folder.path())?.count(), 1);
    Ok(())
}
