//! Has a browser compile every shader that the other tests made. Browsers refuse some WGSL that
//! naga accepts, such as a barrier that not every thread is known to reach.

use std::{
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use coracle_tests::{
    harness::{Need, Outcome, Suite, chromium},
    server::{response, serve},
};
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu, Need::Chromium], chromium_compiles_every_shader);
}

fn chromium_compiles_every_shader() -> Outcome {
    let mut shaders = crate::shaders::recorded()?;
    // The last shader is one that only a browser refuses, which shows that the check can fail.
    let divergent = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) \
                     { if i == 0u { workgroupBarrier(); } }";
    // No browser has cooperative matrices, and all want subgroups enabled by a line that naga refuses.
    shaders.retain(|_, kernel| !crate::shaders::FOR_MATRIX_UNITS.contains(&kernel.as_str()));
    // Nor has any f64.
    shaders.retain(|source, _| !source.contains("enable wgpu_f64"));
    let for_browser = |source: &String| match source.contains("subgroupAdd") {
        true => format!("enable subgroups;\n{source}"),
        false => source.clone(),
    };
    let sources: Vec<_> = shaders.keys().map(for_browser).chain([divergent.into()]).collect();
    let errors = compile(&sources)?;
    assert_eq!(errors.len(), sources.len());
    assert!(errors[shaders.len()].contains("uniform control flow"), "{errors:?}");
    for ((source, kernel), error) in shaders.iter().zip(&errors) {
        assert!(error.is_empty(), "{source}\nChromium refuses this {kernel} shader: {error}");
    }
    println!("Chromium compiled {} shaders", shaders.len());
    Ok(())
}

/// Each shader's errors, which are empty if it compiles.
fn compile(sources: &[String]) -> Outcome<Vec<String>> {
    let (sources, (report, reported)) = (json!(sources).to_string(), mpsc::channel());
    let address = serve(move |request| {
        let (kind, body) = match request.path.as_str() {
            "/" => ("text/html", r#"<script type="module" src="/compile.js"></script>"#),
            "/compile.js" => ("text/javascript", include_str!("../browser/page/compile.js")),
            "/shaders" => ("application/json", sources.as_str()),
            "/report" if report.send(request.body).is_ok() => ("text/plain", ""),
            _ => return response(404, &[], b""),
        };
        response(200, &[("content-type", kind.into())], body.as_bytes())
    })?;

    let profile = tempfile::tempdir()?;
    let mut command = Command::new(chromium());
    command.args(["--headless", "--enable-unsafe-webgpu", "--no-first-run", "--disable-quic"]);
    command.args([
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]);
    // Chromium does not start as root with its sandbox on.
    #[cfg(unix)]
    if std::os::unix::fs::MetadataExt::uid(&profile.path().metadata()?) == 0 {
        command.arg("--no-sandbox");
    }
    command.arg(format!("--user-data-dir={}", profile.path().display())).arg(address);
    let mut browser = command.env_remove("VK_ICD_FILENAMES").stderr(Stdio::null()).spawn()?;
    let body = reported.recv_timeout(Duration::from_secs(600));
    browser.kill()?;
    browser.wait()?;
    let body = body.map_err(|_| "Chromium did not report")?;
    Ok(serde_json::from_slice(&body).map_err(|_| String::from_utf8_lossy(&body).into_owned())?)
}
