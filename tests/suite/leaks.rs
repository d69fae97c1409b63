//! Memory stays level through a long run.

use std::sync::atomic::Ordering::Relaxed;

use coracle::{
    ConvOptions, Tensor,
    nn::{BatchNorm, Conv1d, Dropout, Layer, Module, Sequential},
    optim::{AdamW, Optimizer, Schedule},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::{Setup, open},
    harness::{Outcome, Suite},
};

use crate::allocator::LIVE_BYTES;

pub fn register(suite: &mut Suite) {
    for setup in [Setup::Cpu, Setup::GpuSoftware] {
        let name = format!("leaks::step_1000_is_like_step_10::{}", setup.name());
        suite.add_named(name, setup.needs(), move || step_1000_is_like_step_10(setup));
    }
}

fn step_1000_is_like_step_10(setup: Setup) -> Outcome {
    let device = open(setup.options().audit_allocator(true));
    let model = Sequential::new()
        .then(Conv1d::new(2, 3, 3, &ConvOptions::default(), &device)?)
        .then(BatchNorm::new(3, &device)?)
        .then(Dropout::new(0.1))
        .then_apply(|x| x.mean(2, false));
    let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-3))?
        .with_schedule(Schedule::cosine(1000, 0.0));
    let mut after = |steps: usize| {
        for step in 0..steps {
            optimizer.zero_grad();
            let labels = Tensor::from_vec(vec![step as i32 % 3; 4], 4, &device)?;
            model
                .forward(&Tensor::from_vec(vec![step as f32; 64], [4, 2, 8], &device)?)?
                .cross_entropy(&labels)?
                .backward()?;
            optimizer.step().wait()?;
        }
        device.synchronize().wait()?;
        let it = device.stats();
        let counts = [it.peak, it.buffers_created, it.programs_built, it.pipelines_built];
        Outcome::Ok(((counts, it.allocator.map(|it| it.allocated)), LIVE_BYTES.load(Relaxed)))
    };
    let ((early, early_host), (late, late_host)) = (after(10)?, after(990)?);
    assert_eq!(early, late);
    // Less than the smallest thing that a step could leave behind. wgpu's lists vary a little.
    assert!(late_host <= early_host + 990 * 16, "{early_host} bytes became {late_host}");
    Ok(())
}
