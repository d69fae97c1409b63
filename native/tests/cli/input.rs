//! What `finetune` makes of its data: all of it is trained on as it is meant, or it is refused.

use std::{fs, io::Write};

use coracle::Device;
use coracle_native::{load_checkpoint, save_checkpoint};
use coracle_tests::{
    gguf::GgufFile,
    harness::{Outcome, Suite, assert_mentions},
    tiny::Tiny,
};
use flate2::{Compression, write::GzEncoder};
use serde_json::{Value, json};

use crate::{
    finetune::{Job, TEXT, chat},
    generate,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], blank_lines_are_trained_on);
    suite.add(&[], json_may_come_in_any_form);
    suite.add(&[], a_table_is_read_whatever_its_name);
    suite.add(&[], version_2_goes_on_with_the_text_of_a_record);
    suite.add(&[], unfit_tables_and_archives_are_refused_by_name);
    suite.add(&[], prose_is_not_taken_for_a_table_or_json);
    suite.add(&[], tools_and_reasoning_are_trained_on);
    suite.add(&[], what_is_left_out_anywhere_is_named);
    suite.add(&[], a_turn_of_weight_0_is_not_trained_on);
    suite.add(&[], version_1_goes_on_with_its_gguf_tokens);
    suite.add(&[], a_tuned_model_stops_at_the_end_of_its_turn);
    suite.add(&[], version_1_goes_on_without_blank_lines);
    suite.add(&[], version_1_goes_on_with_its_chats_and_its_day);
}

const ONE_STEP: &str = "--steps 1 --batch-size 2 --seq-len 64";

impl Job {
    fn with_data(data: impl AsRef<[u8]>) -> Outcome<Self> {
        Self::new(&Tiny::named("llama3"), "data", data)
    }

    pub fn set_template(&self, template: &str) -> Outcome {
        Ok(fs::write(self.model.join("chat_template.jinja"), template)?)
    }

    fn note(&self, out: &str, key: &str) -> Outcome<Option<String>> {
        let checkpoint =
            load_checkpoint(self.out(out).join("checkpoint.safetensors"), &Device::cpu())?;
        Ok(checkpoint.note(key).map(Into::into))
    }

    /// Stands for all the tokens that a file gives, and for which of them are targets.
    fn hash_of(&mut self, file: &str, data: impl AsRef<[u8]>) -> Outcome<Option<String>> {
        self.data = self.out(file);
        fs::write(&self.data, data)?;
        self.losses("out", ONE_STEP)?;
        let hash = self.note("out", "data with the hash")?;
        fs::remove_dir_all(self.out("out"))?;
        Ok(hash)
    }

    /// Makes a run one that version 1 left.
    fn relabel(&self, out: &str) -> Outcome {
        assert_eq!(self.note(out, "finetune")?.as_deref(), Some("3"));
        let path = self.out(out).join("checkpoint.safetensors");
        let checkpoint = load_checkpoint(&path, &Device::cpu())?.with_note("finetune", 1);
        Ok(save_checkpoint(&path, &checkpoint)?)
    }
}

fn gzipped(text: &str) -> Outcome<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes())?;
    Ok(encoder.finish()?)
}

fn blank_lines_are_trained_on() -> Outcome {
    let text = "\nOne.\n\n  \n\nTwo, and more.\n\n".repeat(3);
    let mut tiny = Tiny::named("llama3");
    tiny.config["eos_token_id"] = json!(b'\n');
    let mut job = Job::new(&tiny, "data", &text)?;
    let flags = "--steps 1 --batch-size 1 --seq-len 100";
    let plain = job.losses("plain", flags)?;
    // In JSONL a text gets an end token, unless it ends with one.
    fs::write(&job.data, json!({ "text": text }).to_string())?;
    assert_eq!(job.losses("json", flags)?, plain);
    assert_ne!(job.hash_of("a.txt", &text)?, job.hash_of("a.txt", text.replace("\n\n", "\n"))?);
    Ok(())
}

fn json_may_come_in_any_form() -> Outcome {
    let records: [Value; 2] =
        [serde_json::from_str(&chat(&["Hi", "Ho"]))?, json!({ "text": "Row" })];
    let lines = format!("{}\n{}\n", records[0], records[1]);
    let mut job = Job::with_data(&lines)?;
    let losses = job.losses("file", ONE_STEP)?;
    for name in ["-", "/dev/stdin"].iter().take(if cfg!(unix) { 2 } else { 1 }) {
        job.data = name.into();
        let mut run = job.run(&name.len().to_string(), ONE_STEP);
        run.input = json!(records).to_string();
        assert_eq!(run.json()?["losses"], json!(losses));
    }

    let want = job.hash_of("a.jsonl", &lines)?;
    let nulls = lines
        .replace("{\"text\"", "{\"messages\":null,\"text\"")
        .replace("{\"messages\":[", "{\"text\":null,\"tools\":null,\"messages\":[")
        .replace("\"role\"", "\"tool_calls\":null,\"role\"");
    let (first, second) = lines.split_at(9);
    for (file, data) in [
        ("a.txt", format!("{:#}", json!(records)).into_bytes()),
        ("a.json", format!("{:#}\n{:#}", records[0], records[1]).into()),
        ("a.jsonl", nulls.into()),
        ("a.JSONL.gz", gzipped(&lines)?),
        ("joined", [gzipped(first)?, gzipped(second)?].concat()),
    ] {
        assert_eq!(job.hash_of(file, data)?, want, "{file}");
    }
    Ok(())
}

fn a_table_is_read_whatever_its_name() -> Outcome {
    let mut job = Job::with_data("")?;
    let want = job.hash_of("a.jsonl", r#"{"text": "The river, at dawn."} {"text": "A boat"}"#)?;
    for table in [
        "id,text\n1,\"The river, at dawn.\"\n2,A boat\n",
        "Boats\n\nID; Text\n1; The river, at dawn.\n;\n2; \"A boat\"",
        "text\nThe river, at dawn.\nA boat\n",
        "sep=|\nid|text|\n1|The river, at dawn.|\nid|text|\n2|A boat|\n",
    ] {
        assert_eq!(job.hash_of("a.txt", table)?, want, "{table}");
    }
    Ok(())
}

fn version_2_goes_on_with_the_text_of_a_record() -> Outcome {
    let job =
        Job::with_data(r#"{"text": "Row your boat", "instruction": "Sing", "output": "La"}"#)?;
    let want = job.losses("whole", "--steps 2 --column text=text")?;
    assert_ne!(job.losses("chat", "--steps 2")?, want);
    let alone = Job::with_data(r#"{"text": "Row your boat"}"#)?;
    alone.losses("out", "--steps 1")?;
    let path = alone.out("out/checkpoint.safetensors");
    save_checkpoint(&path, &load_checkpoint(&path, &Device::cpu())?.with_note("finetune", 2))?;
    fs::copy(&job.data, &alone.data)?;
    assert_eq!(alone.losses("out", "--steps 2 --resume")?, want[1..]);
    Ok(())
}

fn unfit_tables_and_archives_are_refused_by_name() -> Outcome {
    let mut job = Job::with_data("")?;
    let zipped = gzipped(TEXT)?;
    for (file, data, cause) in [
        ("a.CSV", &b"One row\nand another\n"[..], "CSV"),
        ("a.tsv.gz", &zipped, "TSV"),
        ("a.txt", b"1,\"The river, at dawn.\"\n2,A boat\n", "CSV"),
        ("a.txt", b"review, sentiment\ngreat film, positive\ndull, negative\n", "CSV"),
        ("a.txt", b"film, mood\ngreat film, good\ndull, bad\n", "CSV"),
        ("a.txt", b"review,stars\nLong, but good,4\nDull,1\n", "CSV"),
        ("a.txt", b"opinion,points\nLong, but good,4\nDull,1\n", "CSV"),
        ("a.txt", b"sentence\nThe river, at dawn.\nA boat\n", "CSV"),
        ("a.txt", "很好看,好\n太长了,差\n不错,好\n没意思,差\n".as_bytes(), "CSV"),
        ("a.txt", b"ham\tSee you soon.\nspam\tWin a boat!\n", "TSV"),
        ("a.txt", b"When?\tAt noon, or so.\nWhere?\tHere.\n", "TSV"),
        ("a.txt", b"[\"The river\", \"A boat\"]", "JSON"),
        ("a.txt", b"[{\"text\": \"The river\"},\n", "cut off"),
        ("a.txt", b"Boats\n{\"text\": \"a\"}\n{\"text\": \"b\"}\n", "line 1: this is not JSON"),
        ("a.txt", b"```json\n{\"text\": \"a\"}\n```\n", "line 1: this is not JSON"),
        ("a.txt", b"id,text\n", "nothing to train on"),
        ("a.txt", b"{'text': 'The river'}\n", "not JSON"),
        ("a.txt", &zipped[..zipped.len() - 9], "gzip, and damaged"),
        ("a.txt", b"\x28\xb5\x2f\xfd\0", "zstd"),
        ("a.txt", b"PAR1\x15\0", "Parquet"),
    ] {
        job.data = job.out(file);
        fs::write(&job.data, data)?;
        job.run("out", ONE_STEP).fails_with(&[file, cause])?;
    }
    Ok(())
}

fn prose_is_not_taken_for_a_table_or_json() -> Outcome {
    let mut job = Job::with_data("")?;
    for text in [
        "Row, row\nSow, sow\nMow, mow\n",
        "\tOne paragraph.\n\tAnother.\n",
        "河水向东流,小船慢慢走。\n两岸青山远,天边一只鸥。\n",
        "ROMEO\tIs the river wide?\nJULIET\tIt is, my lord.\nROMEO\tThen row.\n",
        "Summary\nThe river is wide.\n",
        include_str!("../../../README.md"),
        "let a = 1;\nlet b = 2;\n",
        "[1] A note.\n[2] Another.\n",
        "Question\nIs it wide?\nAnswer\nIt is, at 1,000 feet.\n",
    ] {
        job.hash_of("a.txt", text)?;
    }
    Ok(())
}

fn tools_and_reasoning_are_trained_on() -> Outcome {
    let record = r#"{"tools": [{"b": 1, "a": "é"}], "messages": [{"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "reasoning_content": "Hm", "tool_calls": [1e-5]},
        {"role": "tool", "content": "7"}, {"role": "assistant", "content": "Ho"}]}"#;
    let mut job = Job::with_data(record)?;
    job.run("out", ONE_STEP).fails_with(&["has tool_calls", "does not show"])?;
    fs::write(&job.data, record.replace(r#", "tool_calls": [1e-5]"#, ""))?;
    assert_mentions(
        &job.run("noted", ONE_STEP).succeeds()?.1,
        &["not show", "reasoning_content, tools"],
    );

    job.set_template(
        "{{ tools | tojson if tools }}{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}\
         {{ m.content }}{{ m.tool_calls }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
    )?;
    let got = job.hash_of("a.json", record)?;
    job.set_template(
        r#"[{"b": 1, "a": "é"}]u:Hi;a:{% generation %}Hm[1e-05];{% endgeneration %}t:7;a:{% generation %}Ho;{% endgeneration %}"#,
    )?;
    assert_eq!(job.hash_of("a.json", chat(&["any", "any"]))?, got);
    Ok(())
}

fn what_is_left_out_anywhere_is_named() -> Outcome {
    let reply = |thought: &str, calls: &[u8]| json!({ "role": "assistant", "content": "Ho", "reasoning_content": thought, "tool_calls": calls });
    let record = |first: Value| {
        let user = json!({ "role": "user", "content": "Hi" });
        json!({ "messages": [user, first, user, reply("So", &[])] }).to_string()
    };
    let job = Job::with_data(record(reply("", &[1])))?;
    job.set_template(
        "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content if loop.last }}{{ m.content }}\
         {{ m.tool_calls[0] if m.tool_calls }};{% endfor %}{{ 'a:' if add_generation_prompt }}",
    )?;
    assert!(!job.run("whole", ONE_STEP).succeeds()?.1.contains("not trained on"));
    fs::write(&job.data, record(reply("Hm", &[1])))?;
    assert_mentions(&job.run("early", ONE_STEP).succeeds()?.1, &["reasoning_content (in part)"]);
    fs::write(&job.data, record(reply("", &[1, 2])))?;
    job.run("calls", ONE_STEP).fails_with(&["tool_calls", "in full"])?;
    fs::write(&job.data, json!({ "text": "Row", "completion": "on" }).to_string())?;
    assert_mentions(&job.run("text", ONE_STEP).succeeds()?.1, &["not trained on: completion"]);
    Ok(())
}

fn a_turn_of_weight_0_is_not_trained_on() -> Outcome {
    let weighted = |first: &str, second: &str| {
        chat(&["Hi", "No", "Eh", "Ho"])
            .replace("\"No\"", &format!("\"No\",\"weight\":{first}"))
            .replace("\"Ho\"", &format!("\"Ho\",\"weight\":{second}"))
    };
    let mut job = Job::with_data(weighted("0.5", "1"))?;
    job.run("out", ONE_STEP).fails_with(&["line 1", "0 or 1"])?;
    fs::write(&job.data, weighted("0", "0"))?;
    job.run("out", ONE_STEP).fails_with(&["nothing to learn"])?;
    let got = job.hash_of("a.json", weighted("0", "1"))?;
    job.set_template("U:Hi\nA:No\nU:Eh\nA:{% generation %}Ho\n{% endgeneration %}")?;
    assert_eq!(job.hash_of("a.json", chat(&["any", "any"]))?, got);
    Ok(())
}

fn version_1_goes_on_with_its_gguf_tokens() -> Outcome {
    let mut job = Job::with_data("Row</s> the cafe\u{301}<x>  on\n".repeat(3))?;
    let mut file = GgufFile::of(&Tiny::named("llama2"))?;
    let mut write = |name: &str, end: &str, is_plain: bool| {
        let tokens = file.metadata["tokenizer.ggml.tokens"].as_array().ok_or("it has no tokens")?;
        let tokens = [&tokens[..256], &[json!(end), json!("<x>")]].concat();
        let mut kinds = [1; 258];
        (kinds[257], kinds[usize::from(b'w')]) = (3, if is_plain { 1 } else { 5 });
        file.set("tokenizer.ggml.tokens", tokens);
        file.set("tokenizer.ggml.token_type", kinds.to_vec());
        file.set("tokenizer.ggml.normalizer.nfc", !is_plain);
        file.set("general.name", if is_plain { "Alder" } else { "Phi-3" });
        file.write(&job.out(name)).map(|()| job.out(name))
    };
    // Version 1 made nothing of what sets these two apart.
    let (plain, marked) = (write("plain.gguf", "<y>", true)?, write("marked.gguf", "</s>", false)?);
    let flags = "--seq-len 9 --lora-rank 2 --steps";
    job.model = plain;
    let want = job.losses("whole", &format!("{flags} 2"))?;
    job.losses("old", &format!("{flags} 1"))?;
    job.model = marked;
    job.run("old", "--steps 2 --resume").fails_with(&["had data with the hash"])?;
    job.relabel("old")?;
    assert_eq!(job.losses("old", "--steps 2 --resume")?, want[1..]);
    Ok(())
}

fn a_tuned_model_stops_at_the_end_of_its_turn() -> Outcome {
    let job = Job::new(&Tiny::named("qwen2"), "a.jsonl", chat(&["Hello", "Ahoy"]))?;
    job.set_template("{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}")?;
    fs::write(job.model.join("tokenizer_config.json"), r#"{"extra_special_tokens": ["<|end|>"]}"#)?;
    job.losses("full", "--steps 60 --lr 1e-2 --batch-size 1")?;
    let reply = generate(&job.out("full")).args(&["--device", "cpu"]).json()?;
    // Qwen's tokenizer adds a token of its own first.
    assert_eq!(reply["tokens"], json!([65, 104, 111, 121, 257]));

    job.losses("lora", "--steps 1 --lora-rank 2")?;
    let settings: Value =
        serde_json::from_slice(&fs::read(job.out("lora/generation_config.json"))?)?;
    assert_eq!(settings["eos_token_id"].as_array().and_then(|it| it.last()), Some(&json!(257)));

    // Without a token for it, the end of a turn is a text.
    fs::write(job.model.join("tokenizer_config.json"), "{}")?;
    job.losses("text", "--steps 1")?;
    let settings: Value =
        serde_json::from_slice(&fs::read(job.out("text/generation_config.json"))?)?;
    assert_eq!(settings["stop_strings"], json!(["<|end|>"]));
    Ok(())
}

fn version_1_goes_on_without_blank_lines() -> Outcome {
    let mut job = Job::with_data(TEXT)?;
    let want = job.losses("whole", "--steps 3 --seq-len 9")?;
    job.losses("old", "--steps 1 --seq-len 9")?;
    job.relabel("old")?;
    // It read a table as prose too.
    job.data = job.out("a.csv");
    fs::write(&job.data, TEXT.replace('\n', "\n \n\n").trim_end())?;
    assert_eq!(job.losses("old", "--steps 2 --resume")?, want[1..2]);
    assert_eq!(job.losses("old", "--steps 3 --resume")?, want[2..]);
    assert_eq!(job.note("old", "finetune")?.as_deref(), Some("1"));
    Ok(())
}

fn version_1_goes_on_with_its_chats_and_its_day() -> Outcome {
    let job = Job::with_data(chat(&["Hi", "Ho"]))?;
    let turns = "{% for m in messages %}{{ m.content }}{{ m.name }};{% endfor %}";
    job.set_template(&format!(r#"29 Feb 2024 %A {{"a": "\u003c", "b": 1}}{turns}"#))?;
    let want = job.losses("whole", "--steps 3")?;
    job.losses("old", "--steps 1")?;
    job.relabel("old")?;

    let head = "{{ strftime_now('%d %b %Y %A') }} {{ {'b': 1, 'a': '<'} | tojson }}";
    job.set_template(&format!("{head}{turns}"))?;
    fs::write(&job.data, chat(&["Hi", "Ho"]).replace("\"role\"", "\"name\":\"Ann\",\"role\""))?;
    // The run read its data just before the midnight that ended that day.
    fs::write(job.out("old/logs/events.out.tfevents.1709251201.0.1"), "")?;
    assert_eq!(job.losses("old", "--steps 2 --resume")?, want[1..2]);
    assert_eq!(job.note("old", "template time")?.as_deref(), Some("1709164800000000"));
    assert_eq!(job.losses("old", "--steps 3 --resume")?, want[2..]);
    Ok(())
}
