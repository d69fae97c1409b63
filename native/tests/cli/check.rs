//! `coracle check`

use coracle_tests::harness::{Need, Outcome, Suite, assert_mentions};
use serde_json::Value;

use crate::coracle;

pub fn register(suite: &mut Suite) {
    suite.add(&[], it_prints_a_report);
    suite.add(&[Need::Gpu], it_fails_on_a_wrong_kernel);
    suite.add(&[Need::Gpu], it_fails_on_what_drivers_may_do);
}

fn it_prints_a_report() -> Outcome {
    let run = || coracle(&["check", "--device", "cpu", "--only", "precision"]);
    let words =
        [env!("CARGO_PKG_VERSION"), "cpu", "TF32, round down", "bias", "3 passed, 0 failed"];
    assert_mentions(&run().succeeds()?.0, &words);
    let report = run().json()?;
    assert_eq!([&report["passed"], &report["failed"]], [3, 0]);
    assert!(report["device"]["backend"] == "cpu" && report["memory"]["peak"].is_u64());
    Ok(())
}

fn it_fails_on_a_wrong_kernel() -> Outcome {
    let run = || coracle(&["check", "--device", "gpu", "--only", "softmax"]);
    assert_eq!(run().json()?["failed"], 0);
    // The second is only in the candidates that use subgroups.
    for plant in ["exp( => exp2(", "subgroupAdd(value => subgroupMax(value"] {
        let (code, stdout, stderr) =
            run().args(&["--json"]).env("CORACLE_PLANT", plant).output()?;
        let report: Value = serde_json::from_str(&stdout)?;
        assert!(code == Some(1) && report["failed"].as_u64() > Some(0), "{plant}: {stderr}");
        assert_mentions(&stderr, &["FAILED", "softmax", "checks failed"]);
    }
    Ok(())
}

/// Each plant is what a kernel would compute on a driver that flushes or assumes.
fn it_fails_on_what_drivers_may_do() -> Outcome {
    let flushed_factors = "- unpack2x16float((word & is_subnormal) | lift) => * vec2<f32>(vec2(lift & 0x400u, lift >> 16u) == vec2(0u))";
    for (only, plant) in [
        ("subnormal scales of q6_k", flushed_factors),
        ("subnormal f16", flushed_factors),
        ("subnormal f16", "f32(magnitude) * 0x1p-24f => 0.0f"),
        ("infinities", "magnitude_bits(a) == INFINITY_BITS) => false)"),
    ] {
        let run = || coracle(&["check", "--device", "gpu", "--only", only]);
        assert_eq!(run().json()?["failed"], 0);
        let (code, stdout, _) = run().env("CORACLE_PLANT", plant).output()?;
        assert_eq!(code, Some(1), "{plant}");
        let failure = stdout.lines().find(|it| it.contains("FAILED")).unwrap_or_default();
        assert_mentions(failure, &[only, "element"]);
    }
    Ok(())
}
