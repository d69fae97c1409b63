//! The flags for memory.

use std::fs;

use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_mentions},
    tiny::Tiny,
};
use serde_json::Value;

use crate::{
    finetune::{Job, TEXT, assert_within},
    generate,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], paging_is_announced_once_and_profiled);
    suite.add(&[Need::Gpu], training_spills_beyond_the_hosts_budget);
    #[cfg(target_os = "linux")]
    suite.add(&[], the_spill_file_is_private_and_never_in_memory);
}

fn paging_is_announced_once_and_profiled() -> Outcome {
    let model = Tiny::large().write()?;
    let (run, file) =
        (|| generate(model.path()).args(&["--device", "gpu"]), model.path().join("trace.json"));
    assert!(!run().succeeds()?.1.contains("paging"));
    let (_, stderr) = run().args(&["--gpu-memory", "6MiB"]).path("--profile", &file).succeeds()?;
    assert_eq!(stderr.matches("paging is on: within 6MiB, a step moves").count(), 1, "{stderr}");
    let trace: Value = serde_json::from_slice(&fs::read(&file)?)?;
    for name in ["matmul", "upload", "resident bytes"] {
        assert!(
            trace["traceEvents"].as_array().unwrap().iter().any(|it| it["name"] == name),
            "{name}"
        );
    }
    run().path("--profile", &file.join("below")).fails_with(&["cannot write"])?;
    run().path("--spill-dir", &file).fails_with(&["cannot spill there"]).map(drop)
}

fn training_spills_beyond_the_hosts_budget() -> Outcome {
    let (job, flags) =
        (Job::new(&Tiny::large(), "a.txt", TEXT)?, "--steps 2 --seq-len 8 --micro-batch 2");
    let run = |out, device| {
        job.run(out, &format!("{flags} --host-memory 8MiB {device}"))
            .path("--spill-dir", &job.out("spill"))
    };
    let mut result = run("paged", "--device gpu --gpu-memory 8MiB").json()?;
    assert_within(
        1e-4,
        &serde_json::from_value::<Vec<f64>>(result["losses"].take())?,
        &job.losses("plain", flags)?,
    );
    let peak = |tier: &Value| tier["peak"].as_u64().unwrap() >> 20;
    let memory = &result["memory"];
    assert!(
        peak(memory) <= 8 && peak(&memory["host"]) <= 8 && peak(&memory["spill"]) > 20,
        "{memory}"
    );
    if cfg!(unix) {
        let message = run("full", "--device cpu").with_small_files().fails_with(&[])?;
        assert_mentions(&message, &["the spill file in", "cannot write", "another folder"]);
    }
    assert_eq!(fs::read_dir(job.out("spill"))?.count(), 0);
    Ok(())
}

#[cfg(target_os = "linux")]
fn the_spill_file_is_private_and_never_in_memory() -> Outcome {
    use std::{cell::RefCell, os::unix::fs::MetadataExt};

    let job = Job::new(&Tiny::large(), "a.txt", TEXT)?;
    let on_disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    for temporary in [on_disk.path(), "/dev/shm".as_ref()] {
        let found = RefCell::new(None);
        let run =
            job.run("out", "--steps 99 --seq-len 8 --host-memory 8MiB").env("TMPDIR", temporary);
        run.kill_when(|process| {
            let files = fs::read_dir(format!("/proc/{process}/fd")).into_iter().flatten().flatten();
            let mut files = files.filter_map(|it| {
                Some((fs::read_link(it.path()).ok()?, fs::metadata(it.path()).ok()?))
            });
            found.replace(files.find(|(_, file)| file.nlink() == 0 && file.len() > 1 << 20));
            found.borrow().is_some()
        })?;
        let (path, file) = found.take().expect("it was found");
        assert_eq!(
            (file.mode() & 0o777, path.starts_with(temporary)),
            (0o600, temporary == on_disk.path())
        );
    }
    assert_eq!(fs::read_dir(on_disk.path())?.count(), 0);
    Ok(())
}
