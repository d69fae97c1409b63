//! `finetune` loses neither its own work nor a file of the user's.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use coracle_tests::{
    harness::{Outcome, Suite, assert_mentions},
    tiny::Tiny,
};

use crate::{
    Run,
    finetune::{Job, TEXT, chat},
    generate,
};

pub fn register(suite: &mut Suite) {
    if cfg!(target_os = "linux") {
        suite.add(&[], an_interrupt_or_a_closed_terminal_saves);
        suite.add(&[], a_signal_that_is_ignored_stays_so);
        suite.add(&[], a_run_resumes_at_another_time);
    }
    suite.add(&[], a_divergence_keeps_the_last_good_step);
    suite.add(&[], a_slow_divergence_adds_up_over_resumes);
    suite.add(&[], the_best_step_is_kept_until_another_is_as_good);
    suite.add(&[], a_fresh_run_overwrites_nothing);
    suite.add(&[], a_resumed_run_overwrites_only_its_own_files);
}

fn job() -> Outcome<Job> {
    Job::new(&Tiny::named("llama3"), "a.txt", TEXT)
}

/// Signals a run once it has passed each fifth step, and then stops reading what it says. `handling`
/// has flags for `env`. Returns the exit code.
fn signal(run: Run, handling: &[&str], signals: &[&str]) -> Outcome<Option<i32>> {
    let mut command = Command::new("env");
    command.args(handling).arg(run.command.get_program());
    let mut child = run.through(command).command.stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stderr.take().ok_or("it has no stderr")?).lines();
    for (at, signal) in (1..).zip(signals) {
        let start = format!("step {}/", 5 * at);
        lines.find(|it| it.as_ref().is_ok_and(|it| it.starts_with(&start))).ok_or("it ended")??;
        let kill = format!("kill -{signal} {}", child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status()?.success());
    }
    drop(lines);
    Ok(child.wait()?.code())
}

const ENDLESS: &str = "--seq-len 8 --steps 1000000 --checkpoint-every 1000000";

fn an_interrupt_or_a_closed_terminal_saves() -> Outcome {
    let job = job()?;
    for (name, code) in [("INT", 130), ("HUP", 129)] {
        assert_eq!(signal(job.run(name, ENDLESS), &["--default-signal"], &[name])?, Some(code));
        let said = job.run(name, "--steps 4 --resume").fails_with(&["steps already"])?;
        let steps =
            said.split("taken ").nth(1).and_then(|it| it.split(' ').next()).ok_or("none")?;
        let flags = format!("--seq-len 8 --steps {}", steps.parse::<usize>()? + 1);
        let rest = job.losses(name, &format!("{flags} --resume"))?;
        assert!(rest.len() == 1 && job.losses(&format!("whole {name}"), &flags)?.ends_with(&rest));
    }
    Ok(())
}

fn a_signal_that_is_ignored_stays_so() -> Outcome {
    let (job, handling) = (job()?, ["--default-signal", "--ignore-signal=HUP"]);
    assert_eq!(signal(job.run("out", ENDLESS), &handling, &["HUP", "INT"])?, Some(130));
    Ok(())
}

fn a_run_resumes_at_another_time() -> Outcome {
    let job = Job::new(&Tiny::named("llama3"), "a.jsonl", chat(&["Hi", "Ho"]))?;
    let turns = "{% for m in messages %}{{ m.content }};{% endfor %}";
    job.set_template(&format!("{{{{ strftime_now('%F %T.%f') }}}}{turns}"))?;
    // These two zones are never on the same day.
    job.run("out", "--steps 1 --lr 0").env("TZ", "AAA+12").succeeds()?;
    let [first, second] = ["--steps 2 --resume", "--steps 3 --resume"].map(|flags| {
        Outcome::Ok(job.run("out", flags).env("TZ", "BBB-13").json()?["losses"].take())
    });
    assert_eq!(first?, second?);

    job.set_template(&format!("{{{{ raise_exception(strftime_now('%F')) }}}}{turns}"))?;
    let [west, east] =
        ["AAA+12", "BBB-13"].map(|it| job.run("none", "--steps 1").env("TZ", it).fails_with(&[]));
    assert_ne!(west?, east?);
    Ok(())
}

fn a_divergence_keeps_the_last_good_step() -> Outcome {
    let job = job()?;
    for (out, kind, weights) in
        [("full", "", "model.safetensors"), ("lora", " --lora-rank 2", "adapter_model.safetensors")]
    {
        let want = job.losses("whole", &format!("--steps 5 --seq-len 8{kind}"))?;
        fs::remove_dir_all(job.out("whole"))?;
        job.losses(out, &format!("--steps 4 --seq-len 8{kind}"))?;
        let saved =
            || ["checkpoint.safetensors", weights].map(|it| fs::read(job.out(out).join(it)).ok());
        let before = saved();
        for flags in [
            "--steps 5 --lr 30",
            "--steps 9 --lr 1e3",
            "--steps 9 --lr 1e10",
            "--steps 5 --lr 1e30",
        ] {
            job.run(out, &format!("{flags} --resume --checkpoint-every 1"))
                .fails_with(&["lower --lr", "checkpoint.safetensors has step 4"])?;
            assert!(saved() == before, "{flags}");
        }
        assert_eq!(job.losses(out, "--steps 5 --resume")?, want[4..]);
        assert_eq!(job.losses(&format!("{out}/diverged-5"), "--steps 6 --resume --lr 0")?.len(), 1);
    }
    let endless =
        job.run("fresh", "--steps 1000000 --seq-len 8 --batch-size 1 --checkpoint-every 50 --lr 3");
    endless.fails_with(&["step 50 is not saved", "by step 150", "saved no checkpoint"]).map(drop)
}

/// Each run raises the loss a little, and no more than sound training might.
fn a_slow_divergence_adds_up_over_resumes() -> Outcome {
    let job = job()?;
    let flags = "--seq-len 200 --batch-size 1";
    job.losses("out", &format!("{flags} --steps 25 --lr 1e-2"))?;
    let mut losses = Vec::new();
    for step in 26..80 {
        let lr = 0.01 * 1.15f64.powi(step - 25);
        let (code, stdout, stderr) =
            job.run("out", &format!("--steps {step} --resume --lr {lr} --json")).output()?;
        if code != Some(0) {
            assert_mentions(&stderr, &["diverged", &format!("has step {}", step - 1)]);
            let kept = job.losses("out", &format!("--steps {step} --resume --lr 0"))?[0];
            let best = losses.iter().copied().fold(f64::INFINITY, f64::min);
            assert!(losses.len() > 3 && kept < best + 2.5, "{kept} after {losses:?}");
            return Ok(());
        }
        losses.extend(serde_json::from_str::<serde_json::Value>(&stdout)?["losses"][0].as_f64());
    }
    Err(format!("it took {losses:?} as sound").into())
}

/// Trains well, and then at a rate that creeps up until a save is worse than the one before. Returns
/// the step before that.
fn creep_past_the_best(job: &Job, out: &str) -> Outcome<i32> {
    job.losses(out, "--seq-len 200 --batch-size 1 --steps 25 --lr 1e-2")?;
    for step in 25..80 {
        let (before, lr) = (saved_files(job, out), 0.01 * 1.15f64.powi(step - 24));
        // The name that the run would take first is the user's.
        let mine = job.out(&format!("{out}/best-{step}"));
        fs::write(&mine, "mine")?;
        let said = job.run(out, &format!("--steps {} --resume --lr {lr}", step + 1)).succeeds()?.1;
        assert_eq!(fs::read_to_string(mine)?, "mine");
        if said.contains(&format!("best-{step}-2")) {
            assert!(saved_files(job, &format!("{out}/best-{step}-2")) == before);
            return Ok(step);
        }
    }
    Err("no step was kept".into())
}

fn saved_files(job: &Job, out: &str) -> [Option<Vec<u8>>; 3] {
    ["checkpoint.safetensors", "model.safetensors", "config.json"]
        .map(|it| fs::read(job.out(out).join(it)).ok())
}

fn the_best_step_is_kept_until_another_is_as_good() -> Outcome {
    let job = job()?;
    for (out, is_worked_in) in [("left", false), ("used", true)] {
        let step = creep_past_the_best(&job, out)?;
        let (name, resume) =
            (format!("best-{step}-2"), |steps| format!("--resume --steps {steps}"));
        let folder = format!("{out}/{name}");
        let kept = saved_files(&job, &folder);
        job.run(out, &format!("{} --lr 3 --checkpoint-every 1", resume(step + 3)))
            .fails_with(&["diverged", &name])?;
        assert!(saved_files(&job, &folder) == kept);
        generate(&job.out(&folder)).args(&["--device", "cpu"]).succeeds()?;
        if is_worked_in {
            assert_eq!(job.losses(&folder, &resume(step + 1))?.len(), 1);
        }
        job.losses(out, &format!("{} --lr 3e-3", resume(step + 60)))?;
        assert_eq!(job.out(&folder).exists(), is_worked_in);
    }
    Ok(())
}

fn a_fresh_run_overwrites_nothing() -> Outcome {
    let job = job()?;
    for (file, kind) in [
        ("config.json", ""),
        ("adapter_config.json", " --lora-rank 2"),
        ("tokenizer.json", ""),
        ("generation_config.json", ""),
        ("chat_template.jinja", " --lora-rank 2"),
    ] {
        let (out, path) = (format!("has {file}"), job.out(&format!("has {file}/{file}")));
        fs::create_dir(job.out(&out)).and_then(|()| fs::write(&path, "mine"))?;
        let said =
            job.run(&out, &format!("--steps 1{kind}")).fails_with(&[file, "another --out"])?;
        assert!(!said.contains("step 1") && fs::read_to_string(path)? == "mine");
    }
    // With a checkpoint of its own in the model's folder, a run would replace the model.
    job.losses("out", "--steps 1 --seq-len 8")?;
    fs::copy(job.out("out/checkpoint.safetensors"), job.out("checkpoint.safetensors"))?;
    job.run(".", "--steps 2 --resume").fails_with(&["the model's own folder"]).map(drop)
}

fn a_resumed_run_overwrites_only_its_own_files() -> Outcome {
    let job = job()?;
    let (weights, config) =
        (job.out("out/model.safetensors"), job.out("out/tokenizer_config.json"));
    job.losses("out", "--steps 1 --seq-len 8")?;
    let first = fs::read(&weights)?;
    fs::write(&config, "mine")?;
    assert_mentions(&job.run("out", "--steps 2 --resume").succeeds()?.1, &["left as it is"]);
    assert_eq!(fs::read_to_string(config)?, "mine");

    let mut edited = fs::read(&weights)?;
    *edited.last_mut().ok_or("it is empty")? ^= 1;
    job.losses("other", "--steps 1 --seq-len 9")?;
    for mine in [edited, fs::read(job.out("other/model.safetensors"))?, "mine".into()] {
        fs::write(&weights, &mine)?;
        job.run("out", "--steps 3 --resume").fails_with(&["model.safetensors is not the file"])?;
        assert!(fs::read(&weights)? == mine);
    }
    // A run that is killed after a checkpoint leaves the weights of the one before.
    fs::write(&weights, &first)?;
    job.losses("out", "--steps 2 --resume")?;
    assert!(fs::read(&weights)? != first);
    Ok(())
}
