//! `coracle check`, as a library.

use coracle::{
    DeviceChoice, DeviceOptions,
    check::{Check, Verdict},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::gpu,
    harness::{Need, Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], the_cpu_passes);
    suite.add(&[Need::Gpu], the_gpu_passes_with_every_kernel);
}

fn the_cpu_passes() -> Outcome {
    let check = || Check::new(DeviceOptions::new(DeviceChoice::Cpu));
    let mut lines = String::new();
    let report = check().run(|line| lines += &format!("{line}\n")).wait()?;
    assert!(report.failed == 0 && report.passed > 40, "{report}");
    assert_eq!(lines, report.to_string());

    // Each factor loses 2^-12 of itself on average, and the products add up to about 8.
    let [highest, .., nearest, down] = &report.precision[..] else { panic!("{report}") };
    assert!(highest.largest_error < 1e-5 && highest.bias.abs() < 1e-7, "{report}");
    assert!((5e-4..3e-3).contains(&nearest.largest_error) && nearest.bias.abs() < 1e-4, "{report}");
    assert!((-7e-3..-4e-3).contains(&down.bias), "{report}");
    assert_refused(check().only("no such thing").run(|_| {}).wait(), &["no such thing"]);
    Ok(())
}

fn the_gpu_passes_with_every_kernel() -> Outcome {
    let report = Check::new(gpu()).run(|_| {}).wait()?;
    assert_eq!(report.failed, 0, "{report}");
    let is_software = report.device.kind == coracle::DeviceKind::SoftwareGpu;
    // Lavapipe has packed dot products, with which `medium` rounds activations to bytes.
    assert!(report.precision[2].largest_error > 5e-3 || !is_software, "{report}");
    let passed = report.findings.iter().filter(|it| it.verdict == Verdict::Passed);
    let run: Vec<_> = passed.flat_map(|it| it.kernels.split([',', ' ', '('])).collect();
    let mut lacking = crate::shaders::kernels()?;
    lacking.retain(|kernel| !run.contains(&kernel.as_str()));
    // The first only measures speed, and not every adapter has matrix units for the others.
    let has_units = run.contains(&"narrow");
    let needs_units = |kernel: &str| kernel == "narrow" || kernel.ends_with("_cooperative");
    lacking.retain(|kernel| kernel != "peak" && (has_units || !needs_units(kernel)));
    assert!(lacking.is_empty() || !is_software, "it does not run {lacking:?}: {report}");
    Ok(())
}
