//! An app with a wgpu device of its own has coracle move its particles, and draws them, headless.
//! The particles never leave the GPU, and the work goes in slices between the app's frames.
//!
//!     cargo run --release --example render [PICTURE.png]

mod canvas;

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use anyhow::Result;
use coracle::{
    DType, Device, DeviceChoice, DeviceOptions, Tensor,
    wgpu::{self, util::DeviceExt},
};
use coracle_native::{Wait, write_atomically};

use self::canvas::Canvas;

const PARTICLES: usize = 200_000;
const STEPS: usize = 50;

/// Clifford's map, which draws every point to a strange attractor.
async fn attract(mut points: Tensor) -> coracle::Result<Tensor> {
    let rates = Tensor::from_slice(&[-1.4f32, 1.6], [2], points.device())?;
    let weights = Tensor::from_slice(&[1f32, 0.7], [2], points.device())?;
    for _ in 0..STEPS {
        points = (points.flip(1)? * &rates).sin()? + (&points * &rates).cos()? * &weights;
        points.eval().await?;
    }
    Ok(points * 0.45)
}

fn main() -> Result<()> {
    let path = std::env::args_os().nth(1).unwrap_or("attractor.png".into());
    let instance =
        wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
    let adapter = instance.request_adapter(&Default::default()).wait()?;
    let (gpu, queue) = adapter.request_device(&Default::default()).wait()?;
    let canvas = Canvas::new(&gpu, &queue);
    let line = (0..2 * PARTICLES).flat_map(|at| (at as f32 / PARTICLES as f32 - 1.0).to_le_bytes());
    let start = gpu.create_buffer_init(&wgpu::util::BufferInitDescriptor {
        label: Some("particles"),
        contents: &line.collect::<Vec<_>>(),
        usage: wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::VERTEX,
    });

    let device = Device::from_wgpu(&gpu, &queue, &DeviceOptions::new(DeviceChoice::Auto)).wait()?;
    device.set_time_slice(Duration::from_millis(8));
    let points = Tensor::from_wgpu_buffer(&start, [PARTICLES, 2], DType::F32, &device)?;
    let mut work = pin!(async { attract(points).await?.to_wgpu_buffer().await });
    let mut frames = 0;
    let moved = loop {
        // Each frame gives the work one turn. `device.cancel()` would stop it.
        match work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(buffer) => break buffer?,
            Poll::Pending => canvas.draw(&start, 1000)?,
        }
        frames += 1;
    };
    canvas.draw(&moved, PARTICLES as u32)?;
    write_atomically(&path, &canvas.to_png()?)?;

    let downloaded = device.stats().downloaded;
    println!("{frames} frames were drawn meanwhile, and coracle read back {downloaded} bytes");
    println!("the picture is in {}", path.display());
    Ok(())
}
