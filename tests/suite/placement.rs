//! Several devices in one process.

use std::sync::Mutex;

use coracle::{
    BlockFormat, ByteSize, Checkpoint, DType, Device, DeviceChoice, Reduction, Result, Tensor,
    autograd::{Backward, grad},
    log_placement,
    nn::{Layer, Linear, Module},
    optim::{AdamW, GradScaler, Optimizer, clip_grad_norm},
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};

use crate::{
    memory::assert_close,
    models::{check_logits, greedy, load, steps, tokens_of},
    paging::assert_kept_its_budget,
};

pub fn register(suite: &mut Suite) {
    let pair = [Setup::Cpu, Setup::GpuSoftware];
    suite.add_on(&pair, any_tensor_crosses_both_ways);
    suite.add_on(&pair, gradients_flow_back);
    suite.add_on(&pair, a_bad_index_on_one_device_harms_no_other_work);
    suite.add_on(&pair, a_network_on_two_devices_trains_as_on_one);
    suite.add_on(&pair, a_split_model_gives_the_same_logits);
    suite.add_on_both(a_tensor_crosses_within_both_budgets);
    suite.add(&[Need::Gpu], mixing_devices_is_an_error_that_names_both);
    suite.add(&[Need::Gpu], the_cpu_computes_what_does_not_fit);
    suite.add(&[], a_long_chain_of_copies_needs_no_stack);
    suite.add(&[], the_log_has_each_op_with_its_device);
}

fn other_cpu() -> Device {
    open(Setup::Cpu.options())
}

fn any_tensor_crosses_both_ways(device: &Device) -> Outcome {
    let (values, cpu) = (Array::random(&[5, 7], 1).map(|it| (it * 4.0).abs().round()), other_cpu());
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I32, DType::U8] {
        let given = values.strided(dtype, &cpu)?;
        let computed = given.add(&given)?.to(device)?.sub(given.to(device)?)?;
        assert!(computed.device() == device && computed.dtype() == dtype);
        values.assert_is(&computed.to(&cpu)?, 0.0, dtype);
        assert_eq!(given.narrow(0, 0, 0)?.to(device)?.shape(), [0, 7]);
    }
    assert_eq!(
        Tensor::arange(3, device)?.gt(0)?.to(&cpu)?.to_vec::<bool>().wait()?,
        [false, true, true]
    );
    let blocks = Array::random(&[3, 32], 2).on(&cpu)?.quantize(BlockFormat::Q8_0).wait()?;
    assert_eq!(blocks.to(device)?.to_bytes().wait()?, blocks.to_bytes().wait()?);
    Ok(())
}

fn gradients_flow_back(device: &Device) -> Outcome {
    let x = Tensor::from_slice(&[3f32], (), &other_cpu())?.with_grad()?;
    let cube = || x.square()?.to(device)?.mul(x.to(device)?);
    cube()?.backward()?;
    let slope = x.grad().ok_or("it has no gradient")?;
    assert!(slope.device() == x.device() && slope.item::<f32>().wait()? == 27.0);
    let slope = Backward::of(&cube()?)?.create_graph().grad(&[&x])?;
    assert_eq!(grad(&slope[0], &[&x])?[0].item::<f32>().wait()?, 18.0);
    Ok(())
}

fn a_bad_index_on_one_device_harms_no_other_work(device: &Device) -> Outcome {
    let cpu = other_cpu();
    let table = Tensor::arange(4, device)?.mul(1.0)?;
    let wrong = table.index_select(0, &Tensor::arange(2, device)?.mul(9)?)?.to(&cpu)?;
    let weight = Tensor::ones(2, DType::F32, &cpu)?.with_grad()?;
    wrong.mul(&weight)?.sum((), false)?.backward()?;
    assert_eq!(table.to(&cpu)?.sum((), false)?.item::<f32>().wait()?, 6.0);
    assert_refused(wrong.to_vec::<f32>().wait(), &["index 9"]);
    assert_refused(weight.grad().ok_or("it has no gradient")?.eval().wait(), &["index 9"]);
    Ok(())
}

fn a_network_on_two_devices_trains_as_on_one(device: &Device) -> Outcome {
    let losses = |devices: [&Device; 2]| -> Result<Vec<f32>> {
        let start = |device: &Device| {
            device.manual_seed(1);
            Linear::new(6, 6, device)
        };
        let layers = [start(devices[0])?, start(devices[1])?];
        let mut optimizer = Optimizer::new(layers.parameters(), AdamW::new(0.05))?;
        let (x, mut scaler, mut losses) =
            (Array::random(&[8, 6], 1).on(devices[0])?, GradScaler::default(), Vec::new());
        for _ in 0..4 {
            for part in x.chunk(2, 0)? {
                let y = layers[1].forward(&layers[0].forward(&part)?.tanh()?.to(devices[1])?)?;
                let loss = y.to(devices[0])?.mse_loss(&part, Reduction::Mean)?;
                scaler.scale(&loss)?.backward()?;
                losses.push(loss.item().wait()?);
                // No graph is left waiting on either device.
                assert!(layers.parameters().iter().all(|it| it.grad().is_some()));
                assert!(layers[1].weight.grad().is_some_and(|it| it.resident_bytes() > 0));
            }
            scaler.unscale(&optimizer)?;
            clip_grad_norm(&layers.parameters(), 0.1)?;
            assert!(scaler.step(&mut optimizer).wait()?);
            optimizer.zero_grad();
            let saved = Checkpoint::of_training(&layers, &optimizer)?.to_bytes().wait()?;
            Checkpoint::open(std::sync::Arc::new(saved), devices[0])
                .wait()?
                .resume(&layers, &mut optimizer)?;
        }
        Ok(losses)
    };
    let cpu = other_cpu();
    assert_close(
        &losses([&cpu, &open(coracle::DeviceOptions::new(device.info().id))])?,
        &losses([&cpu, &cpu])?,
    );
    Ok(())
}

fn a_split_model_gives_the_same_logits(device: &Device) -> Outcome {
    for name in ["llama3", "gpt2"] {
        let (tiny, budget) = (Tiny::named(name), ByteSize::mib(64));
        let devices = [DeviceChoice::Cpu, device.info().id].map(|it| open(budgeted(it, budget)));
        let model = load(&tiny, &devices[1])?.split(&devices, 256)?;
        assert!(
            model.block_devices() == devices && *model.device() == devices[0],
            "{:?}",
            model.block_devices()
        );
        check_logits(&tiny, &model)?;
    }
    Ok(())
}

fn a_tensor_crosses_within_both_budgets(choice: DeviceChoice) -> Outcome {
    let [from, to] = [choice, DeviceChoice::Cpu].map(|it| open(budgeted(it, ByteSize::mib(4))));
    let there = Tensor::arange(3 << 20, &from)?.add(1)?.to(&to)?.add(2)?;
    let back = there.to(&from)?.sub(3)?.eq(Tensor::arange(3 << 20, &from)?)?;
    assert!(back.all((), false)?.item::<bool>().wait()?);
    [&from, &to].into_iter().for_each(assert_kept_its_budget);
    assert!(to.stats().host.peak <= 1 << 20, "{:?}", to.stats());
    Ok(())
}

fn mixing_devices_is_an_error_that_names_both() -> Outcome {
    let [a, b] =
        [Device::cpu(), Setup::GpuSoftware.shared()].map(|it| Array::random(&[2, 2], 1).on(&it));
    let (a, b) = (a?, b?);
    let places = Tensor::from_slice(&[0, 1], 2, b.device())?;
    for outcome in [
        a.add(&b),
        a.matmul(&b),
        Tensor::cat(&[&a, &b], 0),
        a.index_select(0, &places),
        a.cross_entropy(&places),
        a.gt(0)?.where_cond(&b, 0),
    ] {
        assert_refused(outcome, &["cpu", "gpu:0", "`to`"]);
    }
    Ok(())
}

fn the_cpu_computes_what_does_not_fit() -> Outcome {
    let tiny = Tiny::large();
    let wanted = tokens_of(&steps(&mut greedy(&load(&tiny, &other_cpu())?), &[1, 2, 3], 6)?);
    let mut layouts = Vec::new();
    for share in [0.8, 1.1, 2.0] {
        let budget = ByteSize((tiny.weight_bytes() as f64 * share) as u64);
        let devices = [open(budgeted(DeviceChoice::Gpu(0), budget)), other_cpu()];
        let model = load(&tiny, &devices[0])?.split(&devices, 256)?;
        assert_eq!(tokens_of(&steps(&mut greedy(&model), &[1, 2, 3], 6)?), wanted);
        assert_kept_its_budget(&devices[0]);
        assert_eq!(devices[0].stats().paged_in, 0, "{share}");
        layouts.push(model.block_devices().iter().filter(|&it| *it == devices[0]).count());
    }
    assert!(layouts.is_sorted() && layouts[0] < 2 && layouts[2] == 2, "{layouts:?}");
    Ok(())
}

fn a_long_chain_of_copies_needs_no_stack() -> Outcome {
    let devices = [other_cpu(), other_cpu()];
    let chain = |hops: usize| {
        (1..=hops)
            .try_fold(Tensor::arange(1, &devices[0])?, |x, hop| x.add(1)?.to(&devices[hop % 2]))
    };
    drop(chain(100_000)?);
    assert_eq!(chain(5_000)?.item::<i32>().wait()?, 5_000);
    Ok(())
}

fn the_log_has_each_op_with_its_device() -> Outcome {
    static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
    let x = Tensor::zeros([1, 977], DType::F32, &other_cpu())?;
    // Other tests run beside this one.
    log_placement(Some(|line| {
        LINES.lock().unwrap().extend(line.contains("[1, 977]").then(|| line.into()))
    }));
    let moved = x.exp()?.to(&Device::cpu())?;
    log_placement(None);
    drop(moved.sin()?);
    assert_eq!(
        *LINES.lock().unwrap(),
        ["exp -> f32 [1, 977] on cpu", "to -> f32 [1, 977] on cpu, from cpu"]
    );
    Ok(())
}
