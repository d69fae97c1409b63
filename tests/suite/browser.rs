//! Has a browser compile every shader that the other tests made. Browsers refuse some WGSL that
//! naga accepts, such as a barrier that not every thread is known to reach.

use std::{
    collections::BTreeMap,
    fs,
    process::{Command, Stdio},
    sync::{Mutex, mpsc},
    time::Duration,
};

use coracle_tests::{
    harness::{Need, Outcome, Suite, chromium},
    server::{response, serve},
};
use serde_json::json;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

/// The kernel's name, by the source.
static SHADERS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu, Need::Chromium], chromium_compiles_every_shader);
}

struct Recorder;

#[derive(Default)]
struct Fields(BTreeMap<&'static str, String>);

impl tracing::field::Visit for Fields {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.into());
    }

    fn record_debug(&mut self, _: &Field, _: &dyn std::fmt::Debug) {}
}

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        SHADERS.lock().unwrap().insert(fields.0["source"].clone(), fields.0["kernel"].clone());
    }
}

pub fn record_shaders() {
    let shaders = Targets::new().with_target("coracle::shader", Level::TRACE);
    tracing_subscriber::registry().with(Recorder.with_filter(shaders)).init();
}

fn chromium_compiles_every_shader() -> Outcome {
    let mut shaders = SHADERS.lock().unwrap().clone();
    for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../shaders/wgsl"))? {
        if let Some(kernel) = file?.file_name().to_string_lossy().strip_suffix(".wgsl") {
            let was_run = shaders.values().any(|name| name == kernel);
            assert!(was_run, "no test ran {kernel}.wgsl; this one needs the whole suite before it");
        }
    }
    // The last shader is one that only a browser refuses, which shows that the check can fail.
    let divergent = "@compute @workgroup_size(2) fn main(@builtin(local_invocation_index) i: u32) \
                     { if i == 0u { workgroupBarrier(); } }";
    // No browser has cooperative matrices, and all want subgroups enabled by a line that naga refuses.
    shaders.retain(|_, kernel| kernel != "matmul_cooperative");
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
