//! Model files that change while they are in use.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Seek, SeekFrom, Write},
    path::{Path, PathBuf},
    process::Stdio,
};

use coracle::{
    ByteSize, ByteSource, Device, DeviceChoice, DeviceOptions, Result, Tensor,
    models::LanguageModel, onnx::Model,
};
use coracle_native::{Folder, LocalModel, MappedFile, Wait};
use coracle_tests::{
    array::Array,
    devices::{budgeted, open},
    gguf::GgufFile,
    harness::{Outcome, Suite, assert_mentions, assert_refused},
    onnx::{FLOAT, Proto, floats, graph, model, node, port, tensor},
    tiny::Tiny,
};
use tempfile::TempDir;

use crate::finetune::{Job, TEXT};

pub fn register(suite: &mut Suite) {
    // Windows lets nobody cut a mapped file.
    if cfg!(unix) {
        suite.add_on_both(a_model_gives_its_old_result_or_names_the_file);
        suite.add_on_both(paged_weights_are_not_read_from_a_changed_file);
        suite.add(&[], a_cut_in_the_middle_of_a_read_is_survived);
        suite.add(&[], more_files_than_handles_are_watched);
        suite.add(&[], training_stops_and_saves_nothing_from_changed_weights);
    }
}

type Change = fn(&Path) -> std::io::Result<()>;

fn truncate(path: &Path) -> std::io::Result<()> {
    fs::write(path, "")
}

/// The size stays.
fn overwrite(path: &Path) -> std::io::Result<()> {
    let (mut file, half) = (File::options().write(true).open(path)?, path.metadata()?.len() / 2);
    file.seek(SeekFrom::Start(half))?;
    file.write_all(&vec![0x3c; half as usize])
}

fn overwrite_and_keep_the_time(path: &Path) -> std::io::Result<()> {
    let time = path.metadata()?.modified()?;
    overwrite(path)?;
    File::options().write(true).open(path)?.set_modified(time)
}

fn replace(path: &Path) -> std::io::Result<()> {
    let draft = path.with_extension("new");
    fs::write(&draft, "other").and_then(|()| fs::rename(draft, path))
}

fn move_away(path: &Path) -> std::io::Result<()> {
    fs::rename(path, path.with_extension("old"))
}

fn protect(path: &Path) -> std::io::Result<()> {
    let mut permissions = path.metadata()?.permissions();
    permissions.set_readonly(true);
    fs::set_permissions(path, permissions)
}

/// Each with whether the old data outlasts it.
const CHANGES: [(Change, bool); 8] = [
    (truncate, false),
    (overwrite, false),
    (overwrite_and_keep_the_time, false),
    (|path| move_away(path).and_then(|()| overwrite(&path.with_extension("old"))), false),
    (replace, true),
    (move_away, true),
    (protect, true),
    (|path| fs::remove_file(path), true),
];

type Runner = Box<dyn Fn() -> Result<Vec<f32>>>;

fn language_model(path: &Path, device: &Device) -> Outcome<Runner> {
    let model = LanguageModel::load(&LocalModel::open(path)?, device).wait()?;
    Ok(Box::new(move || {
        let tokens = Tensor::from_slice(&[1, 2, 3], [1, 3], model.device())?;
        model.forward(&tokens, &mut model.new_cache(1)?).wait()?.to_vec().wait()
    }))
}

/// A product with weights that lie in the model's file, or in `data`.
fn onnx_model(folder: &Path, data: Option<&str>, device: &Device) -> Outcome<Runner> {
    let weights = Array::named("w", &[128, 128]);
    let stored = match data {
        None => floats("w", &weights),
        Some(file) => {
            let bytes = weights.values.iter().flat_map(|&it| (it as f32).to_le_bytes());
            fs::write(folder.join(file), bytes.collect::<Vec<_>>())?;
            let location = Proto::default().with(1, "location").with(2, file);
            tensor("w", FLOAT, &[128, 128]).with(13, location).int(14, 1)
        }
    };
    let graph =
        graph(&[port("x", FLOAT)], &[stored], &[node("y = MatMul x w")], &[port("y", FLOAT)]);
    fs::write(folder.join("model.onnx"), model(17, &graph))?;
    let model = Model::load(&Folder::new(folder), "model.onnx", device).wait()?;
    let x = Tensor::from_vec(vec![1f32; 128], [1, 128], device)?;
    Ok(Box::new(move || model.run(&[("x", &x)]).wait()?[0].to_vec().wait()))
}

/// Writes and loads the kind of model that has this file.
fn load(file: &str, device: &Device) -> Outcome<(Runner, PathBuf, TempDir)> {
    let tiny = Tiny::named("llama2");
    let folder = tiny.write()?;
    let path = folder.path().join(file);
    let runner = match file {
        "model.safetensors" => language_model(folder.path(), device)?,
        "model.gguf" => {
            GgufFile::of(&tiny)?.write(&path)?;
            language_model(&path, device)?
        }
        "model.onnx" => onnx_model(folder.path(), None, device)?,
        _ => onnx_model(folder.path(), Some(file), device)?,
    };
    Ok((runner, path, folder))
}

fn a_model_gives_its_old_result_or_names_the_file(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    for file in ["model.safetensors", "model.gguf", "model.onnx", "weights.bin"] {
        let wanted = load(file, &device)?.0()?;
        for (number, (change, is_harmless)) in CHANGES.into_iter().enumerate() {
            for has_run in [false, true] {
                let (run, path, _folder) = load(file, &device)?;
                has_run.then(&run).transpose()?;
                change(&path)?;
                match run() {
                    // A device may have a copy of its own by now.
                    Ok(got) => {
                        assert!(got == wanted && (is_harmless || has_run), "{file}, {number}")
                    }
                    Err(error) if is_harmless => panic!("{file}, {number}: {error}"),
                    Err(error) => assert_mentions(&error.to_string(), &[file, "was changed"]),
                }
            }
        }
    }
    Ok(())
}

fn paged_weights_are_not_read_from_a_changed_file(choice: DeviceChoice) -> Outcome {
    let (folder, device) = (Tiny::large().write()?, open(budgeted(choice, ByteSize::mib(4))));
    let run = language_model(folder.path(), &device)?;
    run()?;
    overwrite(&folder.path().join("model.safetensors"))?;
    assert_refused(run(), &["model.safetensors", "was changed"]);
    Ok(())
}

fn a_cut_in_the_middle_of_a_read_is_survived() -> Outcome {
    let folder = tempfile::tempdir()?;
    let [cut, other] = ["cut", "other"].map(|it| folder.path().join(it));
    [&cut, &other].iter().try_for_each(|it| fs::write(it, vec![7; 1 << 20]))?;
    let (file, other) = (MappedFile::open(&cut)?, MappedFile::open(other)?);
    let bytes = file.read(0..file.size()).wait()?;
    truncate(&cut)?;
    assert_eq!(std::hint::black_box(&bytes)[500_000], 0);
    assert_refused(file.check_unchanged(), &["cut", "was changed"]);
    assert_eq!(other.read(500_000..500_001).wait()?[..], [7]);
    Ok(())
}

fn more_files_than_handles_are_watched() -> Outcome {
    let folder = tempfile::tempdir()?;
    let paths: Vec<_> = (0..100).map(|it| folder.path().join(format!("{it}"))).collect();
    paths.iter().try_for_each(|it| fs::write(it, "data"))?;
    let files = paths.iter().map(MappedFile::open).collect::<Result<Vec<_>>>()?;
    overwrite(&paths[99])?;
    replace(&paths[98])?;
    assert_refused(files[99].read(0..4).wait(), &["99", "was changed"]);
    assert_eq!(&*files[98].read(0..4).wait()?, b"data");
    Ok(())
}

fn training_stops_and_saves_nothing_from_changed_weights() -> Outcome {
    for change in [truncate, overwrite] {
        let job = Job::new(&Tiny::named("llama2"), "a.txt", TEXT)?;
        let flags = "--lora-rank 2 --seq-len 16 --steps 100000 --checkpoint-every 100000";
        let mut run = job.run("out", flags);
        let mut child = run.command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
        let mut last = String::new();
        for line in BufReader::new(child.stderr.take().ok_or("it has no stderr")?).lines() {
            last = line?;
            if last.starts_with("step 2/") {
                change(&job.model.join("model.safetensors"))?;
            }
        }
        assert_eq!(child.wait()?.code(), Some(1), "{last}");
        assert_mentions(&last, &["model.safetensors", "was changed"]);
        assert!(!job.out("out/adapter_model.safetensors").exists());
    }
    Ok(())
}
