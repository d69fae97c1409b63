//! Jobs of several processes. With the feature `mpi` they train together, and without it they refuse.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use coracle::{Device, Tensor, formats::SafeTensors};
use coracle_native::{Wait, load_checkpoint};
use coracle_tests::{
    harness::{Need, Outcome, Suite, assert_mentions, mpirun},
    tiny::Tiny,
};

use crate::{
    Run,
    finetune::{Job, TEXT, assert_within, chat},
    rank_programs::VARIABLE,
};

pub fn register(suite: &mut Suite) {
    if cfg!(unix) {
        suite.add(&[], sigterm_writes_a_checkpoint);
    }
    suite.add(&[], a_lone_rank_has_the_collectives_too);
    suite.add(&[], tasks_that_are_not_joined_do_not_train);
    if !cfg!(feature = "mpi") {
        return suite.add(&[Need::Mpirun], a_build_without_mpi_refuses_mpirun);
    }
    let (cpu, gpu) = (&[Need::Mpirun][..], &[Need::Mpirun, Need::Gpu][..]);
    for (name, ranks, needs) in [
        ("collectives", 3, cpu),
        ("cpu", 2, cpu),
        ("cpu", 3, cpu),
        ("gpu", 2, gpu),
        ("gpu", 3, gpu),
        ("buffers", 2, cpu),
        ("overlap", 2, cpu),
        ("different", 2, cpu),
    ] {
        let test = move || {
            let folder = tempfile::tempdir()?;
            let mut run = program(name).on_ranks(ranks);
            run.command.current_dir(folder.path());
            run.succeeds().map(drop)
        };
        suite.add_named(format!("ranks::program::{name}::{ranks}"), needs, test);
    }
    if let Some(drivers) = std::env::var_os("CORACLE_TWO_DRIVERS") {
        let run =
            program("places").env("VK_DRIVER_FILES", &drivers).env("VK_ICD_FILENAMES", drivers);
        suite.add_named("ranks::each_takes_its_own_gpu".into(), cpu, || {
            run.on_ranks(3).succeeds().map(drop)
        });
    }
    suite.add(cpu, finetuning_is_that_of_one_process);
    suite.add(gpu, finetuning_on_a_paged_gpu_is_that_of_one_process);
    suite.add(cpu, a_run_resumes_with_any_number_of_ranks);
    suite.add(cpu, a_rank_that_fails_ends_the_job);
    suite.add(cpu, a_signal_to_one_rank_leaves_a_whole_checkpoint);
    suite.add(cpu, ranks_with_different_weights_or_rates_are_refused);
}

fn program(name: &str) -> Run {
    let command = Command::new(std::env::current_exe().expect("this binary has a path"));
    Run { command, input: String::new() }.env(VARIABLE, name).env("CORACLE_AUTOTUNE", "0")
}

impl Run {
    fn on_ranks(self, ranks: usize) -> Self {
        // The ranks talk through shared memory, and a job that hangs is ended.
        let flags = "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 --mca btl self,vader --timeout 300";
        let mut command = Command::new(mpirun());
        command
            .args(flags.split(' '))
            .args(["-np", &ranks.to_string()])
            .arg(self.command.get_program());
        self.through(command)
    }

    /// Has each process run a line of shell first.
    fn after(self, line: &str) -> Self {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("{line}; exec \"$@\""), "sh"]).arg(self.command.get_program());
        self.through(command)
    }

    /// Checks that it fails within 30 s, and returns stderr.
    fn ends_soon(self, words: &[&str]) -> Outcome<String> {
        let started = Instant::now();
        let (code, _, stderr) = self.output()?;
        assert!(
            code != Some(0) && started.elapsed() < Duration::from_secs(30),
            "{code:?}: {stderr}"
        );
        assert_mentions(&stderr, words);
        Ok(stderr)
    }
}

fn losses(run: Run) -> Outcome<Vec<f64>> {
    Ok(serde_json::from_value(run.json()?["losses"].take())?)
}

fn assert_same_weights(got: &Path, wanted: &Path) -> Outcome {
    let open = |it: &Path| load_checkpoint(it.join("checkpoint.safetensors"), &Device::cpu());
    let (got, wanted) = (open(got)?.state_dict(), open(wanted)?.state_dict());
    assert!(got.keys().eq(wanted.keys()));
    for (name, wanted) in &wanted {
        let errors = Tensor::sub(&got[name], wanted)?.abs()?;
        let [most, mean] =
            [errors.amax((), false)?, errors.mean((), false)?].map(|it| it.item::<f32>().wait());
        let (most, mean) = (most?, mean?);
        assert!(
            most <= 1e-4 && mean <= 1e-7,
            "{name} is off by up to {most}, and by {mean} on average"
        );
    }
    Ok(())
}

/// Adam's averages of the gradients, which rounding moves little on any device.
fn assert_same_gradients(got: &Path, wanted: &Path) -> Outcome {
    let open = |it: &Path| -> Outcome<_> {
        let bytes = fs::read(it.join("checkpoint.safetensors"))?;
        Ok(SafeTensors::open(Arc::new(bytes)).wait()?)
    };
    let (got, wanted, cpu) = (open(got)?, open(wanted)?, Device::cpu());
    let length = |it: &Tensor| it.vector_norm(2.0, (), false)?.item::<f32>().wait();
    let names: Vec<_> = wanted.names().filter(|it| it.ends_with("/exp_avg")).collect();
    assert!(!names.is_empty());
    for name in names {
        let wanted = wanted.load(name, &cpu).wait()?;
        let error = length(&got.load(name, &cpu).wait()?.sub(&wanted)?)? / length(&wanted)?;
        assert!(error <= 1e-4, "{name} is off by a share of {error}");
    }
    Ok(())
}

fn a_lone_rank_has_the_collectives_too() -> Outcome {
    program("collectives").succeeds().map(drop)
}

fn tasks_that_are_not_joined_do_not_train() -> Outcome {
    let job = Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?;
    let run = |variables: &str| {
        let pairs = variables.split(' ').filter_map(|it| it.split_once('='));
        pairs.fold(job.run("out", "--steps 1 --seq-len 8"), |run, (name, value)| {
            run.env(name, value)
        })
    };
    let cause = if cfg!(feature = "mpi") { "MPI joins only 1" } else { "built without MPI" };
    for variables in [
        "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0",
        "SLURM_NTASKS=4 SLURM_STEP_ID=0",
        "SLURM_PROCID=1",
        "PMI_SIZE=2",
    ] {
        run(variables).fails_with(&[cause, "a copy of its own"])?;
        assert!(!job.out("out").exists());
    }
    // A batch script is one process, whatever its job has.
    run("SLURM_NTASKS=4 SLURM_PROCID=0").succeeds().map(drop)
}

fn a_build_without_mpi_refuses_mpirun() -> Outcome {
    let job = Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?;
    job.run("out", "--steps 1").on_ranks(2).ends_soon(&["built without MPI", "--features mpi"])?;
    assert!(!job.out("out").exists());
    job.run("out", "--steps 1 --seq-len 8").on_ranks(1).succeeds().map(drop)
}

fn finetuning_is_that_of_one_process() -> Outcome {
    let chats =
        [&["Hi", "Hello there"][..], &["What floats?", "A boat", "And?", "A cork"], &["Bye", "So"]];
    let job = Job::new(&Tiny::named("llama3"), "a.jsonl", chats.map(chat).join("\n"))?;
    for (case, (flags, parallel)) in [
        ("--batch-size 5", "--micro-batch 2"),
        ("--batch-size 2 --lora-rank 2", "--shard-optimizer"),
    ]
    .into_iter()
    .enumerate()
    {
        let flags = format!("{flags} --steps 5 --lr 1e-4");
        let wanted = job.losses(&format!("{case}"), &flags)?;
        for ranks in [2, 3] {
            let out = format!("{case}-{ranks}");
            let run = job.run(&out, &format!("{flags} {parallel} --json")).on_ranks(ranks);
            let (stdout, stderr) = run.succeeds()?;
            let result: serde_json::Value = serde_json::from_str(&stdout)?;
            assert_within(
                1e-4,
                &serde_json::from_value::<Vec<f64>>(result["losses"].clone())?,
                &wanted,
            );
            assert_same_weights(&job.out(&out), &job.out(&format!("{case}")))?;
            assert!(
                result["ranks"] == ranks && stderr.matches("step 5/5").count() == 1,
                "{stderr}"
            );
            assert_eq!(fs::read_dir(job.out(&out).join("logs"))?.count(), 1);
        }
    }
    // In 16 bits, a rank with no example must still follow the loss scale.
    let flags = "--batch-size 2 --steps 3 --mixed-precision f16";
    let compressed =
        job.run("half-3", &format!("{flags} --compress-gradients f16 --shard-optimizer"));
    assert_within(1e-2, &losses(compressed.on_ranks(3))?, &job.losses("half", flags)?);
    Ok(())
}

/// The weights are held to those of one process on the same GPU. Adam's first step follows the sign of a
/// gradient, and a few of these lie so near zero that another device's rounding gives the other sign.
/// The losses and the gradients are held to the CPU's.
fn finetuning_on_a_paged_gpu_is_that_of_one_process() -> Outcome {
    let (job, flags) =
        (Job::new(&Tiny::large(), "a.txt", TEXT)?, "--steps 2 --seq-len 8 --lr 2e-4");
    let wanted = job.losses("cpu", flags)?;
    let flags = format!("{flags} --device gpu --gpu-memory 8MiB");
    job.losses("alone", &flags)?;
    for (ranks, more) in [(2, "--micro-batch 1"), (3, "--shard-optimizer")] {
        let out = ranks.to_string();
        let run = job.run(&out, &format!("{flags} {more}"));
        let mut result = run.on_ranks(ranks).json()?;
        assert_within(1e-4, &serde_json::from_value::<Vec<f64>>(result["losses"].take())?, &wanted);
        assert_same_weights(&job.out(&out), &job.out("alone"))?;
        assert_same_gradients(&job.out(&out), &job.out("cpu"))?;
        let number = |key: &str| result["memory"][key].as_u64();
        assert!(number("paged_in") > Some(0) && number("peak") <= Some(8 << 20), "{result}");
    }
    Ok(())
}

fn a_run_resumes_with_any_number_of_ranks() -> Outcome {
    let job = Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?;
    let wanted = job.losses("whole", "--seq-len 8 --lr 1e-4 --steps 8")?;
    let part = |flags: &str, ranks| losses(job.run("parts", flags).on_ranks(ranks));
    let got = [
        part("--seq-len 8 --lr 1e-4 --steps 2 --shard-optimizer", 2)?,
        part("--resume --steps 4 --shard-optimizer", 3)?,
        job.losses("parts", "--resume --steps 6")?,
        part("--resume --steps 8", 2)?,
    ];
    assert_within(1e-4, &got.concat(), &wanted);
    assert_same_weights(&job.out("parts"), &job.out("whole"))
}

fn a_rank_that_fails_ends_the_job() -> Outcome {
    for name in ["error", "panic"] {
        // As under srun, the launcher leaves it to the ranks to end the job.
        let run = program(name).env("OMPI_MCA_orte_abort_on_non_zero_status", "0");
        run.env("OMPI_MCA_orte_allowed_exit_without_sync", "1")
            .on_ranks(3)
            .ends_soon(&["rank 1 gives up"])?;
    }
    let job = Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?;
    // Rank 1 alone cannot make its folder.
    let run =
        job.run("out", "--steps 2 --seq-len 8").after("[ $OMPI_COMM_WORLD_RANK = 0 ] || cd /");
    let mut run = run.args(&["--spill-dir", "proc/spill"]).on_ranks(2);
    run.command.current_dir(&job.model);
    run.ends_soon(&["rank 1", "cannot spill there"])?;

    // Rank 0 fails just after a checkpoint, while the other waits for the next step.
    let (flags, obstacle) =
        ("--steps 5 --seq-len 8 --checkpoint-every 2", job.out("late/config.json"));
    fs::create_dir_all(&obstacle)?;
    job.run("late", flags).on_ranks(2).ends_soon(&["rank 0", "cannot write"])?;
    fs::remove_dir(obstacle)?;
    let rest = losses(job.run("late", "--steps 5 --resume").on_ranks(2))?;
    assert_within(1e-4, &rest, &job.losses("whole", flags)?[2..]);
    Ok(())
}

/// Signals the last of some ranks, or with none a plain process, once it has passed a step. Returns
/// the exit code, and how many steps the checkpoint has.
fn interrupt(signal: &str, ranks: Option<usize>, every: usize) -> Outcome<(Option<i32>, usize)> {
    let (job, flags) = (Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?, "--seq-len 8 --lr 1e-5");
    let run = job.run("out", &format!("{flags} --steps 1000000 --checkpoint-every {every}"));
    let run =
        run.after("echo $$ > \"$PIDS/pid${OMPI_COMM_WORLD_RANK:-0}\"").env("PIDS", &job.model);
    let mut run = ranks.into_iter().fold(run, Run::on_ranks);
    let mut child = run.command.stdin(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stderr.take().ok_or("it has no stderr")?)
        .lines()
        .map_while(Result::ok);
    lines.find(|line| line.starts_with("step 5/")).ok_or("it ended early")?;

    let pid = fs::read_to_string(job.model.join(format!("pid{}", ranks.unwrap_or(1) - 1)))?;
    let started = Instant::now();
    assert!(Command::new("sh").args(["-c", &format!("kill -{signal} {pid}")]).status()?.success());
    let said: Vec<_> = lines.collect();
    let code = child.wait()?.code();
    assert!(started.elapsed() < Duration::from_secs(30));
    assert_eq!(
        said.iter().filter(|it| it.starts_with("SIGTERM stopped")).count(),
        usize::from(signal == "TERM")
    );

    let last =
        said.iter().rev().find_map(|it| it.strip_prefix("step ")?.split('/').next()?.parse().ok());
    let steps = format!("--steps {}", last.unwrap_or(5) + 3);
    let (rest, wanted) = (
        job.losses("out", &format!("{steps} --resume"))?,
        job.losses("whole", &format!("{flags} {steps}"))?,
    );
    let saved = wanted.len() - rest.len();
    assert_within(1e-4, &rest, &wanted[saved..]);
    Ok((code, saved))
}

fn sigterm_writes_a_checkpoint() -> Outcome {
    assert!(matches!(interrupt("TERM", None, 1_000_000)?, (Some(143), 5..)));
    Ok(())
}

fn a_signal_to_one_rank_leaves_a_whole_checkpoint() -> Outcome {
    assert!(matches!(interrupt("TERM", Some(2), 1_000_000)?, (Some(143), 5..)));
    assert!(matches!(interrupt("KILL", Some(3), 2)?, (Some(1..), 4..)));
    Ok(())
}

fn ranks_with_different_weights_or_rates_are_refused() -> Outcome {
    let (job, other) =
        (Job::new(&Tiny::named("llama3"), "a.txt", TEXT)?, Tiny::named("llama2").write()?);
    let run =
        crate::coracle(&["finetune", ".", "--device", "cpu", "--steps", "1", "--lora-rank", "2"]);
    let run = run.path("--data", &job.data).path("--out", &job.out("out"));
    let run = run.after("[ $OMPI_COMM_WORLD_RANK = 0 ] && cd \"$FIRST\" || cd \"$OTHER\"");
    let run = run.env("FIRST", &job.model).env("OTHER", other.path()).on_ranks(2);
    assert!(!run.ends_soon(&["the ranks differ", "a model with the hash"])?.contains("step 1"));
    let sweep =
        job.run("out", "--steps 1").after("set -- \"$@\" --lr 1e-$((3 + OMPI_COMM_WORLD_RANK))");
    sweep.on_ranks(2).ends_soon(&["rank 0 has --lr 0.001", "rank 1 has --lr 0.0001"]).map(drop)
}
