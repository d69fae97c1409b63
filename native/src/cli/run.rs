//! `coracle run`

use std::{collections::BTreeMap, path::Path, time::Instant};

use crate::{Folder, Wait, load_npy, write_atomically};
use anyhow::{Context, Result};
use coracle::{
    Device, Tensor, eval,
    onnx::{Model, Port},
};
use serde_json::json;

use crate::cli::{
    arguments::Run,
    output::{note, note_paging, print_result, print_text},
};

fn load(path: &Path, device: &Device) -> Result<Model> {
    let name = path.file_name().and_then(|it| it.to_str()).filter(|_| path.is_file());
    let name = name.with_context(|| format!("{}: there is no such .onnx file", path.display()))?;
    Ok(Model::load(&Folder::new(path.parent().unwrap_or(path)), name, device).wait()?)
}

/// Both a name and a path may hold `=`.
fn name_and_path<'a>(given: &'a str, model: &Model) -> (&'a str, &'a str) {
    let mut ways = given.match_indices('=').map(|(at, _)| (&given[..at], &given[at + 1..]));
    let first = ways.clone().next().expect("the grammar requires one");
    ways.rfind(|(name, _)| model.inputs().iter().any(|it| it.name == *name)).unwrap_or(first)
}

/// An output, or an item of one that is a sequence.
struct Output<'a> {
    port: &'a Port,
    file_name: String,
    shape: Vec<usize>,
    npy: Vec<u8>,
}

fn compute<'a>(model: &'a Model, inputs: &[(&str, &[Tensor])]) -> Result<Vec<Output<'a>>> {
    let (lists, mut outputs) = (model.run_lists(inputs).wait()?, Vec::new());
    eval(&lists.iter().flatten().collect::<Vec<_>>()).wait()?;
    for (at, (port, list)) in model.outputs().iter().zip(&lists).enumerate() {
        for (item, tensor) in list.iter().enumerate() {
            let file_name =
                if port.is_sequence { format!("{at}.{item}.npy") } else { format!("{at}.npy") };
            let (shape, npy) = (tensor.shape().into(), port.element.write_npy(tensor).wait()?);
            outputs.push(Output { port, file_name, shape, npy });
        }
    }
    Ok(outputs)
}

pub fn run(arguments: &Run, device: &Device, json: bool) -> Result<()> {
    let model = load(&arguments.model, device)?;
    // A name that is given again adds to its sequence.
    let mut lists = BTreeMap::<_, Vec<_>>::new();
    for (name, path) in arguments.input.iter().map(|it| name_and_path(it, &model)) {
        lists.entry(name).or_default().push(load_npy(path, device)?);
    }
    let inputs: Vec<_> = lists.iter().map(|(name, list)| (*name, &list[..])).collect();

    let mut before = device.stats();
    let outputs = compute(&model, &inputs)?;
    note_paging(&before, &device.stats());
    let mut seconds = Vec::new();
    for _ in 0..arguments.repeats.unwrap_or(0) {
        before = device.stats();
        let started = Instant::now();
        compute(&model, &inputs)?;
        seconds.push(started.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    seconds.get(seconds.len() / 2).inspect(|it| note(format!("a run takes {:.2} ms", *it * 1e3)));

    let mut written = Vec::new();
    for Output { port, file_name, shape, npy } in outputs {
        let path = arguments.out.join(file_name);
        write_atomically(&path, &npy)?;
        let (path, dtype) = (path.display().to_string(), port.element.to_string());
        if !json {
            print_text(&format!("{path}: {}, {dtype} {shape:?}\n", port.name))?;
        }
        written.push(json!({ "name": port.name, "path": path, "dtype": dtype, "shape": shape }));
    }
    if !json {
        return Ok(());
    }
    let after = device.stats();
    let dispatches = after.dispatches - before.dispatches;
    let result =
        json!({ "outputs": written, "seconds": seconds, "dispatches_last_step": dispatches });
    print_result(result, device, after.uploaded - before.uploaded)
}
