//! Runs the GPU tests under Khronos's validation layers for Vulkan.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
};

use anyhow::{Context, Result, ensure};

use crate::{skipped, test::Checks, tools};

pub fn check(checks: &Checks) -> Result<()> {
    if !cfg!(target_os = "linux") {
        return skipped::note("the stage validation", "it needs Linux");
    }
    let mut tests = checks
        .tests("--test suite -- --skip cpu --skip browser:: --skip translation:: --skip leaks::");
    // Real models and the slow tests make no other calls.
    tests.env_remove("CORACLE_TEST_FULL").env_remove("CORACLE_REFERENCE_DIR");
    tests.env("CORACLE_TEST_REQUIRE", "gpu").envs(tools::validation_layers()?).envs([
        ("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation"),
        ("VK_KHRONOS_VALIDATION_DEBUG_ACTION", "VK_DBG_LAYER_ACTION_LOG_MSG"),
        ("VK_KHRONOS_VALIDATION_REPORT_FLAGS", "error,info"),
        ("VK_KHRONOS_VALIDATION_VALIDATE_SYNC", "true"),
        // naga's layouts outside buffers, as tests/suite/translation.rs explains.
        ("VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER", "VUID-StandaloneSpirv-None-10684"),
    ]);
    let mut child = tests.stdout(Stdio::piped()).spawn()?;
    let (mut is_active, mut errors) = (false, 0);
    for line in BufReader::new(child.stdout.take().context("it has no stdout")?).lines() {
        let line = line?;
        is_active |= line.contains("Validation Layer Active");
        errors += usize::from(line.contains("Validation Error"));
        println!("{line}");
    }
    ensure!(child.wait()?.success(), "the tests failed under the validation layers");
    ensure!(is_active, "the validation layers were not loaded");
    ensure!(errors == 0, "the validation layers found {errors} errors");
    Ok(())
}
