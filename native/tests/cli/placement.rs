//! Lists of devices, and what a scheduler allows.

use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_mentions},
    tiny::Tiny,
};

use crate::{
    coracle,
    finetune::{Job, TEXT, assert_within},
    generate,
};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], a_split_changes_no_token);
    suite.add(&[Need::Gpu], auto_measures_and_says_where_the_overflow_goes);
    suite.add(&[Need::Gpu], guesses_change_no_token);
    suite.add(&[Need::Gpu], info_foretells_what_streams);
    suite.add(&[Need::Gpu], a_split_model_trains_and_resumes);
    if let Some(drivers) = std::env::var_os("CORACLE_TWO_DRIVERS") {
        suite.add_named("placement::two_adapters".into(), &[], move || two_adapters(&drivers));
    }
    suite.add(&[], lists_that_make_no_sense_are_refused);
    // Elsewhere there is no hiding the GPU.
    #[cfg(target_os = "linux")]
    suite.add(&[], auto_fails_in_a_job_whose_gpus_it_cannot_use);
    suite.add(&[], a_variable_turns_the_placement_log_on);
}

fn a_split_changes_no_token() -> Outcome {
    let model = Tiny::large().write()?;
    let run =
        |flags: &str| generate(model.path()).args(&flags.split(' ').collect::<Vec<_>>()).json();
    let wanted = run("--device cpu")?;
    for (flags, budgets) in [
        ("--device gpu:0,gpu:0 --gpu-memory 12MiB,9MiB", [Some(12 << 20), Some(9 << 20)]),
        ("--device gpu:0,gpu:0 --gpu-memory 3MiB", [Some(3 << 20); 2]),
        ("--device gpu:0,cpu --gpu-memory 8MiB", [Some(8 << 20), None]),
    ] {
        let result = run(flags)?;
        assert_eq!(result["tokens"], wanted["tokens"], "{flags}");
        for (at, budget) in budgets.into_iter().enumerate() {
            let memory = &result["devices"][at]["memory"];
            let (peak, given) = (memory["peak"].as_u64(), memory["budget"].as_u64());
            assert!(
                peak > Some(0) && budget.is_none_or(|_| given == budget && peak <= budget),
                "{result}"
            );
        }
        assert!(!flags.contains("cpu") || result["memory"]["paged_in"] == 0, "{result}");
    }
    Ok(())
}

fn two_adapters(drivers: &std::ffi::OsStr) -> Outcome {
    let model = Tiny::named("llama3").write()?;
    let run =
        || generate(model.path()).env("VK_DRIVER_FILES", drivers).env("VK_ICD_FILENAMES", drivers);
    let result = run().args(&["--device", "gpu:0,gpu:1"]).json()?;
    assert_eq!(result["tokens"], run().args(&["--device", "cpu"]).json()?["tokens"]);
    let [first, second] = [0, 1].map(|at| &result["devices"][at]);
    assert!(
        first["device"]["driver"] != second["device"]["driver"] && second["layers"] == 1,
        "{result}"
    );
    Ok(())
}

fn auto_measures_and_says_where_the_overflow_goes() -> Outcome {
    let model = Tiny::large().write()?;
    let run = |budget| {
        generate(model.path())
            .env("CORACLE_AUTO_TAKES_SOFTWARE", "1")
            .args(&["--gpu-memory", budget])
            .succeeds()
    };
    let ((wanted, roomy), (text, tight)) = (run("64MiB")?, run("8MiB")?);
    assert!(text == wanted && !roomy.contains("do not fit"), "{roomy}");
    let line = tight.lines().find(|it| it.contains("do not fit")).ok_or(tight.clone())?;
    let rates: Vec<f64> =
        line.split(" GB/s").filter_map(|it| it.rsplit(' ').next()?.parse().ok()).collect();
    let on_cpu = line.ends_with("computed on the CPU");
    assert!(rates[0] == rates[1] || on_cpu == (rates[1] > rates[0]), "{line}");
    assert!(
        tight.contains("cpu has") == on_cpu && (on_cpu || tight.contains("paging is on")),
        "{tight}"
    );
    for flags in [&["--no-autotune"][..], &["--device", "gpu"]] {
        let (text, pinned) = generate(model.path())
            .env("CORACLE_AUTO_TAKES_SOFTWARE", "1")
            .args(&["--gpu-memory", "8MiB"])
            .args(flags)
            .succeeds()?;
        assert!(
            text == wanted && !pinned.contains("CPU") && pinned.contains("paging is on"),
            "{pinned}"
        );
    }
    Ok(())
}

fn guesses_change_no_token() -> Outcome {
    let model = Tiny::large().write()?;
    let (path, paged) = (
        model.path().to_string_lossy(),
        ["--device", "gpu", "--gpu-memory", "6MiB", "--precision", "highest"],
    );
    let run = |flags: &[&str]| generate(model.path()).args(&paged).args(flags).json();
    let wanted = run(&[])?;
    for flags in [&["--speculate"][..], &["--draft", &path]] {
        assert_eq!(run(flags)?["tokens"], wanted["tokens"], "{flags:?}");
    }
    Ok(())
}

fn info_foretells_what_streams() -> Outcome {
    let (tiny, paged) = (Tiny::large(), ["--device", "gpu", "--gpu-memory", "6MiB"]);
    let model = tiny.write()?;
    let info = |flags: &[&str]| {
        coracle(&["info", &model.path().to_string_lossy(), "--context", "256"]).args(flags).json()
    };
    let (tight, roomy, on_cpu) =
        (info(&paged)?, info(&["--device", "gpu"])?, info(&["--device", "cpu"])?);
    assert_eq!(
        (&roomy["streamed"], &on_cpu["streamed"], &tight["weights"]),
        (&0.into(), &0.into(), &tiny.weight_bytes().into())
    );
    let uploaded = generate(model.path()).args(&paged).json()?["memory"]["uploaded_last_step"]
        .as_f64()
        .ok_or("no count")?;
    let foretold = tight["streamed"].as_f64().ok_or("no count")?;
    assert!((foretold / uploaded - 1.0).abs() < 0.25, "{foretold} and {uploaded}");
    for result in [tight, roomy, on_cpu] {
        assert!(
            ["prefill_tokens_per_s", "decode_tokens_per_s"]
                .iter()
                .all(|it| result[it].as_f64() > Some(0.0)),
            "{result}"
        );
    }
    Ok(())
}

fn a_split_model_trains_and_resumes() -> Outcome {
    let job = Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?;
    for (name, kind) in [("full", "--micro-batch 2"), ("lora", "--lora-rank 2")] {
        let flags = format!("{kind} --seq-len 8 --lr 1e-3");
        let wanted = job.losses(name, &format!("{flags} --steps 4"))?;
        let split = |more: &str| {
            job.losses(&format!("{name}-split"), &format!("{flags} --device gpu:0,gpu:0 {more}"))
        };
        assert_within(1e-4, &[split("--steps 2")?, split("--steps 4 --resume")?].concat(), &wanted);
    }
    // Its weights would fit in 32 MiB, but not with their gradients and the optimizer's state.
    let large = Job::new(&Tiny::large(), "a.txt", TEXT)?;
    let result =
        large.run("out", "--steps 1 --seq-len 8 --device gpu:0,cpu --gpu-memory 32MiB").json()?;
    assert!(result["devices"][1]["layers"].as_u64() > Some(0), "{result}");
    let with_adapter = |device| {
        generate(&job.model)
            .path("--adapter", &job.out("lora-split"))
            .args(&["--device", device])
            .json()
    };
    assert_eq!(with_adapter("gpu:0,gpu:0")?["tokens"], with_adapter("cpu")?["tokens"]);
    Ok(())
}

fn lists_that_make_no_sense_are_refused() -> Outcome {
    let model = Tiny::named("llama3").write()?;
    for list in ["cpu,gpu:0", "auto,cpu", "cpu,cpu"] {
        generate(model.path())
            .args(&["--device", list])
            .fails_with(&["at its end perhaps the CPU"])?;
    }
    generate(model.path()).args(&["--device", "gpu:0,"]).fails_with(&["gpu:N"])?;
    generate(model.path()).args(&["--gpu-memory", "1,5g"]).fails_with(&["1.5g"])?;
    coracle(&["bench", "--device", "gpu:0,cpu"]).fails_with(&["takes one device"]).map(drop)
}

#[cfg(target_os = "linux")]
fn auto_fails_in_a_job_whose_gpus_it_cannot_use() -> Outcome {
    let model = Tiny::named("llama3").write()?;
    let in_job = || {
        let run = generate(model.path()).env("SLURM_JOB_ID", "7");
        run.env("VK_DRIVER_FILES", "none.json").env("VK_ICD_FILENAMES", "none.json")
    };
    for name in
        ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "SLURM_JOB_GPUS", "SLURM_GPUS_ON_NODE"]
    {
        in_job().env(name, "1").fails_with(&["was given GPUs", name, "Vulkan driver"])?;
        in_job().env(name, "1").args(&["--device", "cpu"]).succeeds()?;
    }
    assert_eq!(
        in_job().env("CUDA_VISIBLE_DEVICES", "NoDevFiles").json()?["device"]["backend"],
        "cpu"
    );
    Ok(())
}

fn a_variable_turns_the_placement_log_on() -> Outcome {
    let model = Tiny::named("llama3").write()?;
    let run = |value| {
        generate(model.path())
            .args(&["--device", "cpu"])
            .env("CORACLE_LOG_PLACEMENT", value)
            .succeeds()
    };
    assert_mentions(&run("1")?.1, &["matmul -> f32 [", "] on cpu"]);
    assert!(!run("0")?.1.contains("matmul"));
    Ok(())
}
