//! `coracle bench`. Each figure is the median of timed runs that follow an untimed one, and each
//! run ends when the device has finished.

use std::time::Instant;

use anyhow::Result;
use coracle::{
    Device, DeviceKind, Tensor,
    formats::Files,
    models::{Generator, LanguageModel, Sampling},
};
use coracle_native::Wait;
use serde_json::{Map, json};

use crate::{
    arguments::Bench,
    output::{note_paging, print_line, print_result},
    setup,
    synthetic::{SyntheticModel, bf16_noise, noise},
};

const MIN_RUN_SECONDS: f64 = 0.03;

struct Report<'a> {
    arguments: &'a Bench,
    device: Device,
    json: bool,
    results: Map<String, serde_json::Value>,
}

pub fn run(arguments: &Bench, device: &Device, json: bool) -> Result<()> {
    let mut report = Report { arguments, device: device.clone(), json, results: Map::new() };
    let uploaded_last_step = match &arguments.model {
        Some(model) => report.model(&setup::hub().open(model)?)?,
        None => {
            for measure in [Report::matmul, Report::matvec, Report::dispatch, Report::transfers] {
                measure(&mut report)?;
            }
            report.model(&SyntheticModel::new().wait()?)?
        }
    };
    if json {
        print_result(report.results.into(), &report.device, uploaded_last_step)?;
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

impl Report<'_> {
    fn record(&mut self, key: &str, label: &str, value: f64, unit: &str) -> Result<()> {
        self.results.insert(key.into(), json!(value));
        if self.json { Ok(()) } else { print_line(format!("{label:<44}{value:>10.1} {unit}")) }
    }

    /// For one call of `work`, in runs of `calls`.
    fn seconds_in_runs_of(
        &self,
        calls: usize,
        repeats: usize,
        work: &mut dyn FnMut() -> coracle::Result<()>,
    ) -> Result<f64> {
        let mut run = || {
            let started = Instant::now();
            (0..calls).try_for_each(|_| work())?;
            self.device.synchronize().wait()?;
            Ok(started.elapsed().as_secs_f64() / calls as f64)
        };
        run()?;
        Ok(median((0..repeats).map(|_| run()).collect::<Result<_>>()?))
    }

    /// Short work is repeated within a run, so that the wait at its end counts for little.
    fn seconds(&self, mut work: impl FnMut() -> coracle::Result<()>) -> Result<f64> {
        let calls = MIN_RUN_SECONDS / self.seconds_in_runs_of(1, 1, &mut work)?;
        self.seconds_in_runs_of(calls.ceil() as usize, self.arguments.repeats, &mut work)
    }

    fn floats(&self, shape: &[usize]) -> coracle::Result<Tensor> {
        Tensor::from_vec(noise(shape.iter().product()).collect(), shape, &self.device)
    }

    fn matmul(&mut self) -> Result<()> {
        // The larger one would take minutes on anything but a real GPU.
        let sizes = if self.device.info().kind < DeviceKind::SoftwareGpu { 2 } else { 1 };
        for &(key, size) in &[("matmul_gflops", 1024), ("large_matmul_gflops", 4096)][..sizes] {
            let (a, b) = (self.floats(&[size, size])?, self.floats(&[size, size])?);
            let rate =
                2.0 * (size as f64).powi(3) / self.seconds(|| a.matmul(&b)?.eval().wait())?;
            self.record(
                key,
                &format!("matmul {size} x {size} x {size}, f32"),
                rate / 1e9,
                "GFLOP/s",
            )?;
        }
        Ok(())
    }

    fn matvec(&mut self) -> Result<()> {
        let (x, weight) = (self.floats(&[1, 4096])?, bf16_noise(&[16_384, 4096], &self.device)?);
        let seconds = self.seconds(|| x.linear(&weight, None)?.eval().wait())?;
        let rate = 2.0 * weight.numel() as f64 / seconds / 1e9;
        self.record("matvec_gb_per_s", "matrix-vector 4096 x 16384, bf16", rate, "GB/s")
    }

    fn dispatch(&mut self) -> Result<()> {
        const COUNT: usize = 256;
        let x = self.floats(&[4, 4])?;
        let seconds =
            self.seconds(|| (0..COUNT).try_fold(x.clone(), |y, _| y.matmul(&x))?.eval().wait())?;
        self.record("dispatch_us", "one tiny op in a chain", seconds / COUNT as f64 * 1e6, "µs")
    }

    fn transfers(&mut self) -> Result<()> {
        if self.device.info().kind == DeviceKind::Cpu {
            return Ok(());
        }
        const COUNT: usize = 4 << 20;
        let gigabytes = 4.0 * COUNT as f64 / 1e9;
        let mut fresh = (0..=self.arguments.repeats)
            .map(|_| self.floats(&[COUNT]))
            .collect::<Result<Vec<_>, _>>()?;
        let upload = self.seconds_in_runs_of(1, self.arguments.repeats, &mut || {
            // A column reaches every shard, and takes next to no work.
            let tensor = fresh.pop().expect("there is one for each run");
            tensor.unflatten(0, [-1, 1024])?.select(1, 0)?.neg()?.eval().wait()
        })?;
        let computed = self.floats(&[COUNT])?.neg()?;
        let download = self.seconds(|| computed.to_bytes().wait().map(drop))?;
        self.record("upload_gb_per_s", "upload", gigabytes / upload, "GB/s")?;
        self.record("download_gb_per_s", "download", gigabytes / download, "GB/s")
    }

    /// Returns the bytes that the last decode step uploaded.
    fn model(&mut self, files: &dyn Files) -> Result<u64> {
        let &Bench { prompt_tokens, decode_tokens, repeats, .. } = self.arguments;
        let model = LanguageModel::load(files, &self.device).wait()?;
        let mut prompt: Vec<u32> = (0..prompt_tokens)
            .map(|at| ((at * 7919 + 100) % model.vocabulary_len()) as u32)
            .collect();
        let (mut prefill, mut decode, mut uploaded_last_step) = (Vec::new(), Vec::new(), 0);
        for _ in 0..=repeats {
            prompt.truncate(prompt_tokens);
            let mut generator = Generator::new(model.clone(), Sampling::greedy());
            // Each step is started afresh from the cache, so that an end token stops nothing.
            let mut step = || -> Result<f64> {
                let (before, started) = (self.device.stats(), Instant::now());
                generator.start(&prompt, 1)?;
                prompt.extend(generator.next_token().wait()?);
                uploaded_last_step = self.device.stats().uploaded - before.uploaded;
                note_paging(&before, &self.device.stats());
                Ok(started.elapsed().as_secs_f64())
            };
            prefill.push(prompt_tokens as f64 / step()?);
            decode.push(
                decode_tokens as f64 / (0..decode_tokens).map(|_| step()).sum::<Result<f64>>()?,
            );
        }
        let name = self.arguments.model.as_deref().unwrap_or(files.name());
        if !self.json {
            print_line(format!("{name}:"))?;
        }
        self.record(
            "prefill_tokens_per_s",
            &format!("  prefill of {prompt_tokens}"),
            median(prefill.split_off(1)),
            "tokens/s",
        )?;
        self.record(
            "decode_tokens_per_s",
            &format!("  decode of {decode_tokens}"),
            median(decode.split_off(1)),
            "tokens/s",
        )?;
        Ok(uploaded_last_step)
    }
}
