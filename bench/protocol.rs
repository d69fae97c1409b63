//! The workers' side of `peers.py`, which describes the protocol.

use std::{error::Error, fs, io, time::Instant};

use serde_json::Value;

pub type Outcome<T> = Result<T, Box<dyn Error>>;
/// Elements and their shape.
pub type Input = (Vec<f32>, Vec<usize>);
/// Runs the work once, and reads its result.
pub type Work = Box<dyn FnMut() -> Outcome<Vec<f32>>>;

fn read(input: &Value) -> Outcome<Input> {
    let bytes = fs::read(input["path"].as_str().ok_or("an input has no path")?)?;
    let values = bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect();
    Ok((values, serde_json::from_value(input["shape"].clone())?))
}

pub fn serve(prepare: impl Fn(&str, Vec<Input>) -> Outcome<Work>) -> Outcome<()> {
    let mut current: Option<Work> = None;
    for line in io::stdin().lines() {
        let request: Value = serde_json::from_str(&line?)?;
        if let (Some(op), Some(inputs)) = (request["op"].as_str(), request["inputs"].as_array()) {
            current = Some(prepare(op, inputs.iter().map(read).collect::<Outcome<_>>()?)?);
        }
        let started = Instant::now();
        let result = current.as_mut().ok_or("no work was named")?()?;
        let seconds = started.elapsed().as_secs_f64();
        if let Some(path) = request["output"].as_str() {
            fs::write(path, result.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>())?;
        }
        println!("{seconds}");
    }
    Ok(())
}
