//! `coracle run`

use std::{path::Path, time::Instant};

use anyhow::{Context, Result};
use coracle::{Device, Tensor, eval, onnx::Model};
use coracle_native::{Folder, Wait, load_npy, write_atomically};
use serde_json::json;

use crate::{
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

/// The .npy file of each output.
fn compute(model: &Model, inputs: &[(&str, &Tensor)]) -> Result<(Vec<Tensor>, Vec<Vec<u8>>)> {
    let outputs = model.run(inputs).wait()?;
    eval(&outputs.iter().collect::<Vec<_>>()).wait()?;
    let files =
        model.outputs().iter().zip(&outputs).map(|(port, it)| port.element.write_npy(it).wait());
    let files = files.collect::<Result<_, _>>()?;
    Ok((outputs, files))
}

pub fn run(arguments: &Run, device: &Device, json: bool) -> Result<()> {
    let model = load(&arguments.model, device)?;
    let named = arguments.input.iter().map(|it| name_and_path(it, &model));
    let tensors =
        named.clone().map(|(_, path)| load_npy(path, device)).collect::<Result<Vec<_>, _>>()?;
    let inputs: Vec<_> = named.map(|(name, _)| name).zip(&tensors).collect();

    let mut before = device.stats();
    let (outputs, files) = compute(&model, &inputs)?;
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
    for (at, (port, (tensor, file))) in
        model.outputs().iter().zip(outputs.iter().zip(files)).enumerate()
    {
        let (path, shape) = (arguments.out.join(format!("{at}.npy")), tensor.shape());
        write_atomically(&path, &file)?;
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
