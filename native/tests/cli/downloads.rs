//! Downloads from a hub on the loopback interface.

use std::{
    fs,
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard},
};

use coracle_tests::{
    gguf::GgufFile,
    harness::{Outcome, Suite, assert_mentions},
    server::{Request, response, serve},
    tiny::Tiny,
};
use serde_json::json;
use sha1::Sha1;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::{Run, coracle, generate};

const ID: &str = "owner/tiny";
const COMMIT: &str = "c0ffee";
const WEIGHTS: &str = "model.safetensors";

const OLDER_COMMIT: &str = "abcdef0123abcdef0123abcdef0123abcdef0123";

pub fn register(suite: &mut Suite) {
    suite.add(&[], a_model_is_fetched_once_into_the_usual_cache);
    suite.add(&[], a_broken_download_resumes);
    suite.add(&[], corrupt_bytes_are_never_kept);
    suite.add(&[], a_token_opens_a_private_model);
    suite.add(&[], an_unknown_model);
    suite.add(&[], named_files_alone_are_fetched);
    suite.add(&[], a_tag_picks_a_gguf_file);
    suite.add(&[], only_the_hubs_own_404_marks_a_file_absent);
    suite.add(&[], a_mirror_with_bare_404s_serves_offline_too);
    suite.add(&[], a_revision_is_pinned_listed_and_removed);
    suite.add(&[], any_repository_is_downloaded);
    suite.add(&[], a_busy_hub_is_waited_for);
    suite.add(&[], small_files_are_repaired);
    suite.add(&[], the_token_stays_with_the_hub);
    suite.add(&[], a_gated_model_is_called_so);
    suite.add(&[], the_variables_of_other_tools_count);
    suite.add(&[], a_partly_cached_model_does_not_run);
    suite.add(&[], a_cache_that_another_program_filled_runs_offline);
    #[cfg(unix)]
    suite.add(&[], shards_may_lie_in_the_shared_store);
}

#[derive(Default)]
struct State {
    requests: Vec<Request>,
    token: Option<&'static str>,
    /// The connection breaks before this byte of the weights.
    breaks_at: Option<usize>,
    corrupts: bool,
    /// Without any, the hub has no list.
    listed: Vec<&'static str>,
    has_bare_404s: bool,
    /// Each is the answer to the next request with that method, for that file.
    troubles: Vec<(&'static str, &'static str, Vec<u8>)>,
}

struct MockHub {
    address: String,
    home: TempDir,
    model: Arc<TempDir>,
    state: Arc<Mutex<State>>,
}

impl MockHub {
    fn of(name: &str) -> Outcome<Self> {
        Self::serving(&Tiny::named(name))
    }

    fn serving(tiny: &Tiny) -> Outcome<Self> {
        let (model, state) = (Arc::new(tiny.write()?), Arc::new(Mutex::default()));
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

    fn cached(&self, file: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny/snapshots").join(COMMIT).join(file)
    }

    fn generate(&self) -> Run {
        self.serve(generate(ID.as_ref())).args(&["--device", "cpu"])
    }

    fn offline(&self) -> Run {
        self.generate().env("HF_HUB_OFFLINE", "1")
    }

    fn mark(&self, file: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny/.no_exist").join(COMMIT).join(file)
    }

    /// Fills the cache as another program might, with some files and marks of absence.
    fn fill(&self, files: &[&str], marks: &[&str]) -> Outcome {
        let _ = fs::remove_dir_all(self.home.path().join("hub"));
        let write = |path: PathBuf, bytes: &[u8]| {
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes))
        };
        for file in ["config.json", "tokenizer.json", WEIGHTS].iter().chain(files) {
            write(self.cached(file), &fs::read(self.model.path().join(file)).unwrap_or_default())?;
        }
        marks.iter().try_for_each(|file| write(self.mark(file), b""))?;
        Ok(write(self.cached("../../refs/main"), COMMIT.as_bytes())?)
    }

    fn trouble(
        &self,
        method: &'static str,
        file: &'static str,
        status: u16,
        headers: &[(&str, &str)],
    ) {
        let headers: Vec<_> = headers.iter().map(|&(name, value)| (name, value.into())).collect();
        self.state().troubles.push((method, file, response(status, &headers, b"")));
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
    let is_meant = |it: &(&str, &str, _)| {
        request.method == it.0 && request.path.ends_with(&format!("/{}", it.1))
    };
    if let Some(at) = state.troubles.iter().position(is_meant) {
        return state.troubles.remove(at).2;
    }
    if is_allowed && !state.listed.is_empty() && request.path == format!("/api/models/{ID}") {
        let files: Vec<_> = state.listed.iter().map(|it| json!({ "rfilename": it })).collect();
        return response(200, &[], json!({ "siblings": files }).to_string().as_bytes());
    }
    let Some(path) = request.path.strip_prefix(&format!("/{ID}/resolve/")).filter(|_| is_allowed)
    else {
        return response(401, &[], b"");
    };
    let (revision, file) = path.split_once('/').unwrap_or_default();
    let commit = match revision {
        "main" | COMMIT => COMMIT,
        "refs%2Fpr%2F1" | OLDER_COMMIT => OLDER_COMMIT,
        _ => return response(404, &[("x-error-code", "RevisionNotFound".into())], b""),
    };
    let Ok(mut bytes) = fs::read(model.path().join(file)) else {
        let headers = [("x-error-code", "EntryNotFound".into()), ("x-repo-commit", commit.into())];
        return response(404, if state.has_bare_404s { &[] } else { &headers }, b"");
    };
    let in_git = Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(&bytes);
    let etag = match file.ends_with(".json") {
        true => format!("\"{:x}\"", in_git.finalize()),
        false => format!("\"{:x}\"", Sha256::digest(&bytes)),
    };
    let mut headers = vec![("etag", etag), ("x-repo-commit", commit.into())];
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
    let gets =
        state.requests.iter().filter(|it| it.method == "GET" && it.path.contains("/resolve/"));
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

fn a_revision_is_pinned_listed_and_removed() -> Outcome {
    let hub = MockHub::of("llama3")?;
    let own = |run| hub.serve(run).env("CORACLE_CACHE", hub.home.path().join("own"));
    let at = |revision: &str| {
        own(generate(format!("{ID}{revision}").as_ref())).args(&["--device", "cpu"])
    };
    let old = at("@refs/pr/1").json()?["prompt_tokens"].take();
    fs::write(hub.model.path().join(TEMPLATE_FILE), r#"{"chat_template": "new"}"#)?;
    assert_ne!(at("").args(&["--quantize", "q8_0"]).json()?["prompt_tokens"], old);
    for revision in ["@refs/pr/1", &format!("@{OLDER_COMMIT}"), "@abcdef0"] {
        assert_eq!(at(revision).env("HF_HUB_OFFLINE", "1").json()?["prompt_tokens"], old);
    }
    at("@v9").fails_with(&["no such revision", "v9"])?;
    at("@../main").fails_with(&["neither a folder nor a hub id"])?;

    let models = |flags: &[&str]| own(coracle(&["models"])).args(flags);
    let (listed, weights) = (models(&[]).json()?, fs::metadata(hub.cached(WEIGHTS))?.len());
    assert_eq!([&listed["models"][0]["model"], &listed["quantised"][0]["model"]], [ID, ID]);
    assert_eq!(listed["models"][0]["revisions"].as_array().map(Vec::len), Some(2));
    let copies = if cfg!(unix) { 1 } else { 2 };
    assert_eq!(listed["models"][0]["bytes"].as_u64().map(|it| it / weights), Some(copies));
    models(&["--remove", &format!("{ID}@refs/pr/1")]).succeeds()?;
    at("@refs/pr/1").env("HF_HUB_OFFLINE", "1").fails_with(&["not cached"])?;
    hub.offline().succeeds()?;
    models(&[]).path("--remove", hub.model.path()).fails_with(&["nothing was removed"])?;
    models(&["--remove", ID]).succeeds()?;
    assert_eq!(models(&[]).json()?, json!({ "models": [], "quantised": [] }));
    models(&["--remove", ID]).fails_with(&["not cached"]).map(drop)
}

fn any_repository_is_downloaded() -> Outcome {
    let hub = MockHub::of("llama3")?;
    fs::write(hub.model.path().join("config.json"), r#"{"architecture": "resnet18"}"#)?;
    hub.state().listed = vec![".gitattributes", "config.json", WEIGHTS, "pytorch_model.bin"];
    let path = hub.download().succeeds()?.0;
    assert!(hub.has_whole_weights() && path.trim().ends_with(COMMIT));
    assert_eq!(hub.download().env("HF_HUB_OFFLINE", "1").succeeds()?.0, path);
    Ok(())
}

const TEMPLATE_FILE: &str = "tokenizer_config.json";
const LLAMA_FILES: [&str; 4] = ["config.json", "tokenizer.json", TEMPLATE_FILE, WEIGHTS];

fn only_the_hubs_own_404_marks_a_file_absent() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.trouble("HEAD", TEMPLATE_FILE, 404, &[]);
    assert_mentions(&hub.download().succeeds()?.1, &["without tokenizer_config.json", "404"]);
    assert!(hub.mark("chat_template.jinja").exists() && !hub.mark(TEMPLATE_FILE).exists());
    hub.offline().fails_with(&[TEMPLATE_FILE])?;

    hub.state().listed = LLAMA_FILES.into();
    hub.trouble("HEAD", TEMPLATE_FILE, 404, &[]);
    hub.generate().fails_with(&["lists tokenizer_config.json", "404"])?;

    // A false mark goes, since other programs would believe it.
    hub.fill(&[], &[TEMPLATE_FILE])?;
    hub.download().succeeds()?;
    assert!(hub.cached(TEMPLATE_FILE).is_file() && !hub.mark(TEMPLATE_FILE).exists());
    Ok(())
}

fn a_mirror_with_bare_404s_serves_offline_too() -> Outcome {
    let hub = MockHub::of("llama2")?;
    *hub.state() = State { has_bare_404s: true, listed: LLAMA_FILES.into(), ..State::default() };
    let (text, notes) = hub.generate().succeeds()?;
    assert!(!hub.mark("").exists() && !notes.contains("without"), "{notes}");
    let (again, notes) = hub.offline().succeeds()?;
    assert!(again == text && !notes.contains("without"), "{notes}");
    Ok(())
}

fn a_busy_hub_is_waited_for() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.trouble("HEAD", "config.json", 429, &[("retry-after", "0")]);
    hub.trouble("HEAD", WEIGHTS, 503, &[]);
    for _ in 0..4 {
        hub.trouble(
            "GET",
            WEIGHTS,
            429,
            &[("ratelimit", "\"resolvers\";r=0;t=0"), ("retry-after", "9999")],
        );
    }
    assert_eq!(hub.download().succeeds()?.1.matches("asking again").count(), 6);
    assert!(hub.has_whole_weights());

    hub.trouble("HEAD", "config.json", 429, &[("retry-after", "86400")]);
    hub.download().fails_with(&["429", "86400 s"])?;
    (0..7).for_each(|_| hub.trouble("HEAD", "config.json", 429, &[("retry-after", "0")]));
    hub.download().fails_with(&["429", "try again later"])?;
    assert_eq!(hub.state().troubles.len(), 1);
    Ok(())
}

fn small_files_are_repaired() -> Outcome {
    let hub = MockHub::of("llama2")?;
    let text = hub.generate().succeeds()?.0;
    for file in ["config.json", TEMPLATE_FILE] {
        let (path, sound) = (hub.cached(file), fs::read(hub.cached(file))?);
        for damaged in [vec![], sound[..20].into(), vec![0; sound.len()]] {
            for mender in [hub.generate(), hub.download().args(&["--file", file])] {
                fs::write(&path, &damaged)?;
                mender.succeeds()?;
                assert_eq!(fs::read(&path)?, sound);
            }
        }
        fs::write(&path, &sound[..20])?;
        hub.offline().fails_with(&[file, "HF_HUB_OFFLINE"])?;

        // An edit stands until `download` is asked for.
        let edited = [&sound[..], b" "].concat();
        fs::write(&path, &edited)?;
        assert!(hub.generate().succeeds()?.0 == text && fs::read(&path)? == edited);
        fs::write(&path, sound.to_ascii_uppercase())?;
        hub.download().succeeds()?;
        assert_eq!(fs::read(&path)?, sound);
    }
    Ok(())
}

fn the_token_stays_with_the_hub() -> Outcome {
    let (hub, storage) = (MockHub::of("llama2")?, MockHub::of("llama2")?);
    let has_token = |it: &Request| it.headers.contains_key("authorization");
    let path = format!("/{ID}/resolve/{COMMIT}/{WEIGHTS}");
    hub.trouble("GET", WEIGHTS, 307, &[("location", &path)]);
    hub.trouble("GET", WEIGHTS, 302, &[("location", &format!("{}{path}", storage.address))]);
    hub.download().env("HF_TOKEN", "secret").succeeds()?;
    assert!(hub.has_whole_weights() && hub.state().requests.iter().all(has_token));
    assert_eq!(storage.state().requests.iter().map(has_token).collect::<Vec<_>>(), [false]);

    fs::write(hub.home.path().join("token"), "secret\n")?;
    *hub.state() = State { token: Some("secret"), ..State::default() };
    let variable = "HF_HUB_DISABLE_IMPLICIT_TOKEN";
    for token in ["", "secret"] {
        hub.download().env(variable, "1").env("HF_TOKEN", token).fails_with(&[variable])?;
    }
    assert!(!hub.state().requests.iter().any(has_token));
    hub.download().env(variable, "0").succeeds().map(drop)
}

fn a_gated_model_is_called_so() -> Outcome {
    let hub = MockHub::of("llama2")?;
    let coded = [("x-error-code", "GatedRepo")];
    for (method, file, status, headers) in [
        ("HEAD", "config.json", 403, &[][..]),
        ("HEAD", "config.json", 401, &coded),
        ("GET", WEIGHTS, 403, &coded),
    ] {
        hub.trouble(method, file, status, headers);
        let page = format!("{}/{ID}", hub.address);
        let message = hub.generate().fails_with(&["is a gated model", &page, "HF_TOKEN"])?;
        assert!(!message.contains("spelling"), "{message}");
    }
    Ok(())
}

fn the_variables_of_other_tools_count() -> Outcome {
    let hub = MockHub::of("llama2")?;
    hub.generate()
        .env("TRANSFORMERS_OFFLINE", "yes")
        .fails_with(&["TRANSFORMERS_OFFLINE is set"])?;
    assert!(hub.state().requests.is_empty());

    hub.state().token = Some("secret");
    let run =
        hub.download().env("HUGGING_FACE_HUB_TOKEN", "secret").env("HF_HUB_DISABLE_SYMLINKS", "1");
    run.env("HUGGINGFACE_HUB_CACHE", "${HF_HOME}/other").succeeds()?;
    let snapshot = hub.home.path().join("other/models--owner--tiny/snapshots").join(COMMIT);
    assert!(snapshot.join(WEIGHTS).symlink_metadata()?.is_file());
    Ok(())
}

fn a_partly_cached_model_does_not_run() -> Outcome {
    let hub = MockHub::of("llama2")?;
    let wanted = generate(hub.model.path()).args(&["--device", "cpu"]).succeeds()?.0;
    for (files, marks, lacking) in [
        (&[][..], &["generation_config.json", "chat_template.jinja"][..], TEMPLATE_FILE),
        (&[TEMPLATE_FILE], &[], "generation_config.json"),
        (&[], &["generation_config.json", TEMPLATE_FILE], "chat_template.jinja"),
    ] {
        hub.fill(files, marks)?;
        hub.offline().fails_with(&["cached only in part", lacking, "HF_HUB_OFFLINE"])?;
        hub.trouble("HEAD", "config.json", 400, &[]);
        hub.generate().fails_with(&["cached only in part", lacking, "400"])?;
        assert_eq!(hub.generate().succeeds()?.0, wanted);
    }

    let hub = MockHub::serving(&Tiny::bert())?;
    let modules = json!([{ "type": "sentence_transformers.models.Pooling", "path": "1_Pooling" }]);
    fs::write(hub.model.path().join("modules.json"), modules.to_string())?;
    for (files, lacking) in [
        (&[TEMPLATE_FILE][..], "modules.json"),
        (&[TEMPLATE_FILE, "modules.json"], "1_Pooling/config.json"),
        (&[TEMPLATE_FILE, "modules.json"], "config_sentence_transformers.json"),
    ] {
        hub.fill(files, &["sentence_bert_config.json"])?;
        let run = hub.serve(coracle(&["embed", ID, "--text", "a", "--device", "cpu"]));
        run.env("HF_HUB_OFFLINE", "1").fails_with(&["cached only in part", lacking])?;
    }
    Ok(())
}

fn a_cache_that_another_program_filled_runs_offline() -> Outcome {
    let hub = MockHub::of("llama2")?;
    let wanted = generate(hub.model.path()).args(&["--device", "cpu"]).succeeds()?.0;
    let warns = |run: Run| {
        let (text, notes) = run.succeeds()?;
        assert_eq!(text, wanted);
        assert!(!notes.contains("additional_chat_templates"), "{notes}");
        Outcome::Ok(notes.contains("runs without"))
    };
    // It looked for fewer files than coracle does. The hub settles that once, if it is not busy.
    hub.fill(&[TEMPLATE_FILE], &["generation_config.json"])?;
    assert!(warns(hub.offline())?);
    hub.trouble("HEAD", "config.json", 429, &[("retry-after", "300")]);
    assert!(warns(hub.generate())? && !warns(hub.generate())? && !warns(hub.offline())?);

    // Only names are left that hardly any model has.
    let usual = "generation_config.json special_tokens_map.json added_tokens.json \
                 chat_template.json chat_template.jinja adapter_config.json";
    hub.fill(&[TEMPLATE_FILE], &usual.split(' ').collect::<Vec<_>>())?;
    assert!(!warns(hub.offline())?);

    // It took the whole repository, and marked nothing.
    hub.fill(&[TEMPLATE_FILE, ".gitattributes"], &[])?;
    assert!(!warns(hub.offline())?);

    hub.fill(&[TEMPLATE_FILE], &[])?;
    fs::create_dir(hub.cached("../../trees"))?;
    let record = |names: &[&str]| {
        let files: serde_json::Value = names.iter().map(|&it| (it, json!({ "size": 1 }))).collect();
        let tree = json!({ "format_version": 1, "files": files }).to_string();
        fs::write(hub.cached(&format!("../../trees/{COMMIT}.json")), tree)
    };
    record(&LLAMA_FILES)?;
    assert!(!warns(hub.offline())?);
    record(&[&LLAMA_FILES[..], &["chat_template.jinja"]].concat())?;
    hub.offline().fails_with(&["chat_template.jinja"]).map(drop)
}

#[cfg(unix)]
fn shards_may_lie_in_the_shared_store() -> Outcome {
    let hub = MockHub::of("qwen2")?;
    let (text, store) = (hub.generate().succeeds()?.0, hub.home.path().join("hub/blobs"));
    for blob in fs::read_dir(hub.cached("../../blobs"))?.collect::<Result<Vec<_>, _>>()? {
        let hash = blob.file_name().to_string_lossy().into_owned();
        if hash.len() == 64 {
            let place = format!("{}/{hash}", &hash[..2]);
            fs::create_dir_all(store.join(&hash[..2]))?;
            fs::rename(blob.path(), store.join(&place))?;
            std::os::unix::fs::symlink(format!("../../blobs/{place}"), blob.path())?;
        }
    }
    hub.offline().fails_with(&["not within the model's folder"])?;
    fs::write(store.join(".huggingface-shared-blobs"), "1\n")?;
    assert_eq!(hub.offline().succeeds()?.0, text);
    assert!(!hub.download().succeeds()?.1.contains("downloading"));
    Ok(())
}
