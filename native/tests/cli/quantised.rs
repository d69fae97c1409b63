//! GGUF files, `--quantize` and `--mixed-precision`.

use std::{
    fs,
    path::{Path, PathBuf},
};

use coracle::{BlockFormat, DType, Device, models::LanguageModel};
use coracle_native::{CacheFolder, LocalModel, Wait};
use coracle_tests::{
    gguf::GgufFile,
    harness::{Outcome, Suite, assert_mentions},
    tiny::Tiny,
};
use serde_json::json;

use crate::{
    coracle,
    finetune::{Job, TEXT, assert_within},
    generate,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], a_gguf_file_and_its_folder_share_replies_and_adapters);
    suite.add(&[], a_model_is_quantised_once);
    suite.add(&[], stale_copies_go_unless_they_are_in_use);
    suite.add(&[], a_copy_with_no_origin_is_used_and_later_removed);
    suite.add(&[], a_new_revision_supersedes_the_old);
    suite.add(&[], lora_trains_over_quantised_weights);
    suite.add(&[], mixed_precision_resumes);
}

const LORA: &str = "--lora-rank 2 --seq-len 16 --lr 0.02";

fn a_gguf_file_and_its_folder_share_replies_and_adapters() -> Outcome {
    let tiny = Tiny::named("llama2");
    let mut job = Job::new(&tiny, "a.txt", TEXT)?;
    let (folder, file, flags) =
        (job.model.clone(), job.out("tiny.gguf"), format!("{LORA} --steps 4"));
    GgufFile::of(&tiny)?.write(&file)?;
    let from_folder = job.losses("of folder", &flags)?;
    job.model = file.clone();
    assert_within(1e-5, &job.losses("of file", &flags)?, &from_folder);
    let reply = |model| generate(model).path("--adapter", &job.out("of file")).json();
    assert_eq!(reply(&file)?["tokens"], reply(&folder)?["tokens"]);
    // Trained whole, it becomes a folder.
    job.losses("whole", "--steps 1 --seq-len 16 --lr 0")?;
    assert_eq!(generate(&job.out("whole")).json()?["tokens"], generate(&file).json()?["tokens"]);
    generate(&job.out("none.gguf")).fails_with(&["none.gguf"]).map(drop)
}

fn a_model_is_quantised_once() -> Outcome {
    let (model, cache) = (Tiny::large().write()?, tempfile::tempdir()?);
    let run = |format| {
        generate(model.path()).args(&["--quantize", format]).env("CORACLE_CACHE", cache.path())
    };
    let converts = || Outcome::Ok(run("q4_0").succeeds()?.1.contains("quantising to q4_0"));
    assert!(converts()? && !converts()?);
    let cached =
        fs::read_dir(cache.path().join("models"))?.next().ok_or("nothing is cached")??.path();
    let stored = LanguageModel::load(&LocalModel::open(&cached)?, &Device::cpu()).wait()?;
    let dtypes = ["model.embed_tokens", "model.layers.1.mlp.up_proj", "model.norm"]
        .map(|name| stored.weights()[&format!("{name}.weight")].dtype());
    let [fine, coarse] = [BlockFormat::Q8_0, BlockFormat::Q4_0].map(DType::Quantised);
    assert_eq!(dtypes, [fine, coarse, DType::F16]);
    assert_eq!(run("q4_0").json()?["tokens"], generate(&cached).json()?["tokens"]);
    generate(&cached).args(&["--quantize", "q8_0"]).fails_with(&["weights already"])?;
    drop(stored);

    let bytes = fs::read(&cached)?;
    fs::write(&cached, &bytes[..bytes.len() / 2])?;
    assert!(converts()? && fs::read(&cached)? == bytes);
    fs::write(model.path().join("generation_config.json"), json!({}).to_string())?;
    assert!(converts()?);
    assert_mentions(&run("Q8_0").succeeds()?.1, &["quantising to q8_0"]);
    run("q3_k").fails_with(&["q3_k", "q8_0, q6_k, q4_k, q4_0"])?;
    let mut chat = coracle(&["chat", "--quantize", "q8_0", "--max-tokens", "2", "--prompt", "Hi"]);
    chat.command.arg(model.path());
    chat.env("CORACLE_CACHE", cache.path()).succeeds().map(drop)
}

/// The copy, and whether it had to be made.
fn quantise(model: &Path, format: BlockFormat, cache: &Path) -> Outcome<(LocalModel, bool)> {
    let mut converts = false;
    let copy =
        LocalModel::open(model)?.quantize(format, &CacheFolder::new(cache), |_| converts = true)?;
    Ok((copy, converts))
}

fn copy_of(model: &Path, cache: &Path) -> Outcome<PathBuf> {
    Ok(quantise(model, BlockFormat::Q8_0, cache)?.0.path().into())
}

fn change(model: &Path) -> Outcome {
    let config = model.join("config.json");
    Ok(fs::write(&config, fs::read_to_string(&config)? + " ")?)
}

/// Another process quantises another model.
fn sweep(cache: &Path) -> Outcome {
    let other = Tiny::named("llama2").write()?;
    let run = generate(other.path()).args(&["--quantize", "q8_0", "--device", "cpu"]);
    run.env("CORACLE_CACHE", cache).succeeds().map(drop)
}

fn stale_copies_go_unless_they_are_in_use() -> Outcome {
    let (tiny, cache) = (Tiny::named("llama2"), tempfile::tempdir()?);
    let (changed, removed, kept) = (tiny.write()?, tiny.write()?, tiny.write()?);
    let copy = |model: &tempfile::TempDir| copy_of(model.path(), cache.path());
    let (of_changed, of_removed, of_kept) = (copy(&changed)?, copy(&removed)?, copy(&kept)?);
    let (files, _) = quantise(changed.path(), BlockFormat::Q4_0, cache.path())?;
    let (in_use, model) =
        (files.path().to_owned(), LanguageModel::load(&files, &Device::cpu()).wait()?);
    drop((files, removed));
    change(changed.path())?;

    sweep(cache.path())?;
    let exist = || [&of_changed, &of_removed, &of_kept, &in_use].map(|it| it.exists());
    assert_eq!(exist(), [false, false, true, true]);
    drop(model);
    sweep(cache.path())?;
    assert_eq!(exist(), [false, false, true, false]);
    Ok(())
}

/// The first release noted no origins.
fn a_copy_with_no_origin_is_used_and_later_removed() -> Outcome {
    let (model, cache) = (Tiny::named("llama2").write()?, tempfile::tempdir()?);
    let copy = copy_of(model.path(), cache.path())?;
    fs::remove_dir_all(cache.path().join("origins"))?;
    sweep(cache.path())?;
    assert!(!quantise(model.path(), BlockFormat::Q8_0, cache.path())?.1);
    change(model.path())?;
    sweep(cache.path())?;
    assert!(!copy.exists());
    Ok(())
}

fn a_new_revision_supersedes_the_old() -> Outcome {
    let (repository, cache) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let [old, new] = ["old", "new"].map(|it| repository.path().join("snapshots").join(it));
    for folder in ["snapshots", "refs"] {
        fs::create_dir(repository.path().join(folder))?;
    }
    fs::write(repository.path().join("refs/main"), "new")?;
    for snapshot in [&old, &new] {
        fs::rename(Tiny::named("llama2").write()?.keep(), snapshot)?;
    }
    let copies_after = |model: &Path| {
        let run = generate(model).args(&["--quantize", "q8_0", "--device", "cpu"]);
        run.env("CORACLE_CACHE", cache.path()).succeeds()?;
        Outcome::Ok(fs::read_dir(cache.path().join("models"))?.count())
    };
    assert_eq!([copies_after(&new)?, copies_after(&old)?, copies_after(&new)?], [1, 2, 1]);
    Ok(())
}

fn lora_trains_over_quantised_weights() -> Outcome {
    for name in ["qwen3", "gpt2"] {
        let job = Job::new(&Tiny::named(name), "a.txt", TEXT)?;
        let run = |out, flags: &str| {
            let mut result = job.run(out, flags).env("CORACLE_CACHE", job.out("cache")).json()?;
            Outcome::Ok(serde_json::from_value::<Vec<f64>>(result["losses"].take())?)
        };
        let plain = run("plain", &format!("{LORA} --steps 6"))?;
        let quantised = run("whole", &format!("{LORA} --steps 6 --quantize q8_0"))?;
        assert!(quantised != plain && quantised[5] < quantised[0]);
        assert_within(2e-2, &quantised, &plain);
        run("halves", &format!("{LORA} --steps 3 --quantize q8_0"))?;
        assert_within(1e-5, &run("halves", "--steps 6 --resume")?, &quantised[3..]);
        job.run("halves", "--steps 7 --resume --quantize q4_0").fails_with(&["--quantize q8_0"])?;
        job.run("full", "--steps 1 --quantize q4_0").fails_with(&["--lora-rank"])?;
    }
    Ok(())
}

fn mixed_precision_resumes() -> Outcome {
    let job = Job::new(&Tiny::named("llama_biases"), "a.txt", TEXT)?;
    let flags =
        |steps, dtype| format!("--seq-len 16 --lr 1e-3 --steps {steps} --mixed-precision {dtype}");
    let exact = job.losses("f32", "--seq-len 16 --lr 1e-3 --steps 6")?;
    for (dtype, tolerance) in [("bf16", 3e-2), ("f16", 4e-3)] {
        let mixed = job.losses(dtype, &flags(6, dtype))?;
        assert_ne!(mixed, exact);
        assert_within(tolerance, &mixed, &exact);
        let halves = format!("{dtype} in halves");
        job.losses(&halves, &flags(3, dtype))?;
        assert_eq!(job.losses(&halves, "--steps 6 --resume")?, mixed[3..]);
    }
    Ok(())
}
