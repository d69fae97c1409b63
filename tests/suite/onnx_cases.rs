//! ONNX models against the answers of ONNX itself and of ONNX Runtime.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::LazyLock,
};

use coracle::{ByteSize, DType, Device, DeviceChoice, Tensor};
use coracle_native::Hub;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite},
    manual,
    onnx::Case,
};

use crate::resnet::RESNET;

static MANUAL: LazyLock<String> = LazyLock::new(|| manual::text("docs/onnx.md"));

pub static NODE_TESTS: LazyLock<Vec<Case>> =
    LazyLock::new(|| Case::all(&["node".as_ref()]).expect("the script runs"));

pub fn register(suite: &mut Suite) {
    let mut add = |name: String, needs: &[&[Need]], test: Box<dyn FnOnce() -> Outcome + Send>| {
        suite.add_named(
            format!("onnx_cases::{name}"),
            &[needs.concat(), vec![Need::Onnx]].concat(),
            test,
        );
    };
    let (cpu, gpu) = (Setup::Cpu, Setup::GpuSoftware);
    add("node_tests::cpu".into(), &[], Box::new(move || node_tests(&cpu.shared(), 1)));
    add(
        "node_tests::gpu_sample".into(),
        &[gpu.needs()],
        Box::new(move || node_tests(&gpu.shared(), 29)),
    );
    // With a device of its own, which lets go of its many pipelines.
    add(
        "node_tests::gpu".into(),
        &[gpu.needs(), &[Need::Full]],
        Box::new(move || node_tests(&open(gpu.options()), 1)),
    );
    for (setup, choice) in [(cpu, DeviceChoice::Cpu), (gpu, DeviceChoice::Gpu(0))] {
        let (name, needs, slow) = (setup.name(), setup.needs(), &[Need::Reference, Need::Python]);
        add(
            format!("written_models::{name}"),
            &[needs],
            Box::new(move || written_models(&setup.shared())),
        );
        add(
            format!("minilm::{name}"),
            &[needs, &[Need::Reference]],
            Box::new(move || minilm(setup, choice)),
        );
        add(
            format!("whisper::{name}"),
            &[needs, &[Need::Reference, Need::Full]],
            Box::new(move || whisper(&setup.shared())),
        );
        add(
            format!("resnet::{name}"),
            &[needs, slow],
            Box::new(move || exported_resnet(setup, choice)),
        );
    }
}

/// The error is a refusal, and anything in the list a failure.
fn attempt(case: &Case, device: &Device) -> coracle::Result<Vec<String>> {
    let (model, mut failures) = (case.load(device)?, Vec::new());
    let has_integers =
        model.inputs().iter().any(|it| matches!(it.element.dtype(), DType::I32 | DType::I64));
    for hides_inputs in [false, true].into_iter().take(1 + usize::from(has_integers)) {
        let outputs = case.run(&model, hides_inputs, device)?;
        assert_eq!(outputs.len(), case.outputs.len());
        for (got, want) in outputs.iter().zip(&case.outputs) {
            // Those of ONNX's own runner.
            let (absolute, relative) = match got.dtype() {
                DType::BF16 => (1e-7, 1.0 / 64.0),
                dtype if dtype.is_float() => (1e-7, 1e-3),
                _ => (0.0, 0.0),
            };
            let got = Array::read(got)?;
            let got =
                if case.is_random { Array { values: want.values.clone(), ..got } } else { got };
            let is_exact =
                case.exact.iter().any(|it| it.mismatch(&got, absolute, relative).is_none());
            failures.extend(want.mismatch(&got, absolute, relative).filter(|_| !is_exact));
        }
    }
    Ok(failures)
}

/// Whether a refusal names its causes, and the manual lists them all.
fn is_by_name(refusal: &str) -> bool {
    let Some((_, list)) = refusal.split_once("uses what is not supported:\n") else {
        return refusal.contains("does not fit in 63 bits");
    };
    // A domain stands for all its ops.
    let name = |cause: &str| {
        let word = cause.split_whitespace().nth(2)?;
        Some(format!("`{}`", word.rsplit_once('.').map_or(word, |(domain, _)| domain)))
    };
    list.lines().all(|cause| name(cause).is_some_and(|it| MANUAL.contains(&it)))
}

fn node_tests(device: &Device, every: usize) -> Outcome {
    assert_eq!(NODE_TESTS.len(), 1765);
    let (mut passed, mut failures) = (0, Vec::new());
    for case in NODE_TESTS.iter().step_by(every) {
        match catch_unwind(AssertUnwindSafe(|| attempt(case, device))) {
            Ok(Ok(wrong)) if wrong.is_empty() => passed += 1,
            Ok(Ok(wrong)) => failures.push(format!("{}: {}", case.name, wrong[0])),
            Ok(Err(refusal)) if is_by_name(&refusal.to_string()) => {}
            Ok(Err(error)) => failures.push(format!("{}: {error}", case.name)),
            Err(_) => failures.push(format!("{} panics", case.name)),
        }
    }
    assert!(failures.is_empty(), "{passed} pass, but:\n{}", failures.join("\n"));
    assert!(passed * every >= 1100, "only {passed} pass");
    let figure = format!("{},{:03} of the 1,765", passed / 1000, passed % 1000);
    assert!(every > 1 || MANUAL.contains(&figure), "the manual must say {figure}");
    Ok(())
}

fn assert_within(case: &Case, got: &[Tensor], tolerance: f64) -> Outcome {
    assert_eq!(got.len(), case.outputs.len());
    for (at, (got, want)) in got.iter().zip(&case.outputs).enumerate() {
        assert_eq!(
            want.mismatch(&Array::read(got)?, tolerance, 0.0),
            None,
            "output {at} of {}",
            case.name
        );
    }
    Ok(())
}

fn written_models(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    let cases = Case::all(&["written".as_ref(), folder.path().as_ref()])?;
    assert_eq!(cases.len(), include_str!("../python/onnx_written.txt").matches("\nopset ").count());
    for case in &cases {
        let model = case.load(device)?;
        for hides_inputs in [false, true] {
            assert_within(case, &case.run(&model, hides_inputs, device)?, 1e-5)?;
        }
    }
    Ok(())
}

/// With all the memory that it wants, and in 16 MiB.
fn matches_onnx_runtime(
    path: &std::path::Path,
    setup: Setup,
    choice: DeviceChoice,
    most_dispatches: u64,
) -> Outcome {
    let (case, budget) = (&Case::all(&["model".as_ref(), path.as_ref()])?[0], ByteSize::mib(16));
    let paged = open(budgeted(choice, budget));
    for device in [&setup.shared(), &paged] {
        assert_within(case, &case.run(&case.load(device)?, false, device)?, 1e-4)?;
    }
    assert!(paged.stats().peak <= budget.0);
    assert!(paged.stats().dispatches < most_dispatches, "{:?}", paged.stats());
    Ok(())
}

fn minilm(setup: Setup, choice: DeviceChoice) -> Outcome {
    let folder = Hub::from_env().files("Xenova/all-MiniLM-L6-v2", &["onnx/model.onnx"])?;
    matches_onnx_runtime(&folder.path().join("onnx/model.onnx"), setup, choice, 500)
}

fn exported_resnet(setup: Setup, choice: DeviceChoice) -> Outcome {
    matches_onnx_runtime(&RESNET.path().join("resnet18.onnx"), setup, choice, 300)
}

fn whisper(device: &Device) -> Outcome {
    let files = ["onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"];
    let folder = Hub::from_env().files("Xenova/whisper-tiny", &files)?.path().join("onnx");
    let cases = Case::all(&["whisper".as_ref(), folder.as_ref()])?;
    assert_eq!(cases.len(), 3);
    for case in &cases {
        let largest = case.outputs[0].values.iter().fold(0f64, |most, it| most.max(it.abs()));
        let first = case.run(&case.load(device)?, false, device)?.swap_remove(0);
        assert_within(case, &[first], 1e-4 * largest)?;
    }
    Ok(())
}
