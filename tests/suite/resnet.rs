//! ResNets against PyTorch, from timm's files and from ONNX.

use std::{
    process::Command,
    sync::{Arc, LazyLock},
};

use coracle::{
    DType, Device, Tensor,
    formats::SafeTensors,
    models::ResNet,
    nn::{Layer, Module},
    onnx::Model,
    optim::{Optimizer, Sgd},
};
use coracle_native::{Folder, Hub, MappedFile, Wait};
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Need, Outcome, Suite, assert_refused, python},
    onnx::InMemory,
};
use serde_json::json;
use tempfile::TempDir;

/// What `resnet.py` writes.
pub static RESNET: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).expect("there is room");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/python/resnet.py");
    let output = Command::new(python()).arg(script).arg(folder.path()).output().expect("it starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    folder
});

pub fn register(suite: &mut Suite) {
    let slow = [Need::Reference, Need::Python];
    suite.add(&[], other_models_are_refused);
    suite.add(&slow, bottlenecks_and_groups);
    for setup in Setup::BOTH {
        let name = format!("resnet::a_training_step::{}", setup.name());
        suite.add_named(name, &[setup.needs(), &slow].concat(), move || {
            a_training_step(&setup.shared())
        });
    }
}

fn other_models_are_refused() -> Outcome {
    let preparation = json!({ "input_size": [3, 8, 8], "crop_pct": 1, "mean": [0], "std": [1] });
    let timms = |name, arguments| json!({ "architecture": name, "pretrained_cfg": preparation, "model_args": arguments });
    for (config, cause) in [
        (json!({ "model_type": "resnet" }), "not timm's"),
        (timms("resnet50d", json!({})), "resnet50d"),
        (timms("resnet50_gn", json!({})), "resnet50_gn"),
        (timms("resnet50", json!({ "act_layer": "silu" })), "act_layer"),
        (timms("resnet50", json!({ "num_classes": 2 })), "no model.safetensors"),
    ] {
        let files = InMemory(
            [("config.json".into(), Arc::new(config.to_string().into_bytes()) as _)].into(),
        );
        assert_refused(ResNet::load(&files, &Device::cpu()).wait(), &[cause]);
    }
    Ok(())
}

fn bottlenecks_and_groups() -> Outcome {
    let device = Device::cpu();
    for folder in ["resnet26", "resnext50_32x4d"].map(|it| RESNET.path().join(it)) {
        let record =
            SafeTensors::open(Arc::new(MappedFile::open(folder.join("record.safetensors"))?))
                .wait()?;
        let [images, logits] = ["images", "logits"].map(|it| record.load(it, &device).wait());
        let (model, images, logits) =
            (ResNet::load(&Folder::new(folder), &device).wait()?, images?, logits?);
        // Untrained, they are large.
        let scale = logits.abs()?.amax((), false)?;
        Array::read(&logits.div(&scale)?)?.assert_is(
            &model.forward(&images)?.div(&scale)?,
            1e-5,
            "logits",
        );
        assert_refused(model.normalize(&images.to_dtype(DType::U8)?), &["255"]);
    }
    Ok(())
}

/// Of the exported ResNet, and of the one that is loaded from timm's files.
fn a_training_step(device: &Device) -> Outcome {
    let record =
        SafeTensors::open(Arc::new(MappedFile::open(RESNET.path().join("record.safetensors"))?))
            .wait()?;
    let recorded = |name: &str| record.load(name, device).wait();
    let check = |name: &str, got: &Tensor, tolerance: f64| -> Outcome {
        assert_eq!(
            Array::read(&recorded(name)?)?.mismatch(&Array::read(got)?, tolerance, 0.0),
            None,
            "{name}"
        );
        Ok(())
    };
    let images = recorded("images")?;
    let step = |model: &dyn Module, forward: &dyn Fn() -> coracle::Result<Tensor>| -> Outcome {
        assert_eq!(model.parameters().len(), 62);
        let (mut optimizer, logits) =
            (Optimizer::new(model.parameters(), Sgd::new(1e-3))?, forward()?);
        let loss = logits.cross_entropy(&recorded("labels")?)?;
        loss.backward()?;
        optimizer.step().wait()?;
        check("logits", &logits, 1e-4)?;
        check("loss", &loss, 1e-4)?;
        check("logits after", &forward()?, 1e-4)?;
        model.named_parameters().iter().try_for_each(|(name, it)| check(name, &it.tensor(), 1e-6))
    };
    let imported = Model::load(&Folder::new(RESNET.path()), "unfolded.onnx", device).wait()?;
    imported.requires_grad_(true);
    step(&imported, &|| Ok(imported.run(&[("images", &images)]).wait()?.remove(0)))?;
    let files =
        Hub::from_env().files("timm/resnet18.a1_in1k", &["config.json", "model.safetensors"])?;
    let native = ResNet::load(&files, device).wait()?;
    step(&native, &|| native.forward(&images))
}
