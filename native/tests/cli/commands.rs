//! What each command prints when all goes well.

use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_mentions},
    tiny::Tiny,
};
use serde_json::json;

use crate::{Run, coracle, generate};

pub fn register(suite: &mut Suite) {
    suite.add(&[], devices_end_with_the_cpu);
    suite.add(&[], generate_streams_the_text_that_json_reports);
    suite.add(&[], a_seed_repeats_a_draw);
    suite.add(&[Need::Gpu], a_budget_changes_no_token);
    suite.add(&[], chat_keeps_its_cache_and_drops_old_turns);
    suite.add(&[Need::Gpu], chat_goes_on_when_its_cache_outgrows_the_budget);
    suite.add(&[], a_file_of_prompts_gives_the_replies_of_each);
    suite.add(&[], embed_prints_a_vector_for_each_text);
    suite.add(&[], bench_reports_rates);
}

fn devices_end_with_the_cpu() -> Outcome {
    assert!(coracle(&["devices"]).succeeds()?.0.lines().last().unwrap().starts_with("cpu: "));
    let listed = coracle(&["devices"]).json()?;
    assert_eq!(listed["devices"].as_array().unwrap().last().unwrap()["backend"], "cpu");
    Ok(())
}

fn generate_streams_the_text_that_json_reports() -> Outcome {
    let model = Tiny::named("qwen2").write()?;
    let run = || generate(model.path()).args(&["--device", "cpu"]);
    let (result, (stdout, stderr)) = (run().json()?, run().succeeds()?);
    assert_eq!(stdout, format!("{}\n", result["text"].as_str().unwrap()));
    assert_mentions(&stderr, &["running on cpu"]);
    assert_eq!(result["prompt_tokens"], json!(b"U:Hello\nA:"));
    assert_eq!(run().args(&["--raw"]).json()?["prompt_tokens"], json!(b"Hello"));
    assert_eq!(result["tokens"].as_array().unwrap().len(), 6);
    for key in ["prefill_tokens_per_s", "decode_tokens_per_s", "dispatches_last_step"] {
        assert!(result[key].as_f64().unwrap() > 0.0, "{key}");
    }
    assert_eq!(result["device"]["backend"], "cpu");
    Ok(())
}

fn a_seed_repeats_a_draw() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let draw = |flags: &[&str]| {
        let run = generate(model.path()).args(&["--device", "cpu"]).args(flags);
        Outcome::Ok(run.json()?["tokens"].take())
    };
    let seeded = |seed| draw(&["--temperature", "5", "--seed", seed]);
    assert_eq!(seeded("1")?, seeded("1")?);
    assert_ne!(seeded("1")?, seeded("2")?);
    assert_eq!(draw(&["--temperature", "5", "--top-k", "1"])?, draw(&[])?);
    Ok(())
}

fn a_budget_changes_no_token() -> Outcome {
    let model = Tiny::large().write()?;
    let paged = generate(model.path()).args(&["--device", "gpu", "--gpu-memory", "6MiB"]).json()?;
    assert_eq!(
        paged["tokens"],
        generate(model.path()).args(&["--device", "cpu"]).json()?["tokens"]
    );
    let memory = |key: &str| paged["memory"][key].as_u64().unwrap();
    assert!(memory("budget") == 6 << 20 && memory("peak") <= 6 << 20);
    assert!(
        memory("uploaded") > memory("uploaded_last_step") && memory("uploaded_last_step") > 1 << 20
    );
    // Greedy decoding reads back one number for each token, warm-up included.
    assert_eq!(memory("downloaded"), 4 * (6 + 2));
    Ok(())
}

fn chat_keeps_its_cache_and_drops_old_turns() -> Outcome {
    let model = Tiny::named("llama3").write()?;
    let folder = model.path().to_str().unwrap();
    let chat =
        coracle(&["chat", folder, "--device", "cpu", "--max-tokens", "2", "--context", "48"]);
    let result =
        Run { input: "\u{feff}first\r\n\nsecond\nand the third one\n".into(), ..chat }.json()?;
    let turns = result["turns"].as_array().unwrap();
    assert_eq!(turns.len(), 3);
    assert_eq!(turns[0]["prompt_tokens"], json!(b"U:first\nA:"));
    assert!(turns[1]["cached_tokens"].as_u64().unwrap() >= 10);
    assert_eq!(turns[2]["prompt_tokens"], json!(b"U:and the third one\nA:"));
    Ok(())
}

fn chat_goes_on_when_its_cache_outgrows_the_budget() -> Outcome {
    let model = Tiny::large().write()?;
    let chat = |flags: &[&str]| {
        let chat =
            coracle(&["chat", model.path().to_str().unwrap(), "--max-tokens", "2"]).args(flags);
        let mut result =
            Run { input: format!("{}\n", "a".repeat(100)).repeat(6), ..chat }.json()?;
        Outcome::Ok((result["turns"][5]["tokens"].take(), result["memory"].take()))
    };
    let (tokens, memory) = chat(&["--device", "gpu", "--gpu-memory", "3MiB"])?;
    assert!(tokens.is_array() && memory["host"]["peak"].as_u64() > Some(1 << 20));
    assert_eq!(tokens, chat(&["--device", "cpu"])?.0);
    Ok(())
}

fn a_file_of_prompts_gives_the_replies_of_each() -> Outcome {
    let model = Tiny::named("qwen3").write()?;
    let (folder, file) = (model.path().to_str().unwrap(), model.path().join("prompts.txt"));
    let run = || {
        coracle(&["generate", folder, "--device", "cpu", "--max-tokens", "5", "--context", "40"])
    };
    std::fs::write(&file, "\u{feff}Hello\r\n\r\nA longer one\r\n--é")?;
    let results =
        run().path("--prompts", &file).args(&["--batch-size", "2"]).json()?["results"].take();
    let mut printed = String::new();
    for (at, prompt) in ["Hello", "A longer one", "--é"].into_iter().enumerate() {
        let alone = run().args(&["--prompt", prompt]).json()?;
        assert!(
            ["prompt_tokens", "tokens", "text"].iter().all(|key| results[at][key] == alone[key])
        );
        printed += &format!("> {prompt}\n{}\n\n", alone["text"].as_str().unwrap());
    }
    assert_eq!(run().path("--prompts", &file).succeeds()?.0, printed);
    std::fs::write(&file, format!("a\n\n{}", "b".repeat(50)))?;
    run().path("--prompts", &file).fails_with(&["line 3", "context holds 40"])?;
    std::fs::write(&file, " \n")?;
    run().path("--prompts", &file).fails_with(&["has no prompt"]).map(drop)
}

fn bench_reports_rates() -> Outcome {
    let model = Tiny::named("llama3").write()?;
    let folder = model.path().to_str().unwrap();
    let result = coracle(&["bench", folder, "--device", "cpu", "--repeats", "1"]).json()?;
    for key in ["prefill_tokens_per_s", "decode_tokens_per_s"] {
        assert!(result[key].as_f64().unwrap() > 0.0, "{key}");
    }
    Ok(())
}

fn embed_prints_a_vector_for_each_text() -> Outcome {
    let (tiny, long) = (Tiny::bert(), "x".repeat(50));
    let model = tiny.write()?;
    let folder = model.path().to_str().ok_or("the path is not text")?;
    let texts = ["--text", "P", &long, "--text=-1"];
    let run = || coracle(&["embed", folder, "--device", "cpu", "--normalize"]).args(&texts);
    let (result, (stdout, stderr)) = (run().json()?, run().succeeds()?);
    let vectors: Vec<Vec<f32>> = serde_json::from_value(result["embeddings"].clone())?;
    let printed = stdout.lines().map(|line| line.split(' ').map(str::parse).collect());
    assert_eq!(printed.collect::<Result<Vec<Vec<f32>>, _>>()?, vectors);
    assert!((f64::from(vectors[0][7]) - tiny.logits[0][7]).abs() < 1e-5);
    assert_eq!(result["truncated"], json!([false, true, false]));
    assert_eq!(result["device"]["backend"], "cpu");
    assert_mentions(&stderr, &["text 2 was cut"]);
    Ok(())
}
