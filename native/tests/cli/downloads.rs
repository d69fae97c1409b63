//! Downloads from a hub on the loopback interface.

use std::{
    fs,
    sync::{Arc, Mutex, MutexGuard},
};

use coracle_tests::{
    gguf::GgufFile,
    harness::{Outcome, Suite},
    server::{Request, response, serve},
    tiny::Tiny,
};
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{Run, coracle, generate};

const ID: &str = "owner/tiny";
const COMMIT: &str = "c0ffee";
const WEIGHTS: &str = "model.safetensors";

pub fn register(suite: &mut Suite) {
    suite.add(&[], a_model_is_fetched_once_into_the_usual_cache);
    suite.add(&[], a_broken_download_resumes);
    suite.add(&[], corrupt_bytes_are_never_kept);
    suite.add(&[], a_token_opens_a_private_model);
    suite.add(&[], an_unknown_model);
    suite.add(&[], named_files_alone_are_fetched);
    suite.add(&[], a_tag_picks_a_gguf_file);
}

#[derive(Default)]
struct State {
    requests: Vec<Request>,
    token: Option<&'static str>,
    /// The connection breaks before this byte of the weights.
    breaks_at: Option<usize>,
    corrupts: bool,
    listed: Vec<&'static str>,
}

struct MockHub {
    address: String,
    home: TempDir,
    model: Arc<TempDir>,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    fn of(name: &str) -> Outcome<Self> {
        let (model, state) = (Arc::new(Tiny::named(name).write()?), Arc::new(Mutex::default()));
        let (served, shared) = (model.clone(), state.clone());
        let address = serve(move |request| answer(&served, &mut shared.lock().unwrap(), request))?;
        Ok(Self { address, home: TempDir::new()?, model, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    fn serve(&self, run: Run) -> Run {
        run.env("HF_HUB_OFFLINE", "")
            .env("HF_ENDPOINT", &self.address)
            .env("HF_HOME", self.home.path())
    }

    fn download(&self) -> Run {
        self.serve(coracle(&["download", ID]))
    }

    fn cached(&self, file: &str) -> std::path::PathBuf {
        self.home.path().join("hub/models--owner--tiny/snapshots").join(COMMIT).join(file)
    }

    fn has_whole_weights(&self) -> bool {
        fs::read(self.cached(WEIGHTS)).ok() == fs::read(self.model.path().join(WEIGHTS)).ok()
    }
}

fn answer(model: &TempDir, state: &mut State, request: Request) -> Vec<u8> {
    state.requests.push(request.clone());
    let is_allowed = state.token.is_none_or(|token| {
        request.headers.get("authorization") == Some(&format!("Bearer {token}"))
    });
    if is_allowed && request.path == format!("/api/models/{ID}") {
        let files: Vec<_> = state.listed.iter().map(|it| json!({ "rfilename": it })).collect();
        return response(200, &[], json!({ "siblings": files }).to_string().as_bytes());
    }
    let Some(path) = request.path.strip_prefix(&format!("/{ID}/resolve/")).filter(|_| is_allowed)
    else {
        return response(401, &[], b"");
    };
    let file = path.split_once('/').unwrap_or_default().1;
    let Ok(mut bytes) = fs::read(model.path().join(file)) else { return response(404, &[], b"") };
    let etag = format!("\"{:x}\"", Sha256::digest(&bytes));
    let mut headers = vec![("etag", etag), ("x-repo-commit", COMMIT.into())];
    let range = request.headers.get("range").map(|it| it.trim_matches(|c: char| !c.is_numeric()));
    let (start, size) = (range.map_or(0, |it| it.parse().unwrap()), bytes.len());
    headers.push(("content-range", format!("bytes {start}-{}/{size}", size - 1)));
    bytes[size - 1] ^= u8::from(state.corrupts && file == WEIGHTS);

    let mut answer = response(if start > 0 { 206 } else { 200 }, &headers, &bytes[start..]);
    let end = match (request.method.as_str(), file) {
        ("HEAD", _) => start,
        (_, WEIGHTS) => state.breaks_at.unwrap_or(size),
        _ => size,
    };
    answer.truncate(answer.len() - (size - end));
    answer
}

fn a_model_is_fetched_once_into_the_usual_cache() -> Outcome {
    let hub = MockHub::of("qwen2")?;
    let run = || hub.serve(generate(ID.as_ref())).args(&["--device", "cpu"]);
    run().env("HF_HUB_OFFLINE", "1").fails_with(&["not cached", "HF_HUB_OFFLINE"])?;
    assert!(hub.state().requests.is_empty());

    let (text, notes) = run().succeeds()?;
    assert!(notes.contains("downloading model-00002-of-"), "{notes}");
    assert_eq!(text, generate(hub.model.path()).args(&["--device", "cpu"]).succeeds()?.0);
    assert!(hub.cached("config.json").is_file());
    assert_eq!(fs::read_to_string(hub.cached("../../refs/main"))?, COMMIT);

    hub.state().requests.clear();
    assert_eq!(run().succeeds()?.0, text);
    assert!(hub.state().requests.is_empty());
    Ok(())
}

fn a_broken_download_resumes() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.state().breaks_at = Some(10_000);
    hub.download().fails_with(&["broke off", "try again"])?;
    assert!(!hub.cached(WEIGHTS).exists());

    *hub.state() = State::default();
    hub.download().succeeds()?;
    assert!(hub.has_whole_weights());
    let state = hub.state();
    let gets = state.requests.iter().filter(|it| it.method == "GET");
    assert_eq!(gets.map(|it| it.headers["range"].as_str()).collect::<Vec<_>>(), ["bytes=10000-"]);
    Ok(())
}

fn corrupt_bytes_are_never_kept() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.state().corrupts = true;
    hub.download().fails_with(&["arrived corrupt"])?;
    assert!(!hub.cached(WEIGHTS).exists());

    hub.state().corrupts = false;
    hub.download().succeeds()?;
    let size = hub.cached(WEIGHTS).metadata()?.len();
    fs::write(hub.cached(WEIGHTS), vec![0; size as usize])?;
    hub.download().succeeds()?;
    assert!(hub.has_whole_weights());
    Ok(())
}

fn a_token_opens_a_private_model() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.state().token = Some("secret");
    hub.download().fails_with(&["HF_TOKEN"])?;
    hub.download().env("HF_TOKEN", "secret").succeeds()?;
    assert!(hub.has_whole_weights());
    Ok(())
}

fn named_files_alone_are_fetched() -> Outcome {
    let (hub, name) = (MockHub::of("gpt2")?, "onnx/model.onnx");
    fs::create_dir(hub.model.path().join("onnx"))?;
    fs::write(hub.model.path().join(name), "a graph")?;
    let fetch = |name| hub.download().args(&["--file", name]);
    fetch(name).env("HF_HUB_OFFLINE", "1").fails_with(&["HF_HUB_OFFLINE"])?;
    fetch("gone.onnx").fails_with(&["has no gone.onnx"])?;
    fetch("../config.json").fails_with(&["has no ../config.json"])?;
    fetch(name).succeeds()?;
    assert_eq!(fs::read_to_string(hub.cached(name))?, "a graph");
    assert!(!hub.cached("config.json").exists());
    fetch(name).env("HF_HUB_OFFLINE", "1").succeeds()?;

    // The rest is still fetched when it is needed.
    hub.serve(generate(ID.as_ref())).args(&["--device", "cpu"]).succeeds().map(drop)
}

fn an_unknown_model() -> Outcome {
    let run = MockHub::of("llama2")?.serve(generate("owner/other".as_ref()));
    run.fails_with(&["owner/other", "not found", "spelling"]).map(drop)
}

fn a_tag_picks_a_gguf_file() -> Outcome {
    let (hub, file) = (MockHub::of("llama2")?, GgufFile::of(&Tiny::named("llama2"))?);
    let wanted = generate(hub.model.path()).json()?["tokens"].take();
    fs::remove_file(hub.model.path().join("config.json"))?;
    file.write(&hub.model.path().join("tiny.F16.gguf"))?;
    file.write_in_three(&hub.model.path().join("Q4_K_M/tiny-Q4_K_M"))?;
    hub.state().listed = vec![
        "../escape-Q8_0.gguf",
        "mmproj-F16.gguf",
        "tiny.BF16.gguf",
        "tiny.F16.gguf",
        "Q4_K_M/tiny-Q4_K_M-00002-of-00003.gguf",
    ];
    let run = |tag: &str| hub.serve(generate(format!("{ID}{tag}").as_ref()));
    for tag in [":q4_k_m", ":F16", ":tiny.F16.gguf", ":tiny-Q4_K_M-00001-of-00003.gguf"] {
        assert_eq!(run(tag).json()?["tokens"], wanted);
    }
    assert!(hub.cached("Q4_K_M/tiny-Q4_K_M-00003-of-00003.gguf").is_file());
    hub.state().requests.clear();
    assert_eq!(run(":Q4_K_M").json()?["tokens"], wanted);
    assert!(hub.state().requests.is_empty());
    for tag in ["Q4_K", "Q8_0"] {
        run(&format!(":{tag}"))
            .fails_with(&[&format!("no GGUF file for {tag}"), "tiny.F16.gguf"])?;
    }
    run("").fails_with(&["by its tag", "tiny.BF16.gguf"]).map(drop)
}
