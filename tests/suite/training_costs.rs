//! The dispatches and the memory of a training step.

use coracle::{
    DType, Device, Reduction, Result, Tensor, autocast,
    autograd::grad,
    compile, eval,
    models::Finetuning,
    nn::{Module, Parameter},
    optim::{AdamW, Optimizer, Sgd, clip_grad_norm},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};

use crate::models::load;

pub fn register(suite: &mut Suite) {
    for &setup in Setup::FUSED {
        let name = format!("training_costs::backward_passes_are_one_kernel::{}", setup.name());
        suite.add_named(name, setup.needs(), move || {
            backward_passes_are_one_kernel(&open(setup.options()))
        });
    }
    suite.add(&[], layers_save_16_bit_activations);
    suite.add(&[], a_language_model_saves_about_half_in_16_bits);
    suite.add(&[Need::Gpu], an_optimizer_updates_many_parameters_at_once);
}

type Work = fn(&Tensor) -> Result<Tensor>;

fn classes(x: &Tensor) -> Result<Tensor> {
    Tensor::from_vec(
        (0..x.shape()[0] as i32).map(|at| if at == 1 { -100 } else { at }).collect(),
        x.shape()[0],
        x.device(),
    )
}

fn backward_passes_are_one_kernel(device: &Device) -> Outcome {
    let all: [Work; 4] = [
        |x| x.rms_norm(70, Some(&Array::random(&[70], 2).on(x.device())?), 1e-5),
        |x| x.layer_norm(70, Some(&Array::random(&[70], 2).on(x.device())?), None, 1e-5),
        |x| x.softmax(1),
        |x| {
            x.cross_entropy_with(
                &classes(x)?,
                &coracle::ClassOptions::default().reduction(Reduction::None),
            )
        },
    ];
    for (number, work) in all.into_iter().enumerate() {
        let pulled = |on: &Device| -> Result<_> {
            let x = Array::random(&[9, 70], 1).on(on)?.with_grad()?;
            let y = work(&x)?;
            y.eval().wait()?;
            let pass = coracle::autograd::Backward::weighted(&[(
                &y,
                &Array::random(y.shape(), 3).on(on)?,
            )])?;
            // The pass that can be differentiated again goes through the definition.
            Ok(if on == device { pass } else { pass.create_graph() }.grad(&[&x])?.remove(0))
        };
        let (got, before) = (pulled(device)?, device.stats().dispatches);
        got.eval().wait()?;
        // Cross-entropy takes one more for the gradient of each row's loss.
        assert!(device.stats().dispatches - before <= 1 + u64::from(number == 3), "{number}");
        Array::read(&pulled(&Setup::CpuUnfused.shared())?)?.assert_is(&got, 1e-5, number);
    }
    Ok(())
}

/// The bytes that a loss holds for its gradient, once it is computed.
fn saved_by(device: &Device, loss: impl FnOnce() -> Result<Tensor>) -> Result<(u64, Tensor)> {
    let (before, loss) = (device.stats().in_use, loss()?);
    loss.eval().wait()?;
    Ok((device.stats().in_use - before, loss))
}

fn layers_save_16_bit_activations() -> Outcome {
    fn weight(x: &Tensor) -> Result<Tensor> {
        Array::random(&[256], 2).on(x.device())?.with_grad()
    }
    let all: [Work; 6] = [
        Tensor::silu,
        Tensor::gelu,
        |x| x.layer_norm(256, Some(&weight(x)?), None, 1e-5),
        |x| x.group_norm(4, Some(&weight(x)?), None, 1e-5),
        |x| Ok(x.batch_norm_train(Some(&weight(x)?), None, 1e-5)?.0),
        |x| x.cross_entropy(&classes(x)?),
    ];
    let (device, values) = (open(Setup::Cpu.options()), Array::random(&[256, 256], 1));
    for (number, work) in all.into_iter().enumerate() {
        let [narrow, wide] =
            [DType::BF16, DType::F32].map(|dtype| values.tensor(dtype, &device)?.with_grad());
        let (narrow, wide) = (narrow?, wide?);
        let loss_of = |x: &Tensor| {
            let y = work(&x.neg()?)?.to_dtype(DType::F32)?.flatten(0, -1)?;
            y.narrow(0, 0, y.numel().min(100))?.sum((), false)
        };
        let (saved, loss) = saved_by(&device, || autocast(DType::BF16, || loss_of(&narrow)))?;
        assert!(saved <= (2 * 256 + 64) * 256, "{number} saves {saved} bytes");
        let wanted = Array::read(&grad(&loss_of(&wide)?, &[&wide])?[0])?;
        assert_eq!(
            wanted.mismatch(&Array::read(&grad(&loss, &[&narrow])?[0])?, 1e-7, 1.0 / 128.0),
            None,
            "{number}"
        );
    }
    Ok(())
}

fn a_language_model_saves_about_half_in_16_bits() -> Outcome {
    let (mut tiny, device) = (Tiny::large(), open(Setup::Cpu.options()));
    tiny.config["max_position_embeddings"] = 1024.into();
    let tuning = Finetuning::lora(&load(&tiny, &device)?, 4)?;
    eval(&tuning.state_dict().values().collect::<Vec<_>>()).wait()?;
    let tokens = Tensor::from_vec((0..256).collect::<Vec<i32>>(), [2, 128], &device)?;
    let saved = |dtype| {
        Result::<_>::Ok(saved_by(&device, || autocast(dtype, || tuning.loss(&tokens, &tokens)))?.0)
    };
    let (narrow, wide) = (saved(DType::BF16)?, saved(DType::F32)?);
    // The stream between the blocks stays f32.
    assert!(narrow < wide * 6 / 10, "{narrow} and {wide}");
    Ok(())
}

fn an_optimizer_updates_many_parameters_at_once() -> Outcome {
    const COUNT: usize = 60;
    let train = |device: &Device, clips: bool| -> Outcome<(Tensor, u64)> {
        let values = |seed: usize| {
            (0..COUNT)
                .map(move |at| Array::random(&[1 + at * at % 1500], (seed + at) as u64).on(device))
        };
        let parameters =
            values(0).map(|it| Parameter::new(it?.neg()?)).collect::<Result<Vec<_>>>()?;
        let mut optimizer = Optimizer::new(parameters[10..].to_vec(), AdamW::new(0.1))?;
        optimizer.add_group(parameters[..10].to_vec(), Sgd::new(0.1).momentum(0.9))?;
        let mut dispatches = 0;
        for step in 1..4 {
            parameters
                .iter()
                .zip(values(100 * step))
                .try_for_each(|(it, grad)| it.set_grad(Some(&grad?)))?;
            clips.then(|| clip_grad_norm(&parameters, 1.0)?.eval().wait()).transpose()?;
            let before = device.stats().dispatches;
            optimizer.step_and_zero_grad().wait()?;
            dispatches = device.stats().dispatches - before;
        }
        let targets = values(7).collect::<Result<Vec<_>>>()?;
        let backward = |_: &[Tensor]| {
            let each = parameters
                .iter()
                .zip(&targets)
                .map(|(it, target)| it.tensor().mse_loss(target, Reduction::Sum));
            Tensor::stack(&each.collect::<Result<Vec<_>>>()?, 0)?
                .sum((), false)?
                .backward()
                .map(|()| Vec::new())
        };
        compile(backward).with_state(&parameters).step(&mut optimizer, &[]).wait()?;
        Ok((
            Tensor::cat(&parameters.iter().map(|it| it.tensor().detach()).collect::<Vec<_>>(), 0)?,
            dispatches,
        ))
    };
    let gpu = open(Setup::GpuHardware.options().webgpu_default_limits(false));
    for clips in [false, true] {
        let (got, dispatches) = train(&gpu, clips)?;
        Array::read(&train(&Setup::Cpu.shared(), clips)?.0)?.assert_is(&got, 1e-5, clips);
        // Adam binds four buffers for a parameter. Lavapipe allows 48 in a dispatch, or 32 if it is old, and Metal 24.
        let most = match gpu.wgpu().unwrap().0.limits().max_storage_buffers_per_shader_stage {
            48.. => 6,
            32.. => 8,
            _ => 11,
        };
        assert!(dispatches <= most * (1 + u64::from(clips)), "{dispatches}");
    }
    Ok(())
}
