//! What `generate`, `chat` and `embed` make of a model's files, and of their standard input.

use std::{collections::BTreeSet, fs, path::Path, process::Stdio};

use coracle_tests::{
    harness::{Outcome, Suite, assert_mentions},
    tiny::{Tiny, Variant},
};
use serde_json::{Value, json};

use crate::{Run, coracle};

pub fn register(suite: &mut Suite) {
    suite.add(&[], the_files_end_a_reply);
    suite.add(&[], an_adapter_ends_a_reply_at_its_stop_strings);
    suite.add(&[], max_length_drops_old_turns_and_ends_no_chat);
    suite.add(&[], the_end_of_a_turn_is_not_doubled);
    suite.add(&[], weights_in_double_are_refused_by_name);
    suite.add(&[], an_adapter_on_another_base_is_named);
    suite.add(&[], a_template_without_a_system_turn_is_named);
    suite.add(&[], equal_prompts_draw_apart);
    suite.add(&[], generate_takes_piped_text);
    suite.add(&[], an_idle_pipe_holds_nothing_up);
    suite.add(&[], chat_keeps_what_is_piped);
    suite.add(&[], embed_takes_piped_lines_and_prompts);
}

fn on(model: &Path, arguments: &[&str], input: &str) -> Run {
    let mut run = coracle(&arguments[..1]);
    run.command.arg(model);
    Run { input: input.into(), ..run.args(&arguments[1..]).args(&["--device", "cpu"]) }
}

fn the_files_end_a_reply() -> Outcome {
    let reply = |mut settings: Value, flags: &[&str]| {
        settings["sequence_bias"] = json!([[[b'b'], 1e4]]);
        let model =
            Tiny::named("gpt2").write_with(&json!({ "generation_config.json": settings }))?;
        let result = on(model.path(), &["generate", "--prompt", "a"], "").args(flags).json()?;
        Outcome::Ok(json!([result["text"], result["stop_reason"]]))
    };
    let short = json!({ "max_new_tokens": 3 });
    assert_eq!(reply(short.clone(), &[])?, json!(["bbb", "max_tokens"]));
    assert_eq!(reply(short, &["--max-tokens", "4"])?, json!(["bbbb", "max_tokens"]));
    assert_eq!(reply(json!({ "stop_strings": "bb" }), &[])?, json!(["bb", "stop_string"]));
    let ends = json!({ "eos_token_id": b'b' });
    assert_eq!(reply(ends, &[])?, json!(["", "end_token"]));
    Ok(())
}

fn an_adapter_ends_a_reply_at_its_stop_strings() -> Outcome {
    let mut variant = Variant::named("adapter::some_blocks");
    let files = &mut variant.record["files"];
    files["generation_config.json"] = json!({ "sequence_bias": [[[b'b'], 1e4]] });
    files["adapter/generation_config.json"] = json!({ "stop_strings": ["bbb"] });
    let (model, flags) = (variant.write()?, ["generate", "--prompt", "a", "--max-tokens", "5"]);
    let adapter = model.path().join("adapter");
    fs::copy(model.path().join("tokenizer.json"), adapter.join("tokenizer.json"))?;
    assert_eq!(on(model.path(), &flags, "").json()?["text"], "bbbbb");
    let result = on(model.path(), &flags, "").path("--adapter", &adapter).json()?;
    assert_eq!([&result["text"], &result["stop_reason"]], ["bbb", "stop_string"]);
    Ok(())
}

fn max_length_drops_old_turns_and_ends_no_chat() -> Outcome {
    let settings = json!({ "max_length": 30, "sequence_bias": [[[b'b'], 1e4]] });
    let model = Tiny::named("gpt2").write_with(&json!({ "generation_config.json": settings }))?;
    let input = format!("a\nc\n{}\nd\n", "long ".repeat(8));
    let turns = on(model.path(), &["chat", "--context", "64"], &input).json()?["turns"].take();
    assert_eq!(turns[1]["prompt_tokens"], json!(b"U:c\nA:"));
    // A message that is too long for it alone is answered to the end of the context.
    let lengths = [0, 1, 2, 3].map(|at| turns[at]["text"].as_str().map_or(0, str::len));
    assert!(lengths[..2] == [24, 24] && lengths[2] >= 19 && lengths[3] == 24, "{lengths:?}");
    Ok(())
}

fn the_end_of_a_turn_is_not_doubled() -> Outcome {
    let spelled = b":ok [END]".windows(2).map(|pair| json!([pair, 1e4])).collect::<Vec<_>>();
    for stop in [" [END]", "[EN", "k"] {
        let model = Tiny::named("gpt2").write_with(&json!({
            "generation_config.json": { "sequence_bias": spelled, "stop_strings": stop },
            "chat_template.jinja": "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} [END]\
                                    {% endfor %}{{ 'a:' if add_generation_prompt }}",
        }))?;
        let turns = on(model.path(), &["chat"], "x\ny\n").json()?["turns"].take();
        let prompt = String::from_utf8(serde_json::from_value(turns[1]["prompt_tokens"].clone())?)?;
        assert_eq!(prompt, "u:x [END]a:ok [END]u:y [END]a:");
    }
    Ok(())
}

fn weights_in_double_are_refused_by_name() -> Outcome {
    let tiny = Tiny::named("gpt2");
    let (model, mut header, mut end) = (tiny.write()?, json!({}), 0);
    for (name, shape) in &tiny.shapes {
        let start = end;
        end += 8 * shape.iter().product::<usize>();
        header[name] = json!({ "dtype": "F64", "shape": shape, "data_offsets": [start, end] });
    }
    let header = header.to_string().into_bytes();
    let file = [(header.len() as u64).to_le_bytes().into(), header, vec![0; end]].concat();
    fs::write(model.path().join("model.safetensors"), file)?;
    let run = on(model.path(), &["generate", "--prompt", "a"], "");
    run.fails_with(&["model.safetensors", "tensor transformer.", "F64", "float32"]).map(drop)
}

fn an_adapter_on_another_base_is_named() -> Outcome {
    let (mut variant, top) = (Variant::named("adapter::some_blocks"), tempfile::tempdir()?);
    let config = &mut variant.record["files"]["adapter/adapter_config.json"];
    config["base_model_name_or_path"] = json!("someone/alder");
    for (name, is_own) in [("alder", true), ("birch", false)] {
        let folder = top.path().join(name);
        fs::rename(variant.write()?.path(), &folder)?;
        let flags = ["generate", "--prompt", "a", "--max-tokens", "1", "--adapter", "adapter"];
        let mut run = on(".".as_ref(), &flags, "");
        run.command.current_dir(folder);
        assert_eq!(run.succeeds()?.1.contains("trained for \"someone/alder\""), !is_own);
    }
    Ok(())
}

fn a_template_without_a_system_turn_is_named() -> Outcome {
    let last_only = json!({ "chat_template": "{{ messages[-1].content }}" });
    let model = Tiny::named("gpt2").write_with(&json!({ "tokenizer_config.json": last_only }))?;
    let run = on(model.path(), &["generate", "--prompt", "a", "--system", "Be brief."], "");
    run.fails_with(&["no place for --system"]).map(drop)
}

fn equal_prompts_draw_apart() -> Outcome {
    let model = Tiny::named("llama2").write()?;
    let draw = |batch_size| {
        let flags = ["--temperature", "9", "--seed", "1", "--max-tokens", "6", "--json"];
        let run = on(model.path(), &["generate", "--prompts", "-"], "a\na\n\na\na\n").args(&flags);
        let (stdout, stderr) = run.args(&["--batch-size", batch_size]).succeeds()?;
        assert_mentions(&stderr, &["blank lines, such as line 3"]);
        let results: Vec<Value> =
            serde_json::from_value(serde_json::from_str::<Value>(&stdout)?["results"].take())?;
        assert!(results.iter().map(|it| &it["line"]).eq(&[1, 2, 4, 5].map(Value::from)));
        Outcome::Ok(results.iter().map(|it| it["tokens"].to_string()).collect::<Vec<_>>())
    };
    let replies = draw("4")?;
    assert_eq!(replies.iter().collect::<BTreeSet<_>>().len(), 4);
    assert_eq!(draw("3")?, replies);
    Ok(())
}

fn generate_takes_piped_text() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let run = |flags: &[&str], input| {
        on(model.path(), &["generate", "--max-tokens", "1"], input).args(flags)
    };
    for (flags, prompt) in [
        (&[][..], "U: b\n\nc\nA:"),
        (&["--raw", "--prompt", "-"], " b\n\nc"),
        (&["--raw", "--prompt", "a:", "--prompt", "-"], "a:\n\n b\n\nc"),
        (&["--system", "-", "--prompt", "a"], "S: b\n\nc\nU:a\nA:"),
    ] {
        let result = run(flags, "\u{feff} b\r\n\r\nc\r\n").json()?;
        assert_eq!(result["prompt_tokens"], json!(prompt.as_bytes()));
    }
    run(&[], "").fails_with(&["standard input has no text"])?;
    run(&["--system", "-"], "").fails_with(&["only one"]).map(drop)
}

fn an_idle_pipe_holds_nothing_up() -> Outcome {
    let (language, bert) = (Tiny::named("gpt2").write()?, Tiny::bert().write()?);
    for (model, flags) in [
        (&language, &["generate", "--max-tokens", "1", "--prompt", "a"][..]),
        (&bert, &["embed", "--text", "a"]),
    ] {
        let (reader, _open_to_the_end) = std::io::pipe()?;
        for (stdin, is_told) in [(Stdio::from(reader), true), (Stdio::null(), false)] {
            let output = on(model.path(), flags, "").command.stdin(stdin).output()?;
            let stderr = String::from_utf8(output.stderr)?;
            assert!(output.status.success(), "{stderr}");
            assert_eq!(stderr.contains("standard input is not read"), is_told);
        }
    }
    Ok(())
}

fn chat_keeps_what_is_piped() -> Outcome {
    let model = Tiny::named("gpt2").write()?;
    let run = || on(model.path(), &["chat", "--max-tokens", "1"], "  a\n\nb\n");
    assert_eq!(run().json()?["turns"][0]["prompt_tokens"], json!(b"U:  a\nA:"));
    assert_mentions(&run().succeeds()?.1, &["a blank line is no turn"]);
    let turns = run().args(&["--prompt", "-"]).json()?["turns"].take();
    assert_eq!(turns[0]["prompt_tokens"], json!(b"U:  a\n\nb\nA:"));
    assert!(turns[1].is_null());
    Ok(())
}

fn embed_takes_piped_lines_and_prompts() -> Outcome {
    let model = Variant::named("embedding::prompt").write()?;
    let vectors = |flags: &[&str], input| {
        Outcome::Ok(on(model.path(), &["embed"], input).args(flags).json()?["embeddings"].take())
    };
    let given = vectors(&["--text", "a", "b", "", "c"], "")?;
    assert_eq!(vectors(&[], "a\r\nb\r\n\r\nc\r\n")?, given);
    assert_eq!(vectors(&["--text", "a", "-", "c"], "b\n\n")?, given);
    let bare = ["--prompt-name", "document"];
    assert_eq!(vectors(&bare, "Find: a\nFind: b\nFind: \nFind: c")?, given);
    let unit: Vec<f32> = serde_json::from_value(vectors(&["--normalize"], "a")?[0].take())?;
    assert!((unit.iter().map(|it| it * it).sum::<f32>() - 1.0).abs() < 1e-5);
    Ok(())
}
