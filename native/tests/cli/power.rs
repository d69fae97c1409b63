//! The build for ppc64le, under qemu. Its GPU is lavapipe for POWER.

use std::{env, path::PathBuf, process::Command};

use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_mentions, power},
    tiny::Tiny,
};

use crate::{Run, coracle, generate};

pub fn register(suite: &mut Suite) {
    for device in ["cpu", "gpu"] {
        let mut add = |name, test: fn(&str) -> Outcome| {
            suite.add_named(format!("power::{name}::{device}"), &[Need::Power], move || {
                test(device)
            });
        };
        add("smoke", smoke);
        add("a_gradient", |device| check("gradient", device));
        add("a_paged_run", |device| check("paged", device));
        add("a_language_model", a_language_model);
    }
}

impl Run {
    fn on_power(self, program: &str) -> Self {
        let sysroot =
            PathBuf::from(env::var_os("QEMU_LD_PREFIX").expect("it comes with the build"));
        let driver = sysroot.join("usr/share/vulkan/icd.d/lvp_icd.ppc64le.json");
        let mut qemu = Command::new("qemu-ppc64le");
        qemu.args(["-cpu", "power9"]).arg(power().join(program));
        self.through(qemu).env("VK_ICD_FILENAMES", &driver).env("VK_DRIVER_FILES", &driver)
    }
}

fn smoke(device: &str) -> Outcome {
    let (stdout, _) = coracle(&[device]).on_power("examples/smoke").succeeds()?;
    assert_mentions(&stdout, &["llvmpipe", "[[22.0, 28.0], [49.0, 64.0]]"]);
    Ok(())
}

/// The self-test compares with f64 loops.
fn check(name: &str, device: &str) -> Outcome {
    let run = coracle(&["check", "--device", device, "--only", name]);
    let (stdout, _) = run.on_power("coracle").succeeds()?;
    assert_mentions(&stdout, &["linux powerpc64", name, " 0 failed"]);
    Ok(())
}

fn a_language_model(device: &str) -> Outcome {
    let model = Tiny::named("qwen2").write()?;
    let on = |device| generate(model.path()).args(&["--device", device]);
    let result = on(device).on_power("coracle").json()?;
    assert_eq!(result["device"]["backend"], if device == "gpu" { "vulkan" } else { "cpu" });
    assert_eq!(result["tokens"], on("cpu").json()?["tokens"]);
    Ok(())
}
