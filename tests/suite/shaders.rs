//! Records the shaders that the tests make, for other compilers to check afterwards.

use std::{collections::BTreeMap, fs, sync::Mutex};

use coracle_tests::harness::Outcome;
use tracing::{Event, Level, Subscriber, field::Field};
use tracing_subscriber::{Layer, filter::Targets, layer::Context, prelude::*};

/// They run only beside matrix units, which neither a browser nor DX12 offers.
pub const FOR_MATRIX_UNITS: [&str; 4] =
    ["narrow", "matmul_cooperative", "attention_cooperative", "attention_backward_cooperative"];

/// The kernel's name, by the source.
static SHADERS: Mutex<BTreeMap<String, String>> = Mutex::new(BTreeMap::new());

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

pub fn record() {
    let shaders = Targets::new().with_target("coracle::shader", Level::TRACE);
    tracing_subscriber::registry().with(Recorder.with_filter(shaders)).init();
}

/// The names of the kernel files.
pub fn kernels() -> Outcome<Vec<String>> {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../shaders/wgsl"))?.flatten();
    let name = |file: fs::DirEntry| Some(file.file_name().to_str()?.strip_suffix(".wgsl")?.into());
    Ok(files.filter_map(name).collect())
}

/// Each one's kernel, by its source. Custom ops with a mistake on purpose are left out.
pub fn recorded() -> Outcome<BTreeMap<String, String>> {
    let mut shaders = SHADERS.lock().unwrap().clone();
    shaders.retain(|source, _| !source.contains(crate::custom_ops::ON_PURPOSE));
    for kernel in kernels()?.into_iter().chain(["custom".into()]) {
        let was_run = shaders.values().any(|name| *name == kernel);
        assert!(
            was_run,
            "no test ran the kernel {kernel}; this one needs the whole suite before it"
        );
    }
    Ok(shaders)
}
