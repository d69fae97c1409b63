//! Modules, freezing, and the optimizer's costs.

use coracle::{
    DType, Device, Tensor,
    nn::*,
    optim::{Adam, AdamW, Optimizer, Sgd, clip_grad_value},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], names_follow_the_fields);
    suite.add(&[], initialisers_have_pytorchs_bounds);
    suite.add(&[], a_frozen_parameter_is_left_alone);
    suite.add(&[], bad_settings_are_refused);
    for setup in [Setup::Cpu, Setup::GpuHardware] {
        let name = format!("modules::a_step_is_one_dispatch_in_place::{}", setup.name());
        suite.add_named(name, setup.needs(), move || a_step_is_one_dispatch_in_place(setup));
    }
    suite.add_on(Setup::FUSED, a_bad_token_spoils_no_running_mean);
    suite.add_on(Setup::FUSED, a_bad_label_changes_no_parameter);
}

#[derive(Module)]
struct Named<M> {
    r#in: M,
    #[module(name = "ln_f")]
    norm: Option<BatchNorm>,
    list: Vec<Dropout>,
    #[module(skip)]
    _hidden: Parameter,
}

fn names_follow_the_fields() -> Outcome {
    let (device, ones) = (Device::cpu(), Tensor::ones(64, DType::F32, &Device::cpu())?);
    let model = Named {
        r#in: Linear::new(2, 3, &device)?.without_bias(),
        norm: Some(BatchNorm::new(3, &device)?),
        list: vec![Dropout::new(1.0)],
        _hidden: Parameter::new(ones.clone())?,
    };
    let names: Vec<_> = model.named_parameters().into_iter().map(|(name, _)| name).collect();
    assert_eq!(names, ["in.weight", "ln_f.weight", "ln_f.bias"]);
    assert_eq!(model.named_buffers()[0].0, "ln_f.running_mean");
    let kept = || model.list[0].forward(&ones)?.sum((), false)?.item::<f32>().wait();
    assert_eq!((kept()?, model.eval(), kept()?, model.train(), kept()?), (0.0, (), 64.0, (), 0.0));

    let mut state = model.state_dict();
    state.insert("ln_f.bias".into(), ones.clone());
    assert_refused(model.load_state_dict(&state), &["ln_f.bias", "[64]", "[3]"]);
    state.remove("in.weight");
    assert_refused(model.load_state_dict(&state), &["lacks", "in.weight"]);
    Ok(())
}

fn initialisers_have_pytorchs_bounds() -> Outcome {
    let (device, options) = (open(Setup::Cpu.options()), coracle::ConvOptions::default().groups(2));
    for (parameter, bound) in [
        (Linear::new(100, 500, &device)?.bias.unwrap(), 0.1),
        (Conv2d::new(8, 64, 5, &options, &device)?.weight, 0.1),
        (ConvTranspose2d::new(64, 8, 5, &options, &device)?.weight, 0.1),
        (MultiheadAttention::new(150, 3, &device)?.in_proj_weight, 0.1),
        (Lstm::new(7, 25, &LstmOptions::default(), &device)?.parameters().remove(0), 0.2),
    ] {
        let largest = parameter.tensor().abs()?.amax((), false)?.item::<f32>().wait()?;
        assert!(largest <= bound && largest > 0.98 * bound, "{parameter:?}: {largest}");
    }
    // It has 100 inputs and 700 outputs.
    let shape = [175, 25, 2, 2];
    for (weight, std) in [
        (init::kaiming_uniform(&shape, 2.0, &device)?, 0.2),
        (init::kaiming_normal(&shape, 2.0, &device)?, 0.2),
        (init::xavier_uniform(&shape, 2.0, &device)?, 0.1),
        (init::xavier_normal(&shape, 2.0, &device)?, 0.1),
    ] {
        assert!((weight.std((), 0.0, false)?.item::<f32>().wait()? / std - 1.0).abs() < 0.02);
    }
    Ok(())
}

fn a_frozen_parameter_is_left_alone() -> Outcome {
    let (layer, x) =
        (Linear::new(2, 1, &Device::cpu())?, Tensor::ones(2, DType::F32, &Device::cpu())?);
    let (bias, weight) = (layer.bias.clone().unwrap(), Array::read(&layer.weight.tensor())?);
    let before = Array::read(&bias.tensor())?;
    layer.weight.set_requires_grad(false);
    let mut optimizer = Optimizer::new(layer.parameters(), Sgd::new(1.0))?;
    layer.forward(&x)?.backward()?;
    clip_grad_value(&layer.parameters(), 0.25)?;
    optimizer.step().wait()?;
    assert!(layer.weight.grad().is_none());
    weight.assert_is(&layer.weight.tensor(), 0.0, "weight");
    before.map(|it| it - 0.25).assert_is(&bias.tensor(), 1e-7, "bias");
    Ok(())
}

fn bad_settings_are_refused() -> Outcome {
    let parameters = Linear::new(2, 1, &Device::cpu())?.parameters();
    assert_refused(Optimizer::new(parameters.clone(), Sgd::new(f64::NAN)), &["learning rate"]);
    assert_refused(Optimizer::new(parameters.clone(), Adam::new(1.0).betas(0.9, 1.0)), &["betas"]);
    assert_refused(
        Optimizer::new([parameters.clone(), parameters].concat(), Sgd::new(1.0)),
        &["twice"],
    );
    Ok(())
}

fn a_step_is_one_dispatch_in_place(setup: Setup) -> Outcome {
    const COUNT: usize = 1 << 16;
    let device = open(setup.options());
    let parameter = Parameter::new(Tensor::ones(COUNT, DType::F32, &device)?)?;
    parameter.tensor().square()?.sum((), false)?.backward()?;
    let mut optimizer = Optimizer::new([parameter.clone()], AdamW::new(0.1))?;
    optimizer.step().wait()?;
    let before = device.stats();
    optimizer.step().wait()?;
    let after = device.stats();
    assert_eq!(
        (after.dispatches - before.dispatches, after.buffers_created),
        (1, before.buffers_created)
    );

    // A value that is held is not overwritten.
    let (held, values) = (parameter.tensor(), Array::read(&parameter.tensor())?);
    optimizer.step().wait()?;
    values.assert_is(&held, 0.0, "held");
    values.map(|it| it * 0.999 - 0.1).assert_is(&parameter.tensor(), 1e-5, "updated");
    Ok(())
}

fn a_bad_label_changes_no_parameter(device: &Device) -> Outcome {
    let (layer, x) = (Linear::new(2, 3, device)?, Array::random(&[2, 2], 1).on(device)?);
    let mut optimizer = Optimizer::new(layer.parameters(), AdamW::new(0.1))?;
    let mut step = |shift: i32| {
        optimizer.zero_grad();
        layer.forward(&x)?.cross_entropy(&(Tensor::arange(2, device)? + shift))?.backward()?;
        optimizer.step().wait()
    };
    step(0)?;
    let before = Array::read(&layer.weight.tensor())?;
    assert_refused(step(2), &["index 3", "size 3"]);
    before.assert_is(&layer.weight.tensor(), 0.0, "weight");
    Ok(step(1)?)
}

fn a_bad_token_spoils_no_running_mean(device: &Device) -> Outcome {
    let (embedding, norm) = (Embedding::new(4, 3, device)?, BatchNorm::new(3, device)?);
    let run = |shift: i32| {
        norm.forward(&embedding.forward(&(Tensor::arange(3, device)? + shift))?)?.eval().wait()
    };
    run(0)?;
    let before = Array::read(&norm.running_mean.tensor())?;
    assert_refused(run(2), &["index 4"]);
    before.assert_is(&norm.running_mean.tensor(), 0.0, "mean");
    run(1)?;
    assert_ne!(Array::read(&norm.running_mean.tensor())?, before);
    Ok(())
}
