//! Single ops, each beside the peak that the device reaches.

use crate::Wait;
use anyhow::Result;
use coracle::{AttentionOptions, BlockFormat, ConvOptions, DeviceKind, MatmulPrecision, Tensor};
use serde_json::json;

use super::{
    Report,
    synthetic::{bf16_noise, noise},
};

/// A key, a label, and billions of something each second.
type Row = (&'static str, String, f64);

impl Report<'_> {
    pub(super) fn floats(&self, shape: &[usize]) -> coracle::Result<Tensor> {
        Tensor::from_vec(noise(shape.iter().product()).collect(), shape, &self.device)
    }

    fn rate(&self, amount: u64, work: impl Fn() -> coracle::Result<Tensor>) -> Result<f64> {
        Ok(amount as f64 / self.seconds(|| work()?.eval().wait())? / 1e9)
    }

    fn record_shares(
        &mut self,
        rows: &[Row],
        (label, peak): (&str, f64),
        (suffix, unit): (&str, &str),
    ) -> Result<()> {
        self.record(&format!("peak_{suffix}"), label, peak, unit)?;
        for (key, label, rate) in rows {
            self.results.insert(format!("{key}_share_of_peak"), json!(rate / peak));
            let unit = format!("{unit:<8}{:>4.0}% of peak", 100.0 * rate / peak);
            self.record(&format!("{key}_{suffix}"), label, *rate, &unit)?;
        }
        Ok(())
    }

    fn matmul(&self, key: &'static str, size: usize, precision: MatmulPrecision) -> Result<Row> {
        let (a, b) = (self.floats(&[size, size])?, self.floats(&[size, size])?);
        let usual = self.device.matmul_precision();
        self.device.set_matmul_precision(precision);
        let rate = self.rate(2 * (size as u64).pow(3), || a.matmul(&b));
        self.device.set_matmul_precision(usual);
        Ok((key, format!("matmul {size} x {size} x {size}, {precision}"), rate?))
    }

    /// The peak is that of f32, which matrix units can pass.
    pub(super) fn arithmetic(&mut self) -> Result<()> {
        self.heading("Arithmetic")?;
        let peak = self.device.measure_peak_flops().wait()? / 1e9;
        let mut rows = vec![self.matmul("matmul", 1024, self.device.matmul_precision())?];
        if self.is_real_gpu() {
            rows.push(self.matmul("large_matmul", 4096, MatmulPrecision::Highest)?);
            rows.push(self.matmul("high_matmul", 4096, MatmulPrecision::High)?);
        }
        let batch = if self.is_real_gpu() { 32 } else { 2 };
        let (images, filters) = (self.floats(&[batch, 64, 56, 56])?, self.floats(&[64, 64, 3, 3])?);
        let options = ConvOptions::default().padding(1);
        let rate =
            self.rate(2 * 576 * images.numel() as u64, || images.conv2d(&filters, None, &options))?;
        rows.push(("convolution", format!("3 x 3 convolution of {batch} x 64 x 56 x 56"), rate));
        let (heads, options) =
            (self.floats(&[1, 2 * batch, 1024, 64])?, AttentionOptions::default());
        let attend = || heads.scaled_dot_product_attention(&heads, &heads, &options);
        let rate = self.rate(4 * 1024 * heads.numel() as u64, attend)?;
        rows.push(("attention", format!("attention, {} heads of 1024 x 64", 2 * batch), rate));
        self.record_shares(&rows, ("peak: multiply-adds alone", peak), ("gflops", "GFLOP/s"))
    }

    /// The peak is the best of these, whose data is too large for most caches.
    pub(super) fn bandwidth(&mut self) -> Result<()> {
        self.heading("Memory bandwidth")?;
        let lines = if self.is_real_gpu() { 16_384 } else { 4096 };
        let (x, vector) = (self.floats(&[lines, 4096])?, self.floats(&[1, 4096])?);
        let plain = bf16_noise(&[2 * lines, 4096], &self.device)?;
        let blocks = plain.quantize(BlockFormat::Q4_0).wait()?;
        let bytes = |it: &Tensor| it.dtype().bytes(it.numel());
        let row = |key, label: &str, bytes, work: &dyn Fn() -> coracle::Result<Tensor>| {
            Result::<Row>::Ok((key, label.into(), self.rate(bytes, work)?))
        };
        let rows = [
            row("copy", "copy", 2 * bytes(&x), &|| x.neg())?,
            row("sum", "sum of each row", bytes(&x), &|| x.sum(1, false))?,
            row("transpose", "transpose", 2 * bytes(&x), &|| x.transpose(0, 1)?.contiguous())?,
            row("softmax", "softmax", 2 * bytes(&x), &|| x.softmax(1))?,
            row("layer_norm", "layer norm", 2 * bytes(&x), &|| {
                x.layer_norm(4096, None, None, 1e-5)
            })?,
            row("matvec", "matrix-vector, bf16", bytes(&plain), &|| vector.linear(&plain, None))?,
            row("quantised_matvec", "matrix-vector, q4_0", bytes(&blocks), &|| {
                vector.linear(&blocks, None)
            })?,
        ];
        let peak = rows.iter().map(|row| row.2).fold(0.0, f64::max);
        self.record_shares(&rows, ("peak: the best of those below", peak), ("gb_per_s", "GB/s"))
    }

    pub(super) fn overheads(&mut self) -> Result<()> {
        const COUNT: usize = 256;
        self.heading("Overheads")?;
        let x = self.floats(&[4, 4])?;
        let seconds =
            self.seconds(|| (0..COUNT).try_fold(x.clone(), |y, _| y.matmul(&x))?.eval().wait())?;
        self.record("dispatch_us", "one tiny op in a chain", seconds / COUNT as f64 * 1e6, "µs")?;
        self.host_time()
    }

    pub(super) fn transfers(&mut self) -> Result<()> {
        if self.device.info().kind == DeviceKind::Cpu {
            return Ok(());
        }
        const COUNT: usize = 4 << 20;
        self.heading("Transfers")?;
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
}
