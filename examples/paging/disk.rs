//! A pass over weights that come from a cold disk, beside a plain read of their file.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    sync::Arc,
    time::Instant,
};

use anyhow::Result;
use coracle::{ByteSize, DType, Device, DeviceChoice, Tensor};
use coracle_native::{MappedFile, Wait, native_options};

const SIDE: usize = 4096;
const MATRIX_BYTES: usize = 2 * SIDE * SIDE;
const BUDGET: ByteSize = ByteSize::mib(256);

/// Takes a file out of the system's cache.
#[cfg(target_os = "linux")]
fn cool(file: &File) -> Result<()> {
    Ok(rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::DontNeed)?)
}

#[cfg(not(target_os = "linux"))]
fn cool(_: &File) -> Result<()> {
    anyhow::bail!("only Linux can take one file out of its cache")
}

fn read_through(path: &Path) -> Result<()> {
    let (mut file, mut piece) = (File::open(path)?, vec![0; 8 << 20]);
    while file.read(&mut piece)? > 0 {}
    Ok(())
}

/// One token through a chain of bf16 matrices.
fn pass(path: &Path, matrices: usize, device: &Device) -> Result<()> {
    let (file, mut x) = (Arc::new(MappedFile::open(path)?), Tensor::rand([1, SIDE], device)?);
    for at in 0..matrices {
        let weight = Tensor::from_source(
            file.clone(),
            (at * MATRIX_BYTES) as u64,
            [SIDE, SIDE],
            DType::BF16,
            device,
        )?;
        x = x.linear(&weight, None)?.tanh()?;
    }
    x.to_vec::<f32>().wait()?;
    Ok(())
}

pub fn print(choice: DeviceChoice, folder: &Path, size: ByteSize) -> Result<()> {
    let device =
        Device::open(native_options(choice).gpu_memory(BUDGET).host_memory(BUDGET)).wait()?;
    let (mut file, matrices) =
        (tempfile::NamedTempFile::new_in(folder)?, size.0.div_ceil(MATRIX_BYTES as u64) as usize);
    let matrix =
        Tensor::randn([SIDE, SIDE], &Device::cpu())?.to_dtype(DType::BF16)?.to_bytes().wait()?;
    (0..matrices).try_for_each(|_| file.write_all(&matrix))?;
    file.as_file().sync_all()?;

    let rate = |work: &dyn Fn() -> Result<()>| -> Result<f64> {
        let started = Instant::now();
        work()?;
        Ok((matrices * MATRIX_BYTES) as f64 / started.elapsed().as_secs_f64() / 1e9)
    };
    let (read, pass) = (|| read_through(file.path()), || pass(file.path(), matrices, &device));
    // This compiles.
    pass()?;
    println!(
        "{} on {}, within {BUDGET}",
        ByteSize((matrices * MATRIX_BYTES) as u64),
        device.info()
    );
    println!("| Warm pass | Cold pass | Cold read | Share |\n|---|---|---|---|");
    for _ in 0..5 {
        let warm = rate(&pass)?;
        let cold = cool(file.as_file()).and_then(|()| rate(&pass))?;
        let disk = cool(file.as_file()).and_then(|()| rate(&read))?;
        println!(
            "| {warm:.2} GB/s | {cold:.2} GB/s | {disk:.2} GB/s | {:.0}% |",
            100.0 * cold / disk
        );
    }
    Ok(())
}
