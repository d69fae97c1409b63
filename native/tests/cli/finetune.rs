//! `coracle finetune`

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use coracle_tests::{
    harness::{Need, Outcome, Suite, python},
    tiny::Tiny,
};
use serde_json::json;
use tempfile::TempDir;

use crate::{Run, coracle, generate};

pub fn register(suite: &mut Suite) {
    suite.add(&[], micro_batches_and_resuming_change_no_loss);
    suite.add(&[], the_output_loads_in_generate_and_chat);
    suite.add(&[], a_file_may_be_saved_in_any_way);
    suite.add(&[], a_bad_line_is_named);
    suite.add(&[], no_earlier_result_is_lost);
    suite.add(&[], a_kill_during_a_checkpoint_leaves_the_last_one);
    suite.add(&[Need::Python], pytorch_has_the_same_losses_and_loads_the_output);
}

pub const TEXT: &str = "Row, row, row your boat\ngently down the stream.\nMerrily, merrily, merrily, merrily,\nlife is but a dream.\n";

pub fn chat(turns: &[&str]) -> String {
    let messages = turns.iter().zip(["user", "assistant"].iter().cycle());
    json!({ "messages": messages.map(|(content, role)| json!({ "role": role, "content": content })).collect::<Vec<_>>() }).to_string()
}

fn chats() -> String {
    [chat(&["Hi", "Hello, é", "Bye", "So long"]), chat(&["What floats?", "A boat"])].join("\n")
        + "\n"
}

/// A model, a file of data, and room for outputs.
pub struct Job {
    pub model: PathBuf,
    pub data: PathBuf,
    folder: TempDir,
}

impl Job {
    pub fn new(tiny: &Tiny, file: &str, data: impl AsRef<[u8]>) -> Outcome<Self> {
        let folder = tiny.write()?;
        fs::write(folder.path().join(file), data)?;
        Ok(Self { model: folder.path().into(), data: folder.path().join(file), folder })
    }

    pub fn out(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `flags` are separated by spaces.
    pub fn run(&self, out: &str, flags: &str) -> Run {
        let run = coracle(&["finetune", self.model.to_str().unwrap()])
            .args(&flags.split(' ').collect::<Vec<_>>());
        let device: &[_] = if flags.contains("--device") { &[] } else { &["--device", "cpu"] };
        run.args(device).path("--data", &self.data).path("--out", &self.out(out))
    }

    pub fn losses(&self, out: &str, flags: &str) -> Outcome<Vec<f64>> {
        Ok(serde_json::from_value(self.run(out, flags).json()?["losses"].take())?)
    }

    /// PyTorch's losses for some steps on all the chats at once, from the base model or an output.
    pub fn in_pytorch(&self, start: &Path, seq_len: usize, steps: usize) -> Outcome<Vec<f64>> {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/python/finetune.py");
        let mut command = Command::new(python());
        let output = command
            .arg(script)
            .args([&self.model, start, &self.data])
            .args([seq_len, steps].map(|it| it.to_string()))
            .output()?;
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout)?)
    }
}

#[track_caller]
pub fn assert_within(tolerance: f64, got: &[f64], want: &[f64]) {
    let is_close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= tolerance);
    assert!(got.len() == want.len() && is_close, "{got:?} is not {want:?}");
}

fn micro_batches_and_resuming_change_no_loss() -> Outcome {
    for (file, data, kind) in
        [("a.txt", TEXT.into(), "--seq-len 9"), ("a.jsonl", chats(), "--lora-rank 2")]
    {
        let (job, flags) = (
            Job::new(&Tiny::named("llama3"), file, data)?,
            format!("{kind} --batch-size 3 --seed 5 --lr 1e-3"),
        );
        let want = job.losses("whole", &format!("{flags} --steps 6"))?;
        assert_eq!(want.len(), 6);
        assert_within(
            1e-4,
            &job.losses("micro", &format!("{flags} --steps 6 --micro-batch 2"))?,
            &want,
        );
        assert_eq!(job.losses("parts", &format!("{flags} --steps 2"))?, want[..2]);
        assert_eq!(job.losses("parts", &format!("{flags} --steps 5 --resume"))?, want[2..5]);
        assert_eq!(job.losses("parts", "--steps 6 --resume")?, want[5..]);
        assert_eq!(job.losses("parts", "--steps 6 --resume")?.len(), 0);
        let saved = |out| fs::read(job.out(out).join("checkpoint.safetensors"));
        assert!(
            saved("parts")? == saved("whole")? && fs::read_dir(job.out("whole/logs"))?.count() == 1
        );
    }
    Ok(())
}

fn the_output_loads_in_generate_and_chat() -> Outcome {
    let job = Job::new(&Tiny::named("qwen2"), "a.jsonl", chat(&["Hello", "Ahoy!"]))?;
    job.losses("full", "--steps 60 --lr 1e-2 --batch-size 1")?;
    job.losses("lora", "--steps 150 --lr 1e-2 --batch-size 1 --lora-rank 8")?;
    let text = |run: Run| Outcome::Ok(run.args(&["--device", "cpu"]).json()?["text"].take());
    assert_ne!(text(generate(&job.model))?, "Ahoy!\n");
    assert_eq!(text(generate(&job.out("full")))?, "Ahoy!\n");
    assert_eq!(text(generate(&job.model).path("--adapter", &job.out("lora")))?, "Ahoy!\n");
    let chat =
        coracle(&["chat", job.model.to_str().unwrap(), "--prompt", "Hello", "--max-tokens", "5"]);
    assert_eq!(chat.path("--adapter", &job.out("lora")).succeeds()?.0, "Ahoy!\n");
    generate(&job.out("lora")).fails_with(&["is an adapter"])?;
    generate(&job.model)
        .path("--adapter", &job.out("full"))
        .fails_with(&["no adapter_config.json"])
        .map(drop)
}

fn a_file_may_be_saved_in_any_way() -> Outcome {
    for (file, plain) in [("a.txt", TEXT.into()), ("a.JSONL", chats()), ("chats.txt", chats())] {
        let utf16 = |unit: fn(u16) -> [u8; 2]| {
            format!("\u{feff}{plain}").encode_utf16().flat_map(unit).collect()
        };
        let mut ways: Vec<Vec<u8>> = vec![
            format!("\u{feff}{}", plain.replace('\n', "\r\n")).into(),
            plain.replace('\n', "\r").into(),
            utf16(u16::to_le_bytes),
            utf16(u16::to_be_bytes),
        ];
        // In prose, the blank lines and the last line end are part of the text.
        if plain != TEXT {
            ways.push(format!("\n{}  \n", plain.replace('\n', "\n\n")).into());
            ways.push(plain.trim_end().into());
        }
        let job = Job::new(&Tiny::named("gpt2"), file, &plain)?;
        let want = job.losses("plain", "--steps 2 --seq-len 40")?;
        for (at, bytes) in ways.iter().enumerate() {
            fs::write(&job.data, bytes)?;
            assert_eq!(job.losses(&at.to_string(), "--steps 2 --seq-len 40")?, want, "{file} {at}");
        }
    }
    Ok(())
}

fn a_bad_line_is_named() -> Outcome {
    let job = Job::new(&Tiny::named("gpt2"), "a.jsonl", "")?;
    job.run("out", "--steps 1").fails_with(&["nothing to train on"])?;
    fs::write(&job.data, chat(&["alone"]))?;
    job.run("out", "--steps 1").fails_with(&["nothing to train on", "no assistant"])?;
    for (line, cause) in [
        (&b"{\"messages\": ["[..], "not JSON"),
        (b"[1]", "needs a list"),
        (
            b"{\"messages\": [{\"role\": \"robot\", \"content\": \"\"}]}",
            "message 1: its \"role\" is \"robot\"",
        ),
        (b"{\"messages\": [{\"role\": \"user\"}]}", "must be a string"),
        (b"{\"text\": \"caf\xe9\"}", "not UTF-8"),
    ] {
        fs::write(&job.data, [chats().as_bytes(), b"\r\n", line].concat())?;
        job.run("out", "--steps 1").fails_with(&["a.jsonl, line 4", cause])?;
    }
    Job::new(&Tiny::named("gpt2"), "a.txt", "{\"text\": 1\n")?
        .run("out", "--steps 1")
        .fails_with(&["line 1"])?;
    fs::write(&job.data, chats())?;
    job.run("out", "--steps 1 --seq-len 3").fails_with(&["no reply starts within --seq-len"])?;
    job.run("out", "--steps 1 --seq-len 2000").fails_with(&["context holds 1024"]).map(drop)
}

fn no_earlier_result_is_lost() -> Outcome {
    let job = Job::new(&Tiny::large(), "a.txt", TEXT)?;
    job.run("out", "--steps 1 --resume").fails_with(&["nothing to resume"])?;
    job.run(".", "--steps 1").fails_with(&["already holds a model", "another --out"])?;
    job.losses("out", "--steps 2 --seq-len 8")?;
    let saved = || fs::read(job.out("out/checkpoint.safetensors"));
    let before = saved()?;
    for (flags, cause) in [
        ("--steps 3", "pass --resume"),
        ("--steps 1 --resume", "taken 2 steps"),
        ("--steps 3 --resume --seq-len 9", "had --seq-len 8, not 9"),
        ("--steps 3 --resume --lora-rank 2", "had --lora-rank 0, not 2"),
        ("--steps 3 --resume --lr 1e39", "lower --lr"),
    ] {
        job.run("out", flags).fails_with(&[cause])?;
    }
    if cfg!(unix) {
        job.run("out", "--steps 3 --resume")
            .with_small_files()
            .fails_with(&["checkpoint", "unchanged"])?;
    }
    let tuned =
        coracle(&["finetune", job.out("out").to_str().unwrap(), "--steps", "3", "--resume"]);
    tuned
        .path("--data", &job.data)
        .path("--out", &job.out("out"))
        .fails_with(&["had a model with the hash"])?;
    fs::write(&job.data, TEXT.to_uppercase())?;
    job.run("out", "--steps 3 --resume").fails_with(&["had data with the hash"])?;
    assert!(saved()? == before);
    Ok(())
}

fn a_kill_during_a_checkpoint_leaves_the_last_one() -> Outcome {
    let job = Job::new(&Tiny::large(), "a.txt", TEXT)?;
    let want = job.losses("whole", "--steps 4 --seq-len 8")?;
    job.losses("killed", "--steps 1 --seq-len 8")?;
    let drafts = || {
        let files = fs::read_dir(job.out("killed")).unwrap().flatten();
        let drafts = files.filter(|it| it.path().extension() == Some("incomplete".as_ref()));
        drafts.filter(|it| it.metadata().is_ok_and(|it| it.len() > 1 << 20)).count()
    };
    job.run("killed", "--steps 4 --resume --checkpoint-every 1").kill_when(|_| drafts() > 0)?;
    let rest = job.losses("killed", "--steps 4 --resume")?;
    assert!(!rest.is_empty() && want.ends_with(&rest) && drafts() == 0, "{rest:?}");
    Ok(())
}

fn pytorch_has_the_same_losses_and_loads_the_output() -> Outcome {
    for name in ["gpt2", "qwen2"] {
        let job = Job::new(&Tiny::named(name), "a.jsonl", chats())?;
        let full = job.losses("full", "--steps 3 --batch-size 2")?;
        assert_within(1e-4, &full, &job.in_pytorch(&job.model, 256, 3)?);
        job.losses("lora", "--steps 3 --batch-size 2 --lora-rank 4 --lr 1e-2")?;
        for out in ["full", "lora"] {
            let theirs = job.in_pytorch(&job.out(out), 256, 1)?;
            assert_within(1e-4, &job.losses(out, "--steps 4 --resume")?, &theirs);
        }
    }
    Ok(())
}
