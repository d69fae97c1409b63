//! Recurrent layers, transformer layers and the rarer optimizers, against PyTorch's losses.

use coracle::{
    AttentionOptions, BagMode, BagOptions, Checkpoint, DType, Device, Reduction, Result, Tensor,
    nn::{
        Activation, EmbeddingBag, Gru, InstanceNorm, Layer, Linear, Module, Parameter,
        RecurrentOptions, Rnn, TransformerDecoderLayer, TransformerEncoderLayer,
        TransformerOptions,
    },
    optim::{Adagrad, Lbfgs, LbfgsOptions, Muon, Optimizer, RmsProp, Rule},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Outcome, Suite, assert_refused},
    science::records,
};
use serde_json::{Value, json};

pub fn register(suite: &mut Suite) {
    for record in records("layer") {
        for &setup in Setup::BOTH {
            let name = format!(
                "layers::follows_pytorch::{}_{}::{}",
                record["layer"],
                record["recipe"],
                setup.name()
            );
            let record = record.clone();
            suite.add_named(name.replace('"', ""), setup.needs(), move || {
                follows_pytorch(&record, &setup.shared())
            });
        }
    }
    suite.add_on(Setup::BOTH, the_line_search_solves_rosenbrock);
    suite.add(&[], a_resumed_run_equals_an_unbroken_one);
}

fn rule(recipe: &str) -> Rule {
    match recipe {
        "rmsprop" => RmsProp::new(0.01).eps(1e-4).into(),
        "centered" => RmsProp::new(0.01)
            .alpha(0.9)
            .eps(1e-4)
            .weight_decay(0.1)
            .momentum(0.5)
            .centered(true)
            .into(),
        "adagrad" => {
            Adagrad::new(0.1).lr_decay(0.1).weight_decay(0.01).initial_accumulator_value(0.5).into()
        }
        _ => Muon::new(0.05).into(),
    }
}

fn follows_pytorch(record: &Value, device: &Device) -> Outcome {
    let noise = |name, shape: &[usize]| Array::named(name, shape).on(device);
    let (x, memory, state) =
        (noise("x", &[3, 5, 8])?, noise("memory", &[3, 4, 8])?, noise("state", &[4, 3, 6])?);
    let stacked = RecurrentOptions::default().num_layers(2).bidirectional(true).batch_first(true);
    let small = TransformerOptions::default().dim_feedforward(16).dropout(0.0);
    match record["layer"].as_str().unwrap() {
        "gru" => {
            train(record, &Gru::new(8, 6, &stacked, device)?, |it| Ok(it.run(&x, Some(&state))?.0))
        }
        "rnn" => train(record, &Rnn::new(8, 6, &stacked, device)?, |it| Ok(it.run(&x, None)?.1)),
        "relu_rnn" => {
            train(record, &Rnn::new(8, 6, &Default::default(), device)?.with_relu(), |it| {
                it.forward(&x)
            })
        }
        "encoder" => {
            train(record, &TransformerEncoderLayer::new(8, 2, &small, device)?, |it| it.forward(&x))
        }
        "decoder" => {
            let layer = TransformerDecoderLayer::new(
                8,
                2,
                &small.activation(Activation::Gelu).norm_first(true),
                device,
            )?;
            train(record, &layer, |it| {
                it.decode(&x, &memory, &AttentionOptions::causal(), &Default::default())
            })
        }
        "instance_norm" => train(record, &InstanceNorm::affine(5, device)?, |it| it.forward(&x)),
        "bag" => {
            let indices = x.select(0, 0)?.add(1)?.mul(5)?.to_dtype(DType::I32)?;
            let options = BagOptions::default().mode(BagMode::Max).padding_idx(3);
            train(record, &EmbeddingBag::new(10, 4, options, device)?, |it| it.forward(&indices))
        }
        _ => {
            train(record, &Linear::new(8, 12, device)?.without_bias(), |it| it.forward(&x)?.tanh())
        }
    }
}

fn train<M: Module>(record: &Value, module: &M, call: impl Fn(&M) -> Result<Tensor>) -> Outcome {
    assert_eq!(json!(module.state_dict().keys().collect::<Vec<_>>()), record["names"]);
    let noise = |name: &str, like: &Tensor| Array::named(name, like.shape()).on(like.device());
    for (name, parameter) in module.named_parameters() {
        parameter.set(&noise(&name, &parameter.tensor())?.div(2)?)?;
    }
    let closure = || {
        let output = call(module)?;
        let loss = output.mse_loss(&noise("target", &output)?, Reduction::Mean)?;
        loss.backward().map(|()| loss)
    };
    let recipe = record["recipe"].as_str().unwrap();
    let mut optimizer = Optimizer::new(module.parameters(), rule(recipe))?;
    let options = LbfgsOptions::default().lr(0.5).max_iter(2).max_eval(9).history_size(3);
    let mut quasi_newton = Lbfgs::new(module.parameters(), options)?;
    for want in record["losses"].as_array().unwrap() {
        let got = match recipe {
            "lbfgs" => quasi_newton.step(closure).wait()?,
            _ => closure()
                .and_then(|loss| optimizer.step_and_zero_grad().wait().and(loss.item().wait()))?,
        };
        // PyTorch's Muon iterates in bf16.
        let tolerance = if recipe == "muon" { 2e-3 } else { 2e-5 };
        assert!(
            (got - want.as_f64().unwrap()).abs() <= tolerance,
            "{got}, not {want} of {}",
            record["losses"]
        );
    }
    Ok(())
}

fn the_line_search_solves_rosenbrock(device: &Device) -> Outcome {
    let x = Parameter::new(Tensor::from_slice(&[-1.2f64, 1.0, -1.2, 1.0], 4, device)?)?;
    let options = LbfgsOptions::default().strong_wolfe(true).max_iter(100).tolerance_change(1e-20);
    let (mut optimizer, mut calls) = (Lbfgs::new([x.clone()], options)?, 0);
    let closure = || {
        calls += 1;
        let (first, second) = (x.tensor().slice(0, 0, 4, 2)?, x.tensor().slice(0, 1, 4, 2)?);
        let loss = second
            .sub(first.square()?)?
            .square()?
            .mul(100)?
            .add(first.sub(1)?.square()?)?
            .sum(0, false)?;
        loss.backward().map(|()| loss)
    };
    assert!((optimizer.step(closure).wait()? - 48.4).abs() < 1e-9);
    Array::from_fn(&[4], |_| 1.0).assert_is(&x.tensor(), 1e-7, "the minimum");
    assert!(calls < 70, "{calls}");
    assert_refused(optimizer.step(|| x.tensor().sum(0, false)).wait(), &["call backward"]);
    Ok(())
}

fn a_resumed_run_equals_an_unbroken_one() -> Outcome {
    let device = open(Setup::Cpu.options());
    let x = Array::random(&[5, 8], 1).on(&device)?;
    for recipe in ["rmsprop", "centered", "adagrad", "muon"] {
        let start = || {
            let layer = Linear::new(8, 3, &device)?.without_bias();
            Result::<_>::Ok((Optimizer::new(layer.parameters(), rule(recipe))?, layer))
        };
        let step = |(optimizer, layer): &mut (Optimizer, Linear)| {
            layer.forward(&x)?.sin()?.sum((), false)?.backward()?;
            optimizer.step_and_zero_grad().wait()?;
            Checkpoint::of_training(layer, optimizer)?.to_bytes().wait()
        };
        let (mut unbroken, mut resumed) = (start()?, start()?);
        let saved = step(&mut unbroken).and_then(|_| step(&mut unbroken))?;
        Checkpoint::open(std::sync::Arc::new(saved), &device)
            .wait()?
            .resume(&resumed.1, &mut resumed.0)?;
        assert!(step(&mut resumed)? == step(&mut unbroken)?, "{recipe}");
    }
    Ok(())
}
