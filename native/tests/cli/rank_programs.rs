//! What this binary does when `ranks.rs` starts it under mpirun. Each program checks itself.

use std::{
    path::Path,
    process::ExitCode,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::{Duration, Instant},
};

use coracle::{
    ByteSize, CustomOp, DType, Device, DeviceChoice, Reduction, Result, Tensor,
    data::{DataLoader, TensorDataset},
    nn::{BatchNorm, Layer, Linear, Module},
    optim::{AdamW, Optimizer, Rule, Sgd, clip_grad_norm},
};
use coracle_native::{
    Wait,
    distributed::{self, DataParallel, ParallelOptions, ReduceOp, World},
};
use coracle_tests::{
    array::Array,
    harness::{Outcome, assert_refused},
};

pub const VARIABLE: &str = "CORACLE_TEST_RANK_PROGRAM";

pub fn main(name: &str) -> ExitCode {
    let outcome = distributed::run(|world| match name {
        "collectives" => collectives(world),
        "cpu" => training(world, DeviceChoice::Cpu),
        "gpu" => training(world, DeviceChoice::BestGpu),
        "buffers" => buffers_and_random_streams(world),
        "overlap" => overlap(world),
        "different" => different_models(world),
        "places" => places(world),
        "error" if world.rank() == 1 => Err("rank 1 gives up".into()),
        "panic" if world.rank() == 1 => panic!("rank 1 gives up"),
        _ => Err(format!("rank 1 took part: {}", world.any(true)).into()),
    });
    outcome
        .inspect_err(|error| eprintln!("{error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn collectives(world: &World) -> Outcome {
    let (rank, size, cpu) = (world.rank() as i32, world.size() as i32, Device::cpu());
    assert_eq!((world.local_rank(), world.local_size()), (world.rank(), world.size()));
    let values = |it: Tensor| it.to_dtype(DType::F32)?.to_vec::<f32>().wait();
    let expected =
        |each: &dyn Fn(i32) -> i32, count| (0..count).map(|at| each(at) as f32).collect::<Vec<_>>();
    let ranks_sum = size * (size - 1) / 2;
    for dtype in [DType::F32, DType::F16, DType::BF16, DType::I32, DType::U32, DType::U8] {
        let own =
            Tensor::arange(2 * world.size(), &cpu)?.add(rank)?.to_dtype(dtype)?.reshape([-1, 2])?;
        let reduced = |op| world.all_reduce(&own, op);
        assert_eq!(reduced(ReduceOp::Sum)?.dtype(), dtype);
        assert_eq!(
            values(reduced(ReduceOp::Sum)?)?,
            expected(&|at| at * size + ranks_sum, 2 * size)
        );
        assert_eq!(values(reduced(ReduceOp::Max)?)?, expected(&|at| at + size - 1, 2 * size));
        assert_eq!(values(reduced(ReduceOp::Min)?)?, expected(&|at| at, 2 * size));
        assert_eq!(
            values(world.broadcast(&own, world.size() - 1)?)?,
            expected(&|at| at + size - 1, 2 * size)
        );
        let part = world.reduce_scatter(&own, ReduceOp::Sum)?;
        assert_eq!(values(part)?, expected(&|at| (2 * rank + at) * size + ranks_sum, 2));
        // Rank r gives r rows.
        let gathered = world.all_gather(&own.narrow(0, 0, world.rank())?)?;
        assert_eq!(gathered.shape(), [ranks_sum as usize, 2]);
        let wanted: Vec<_> =
            (0..size).flat_map(|rank| expected(&|at| at + rank, 2 * rank)).collect();
        assert_eq!(values(gathered)?, wanted);
    }
    let own = Tensor::from_slice(&[rank as f32], (), &cpu)?;
    assert_eq!(values(world.all_reduce(&own, ReduceOp::Mean)?)?, [ranks_sum as f32 / size as f32]);
    assert_eq!(values(world.all_gather(&own)?)?, expected(&|at| at, size));
    assert!(world.any(rank == size - 1) && !world.any(false));
    assert_refused(world.all_reduce(&own.to_dtype(DType::I32)?, ReduceOp::Mean), &["floats"]);
    assert_refused(world.broadcast(&own, world.size()), &["no rank"]);
    if size > 1 {
        assert_refused(world.reduce_scatter(&own.expand(7)?, ReduceOp::Sum), &["cannot share"]);
        assert_refused(
            world.all_reduce(&own.expand(rank + 1)?, ReduceOp::Sum),
            &["f32 [1]", "rank 1", "f32 [2]"],
        );
    }
    world.barrier();
    Ok(())
}

fn places(world: &World) -> Outcome {
    let count = Device::list().wait().len() - 1;
    let opened = |choice| Device::open(world.options(choice)).wait().map(|it| it.info().id);
    assert!(count > 1, "it needs two adapters");
    assert_eq!(opened(DeviceChoice::BestGpu)?, DeviceChoice::Gpu(world.rank() % count));
    assert_eq!(opened(DeviceChoice::Gpu(0))?, DeviceChoice::Gpu(0));
    Ok(())
}

const WIDTH: usize = 512;

#[derive(Module)]
struct Network {
    layers: [Linear; 3],
    frozen: Linear,
    /// Only a batch with the first example goes through it.
    rare: Linear,
    unused: Linear,
}

impl Network {
    fn new(seed: usize, device: &Device) -> Result<Self> {
        device.manual_seed(seed as u64);
        let linear = |inputs, outputs| Linear::new(inputs, outputs, device);
        let layers = [linear(8, WIDTH)?, linear(WIDTH, WIDTH)?, linear(WIDTH, 8)?];
        let network =
            Self { layers, frozen: linear(8, 8)?, rare: linear(8, 8)?, unused: linear(8, 8)? };
        network.frozen.requires_grad_(false);
        Ok(network)
    }

    fn loss(&self, [x, numbers]: &[Tensor; 2]) -> Result<Tensor> {
        let mut y = self
            .layers
            .iter()
            .try_fold(self.frozen.forward(x)?, |x, layer| layer.forward(&x)?.tanh())?;
        if numbers.to_vec::<i32>().wait()?.contains(&0) {
            y = y.add(self.rare.forward(x)?.mul(numbers.eq(0)?.unsqueeze(1)?)?)?;
        }
        y.mse_loss(x, Reduction::Mean)
    }

    fn weights(&self) -> Result<Tensor> {
        let flat = self.state_dict().into_values().map(|it| it.to(&Device::cpu())?.flatten(0, -1));
        Tensor::cat(&flat.collect::<Result<Vec<_>>>()?, 0)
    }
}

/// Batches of 16, 16 and 2, so that the third of three ranks gets nothing of the last.
fn loader(device: &Device) -> Result<DataLoader<TensorDataset<2>>> {
    let columns = [Array::random(&[34, 8], 1).on(device)?, Tensor::arange(34, device)?];
    Ok(DataLoader::new(TensorDataset::new(columns.each_ref()).wait()?, 16)?.shuffle(3))
}

fn clip(optimizer: &Optimizer) -> Result<bool> {
    clip_grad_norm(&optimizer.parameters(), 0.5).map(|_| true)
}

/// The losses and the weights of a plain optimizer, on whole batches.
fn alone(rule: Rule) -> Result<(Vec<f64>, Array)> {
    let cpu = Device::cpu();
    let (network, mut losses) = (Network::new(0, &cpu)?, Vec::new());
    let mut optimizer = Optimizer::new(network.parameters(), rule)?;
    for batch in loader(&cpu)?.epoch(0).chain(loader(&cpu)?.epoch(1)) {
        let loss = network.loss(&batch?)?;
        loss.backward()?;
        clip(&optimizer)?;
        optimizer.step_and_zero_grad().wait()?;
        losses.push(loss.item::<f32>().wait()?.into());
    }
    Ok((losses, Array::read(&network.weights()?)?))
}

fn training(world: &World, choice: DeviceChoice) -> Outcome {
    let device = Device::open(world.options(choice).gpu_memory(ByteSize::mib(3))).wait()?;
    let small = ParallelOptions::default().bucket_size(ByteSize(20_000));
    let (adam, sgd): (Rule, Rule) =
        (AdamW::new(1e-3).eps(1e-6).into(), Sgd::new(0.05).momentum(0.9).weight_decay(0.1).into());
    let cases = [
        (adam, ParallelOptions::default(), 1, 1e-4),
        (adam, small.shard_state(true), 2, 1e-4),
        (sgd, small.gradient_dtype(DType::F16), 1, 1e-4),
        // It has 8 bits.
        (sgd, small.gradient_dtype(DType::BF16).shard_state(true), 1, 1e-3),
    ];
    for (case, (rule, options, parts, tolerance)) in cases.into_iter().enumerate() {
        let network = Network::new(world.rank(), &device)?;
        let optimizer = Optimizer::new(network.parameters(), rule)?;
        let mut optimizer = DataParallel::new(world, &network, optimizer, options)?;
        let (loader, mut losses) =
            (loader(&device)?.shard(world.rank(), world.size())?, Vec::new());
        for batch in loader.epoch(0).chain(loader.epoch(1)) {
            let ([x, numbers], mut shares) = (batch?, Vec::new());
            let count = numbers.numel();
            for (x, numbers) in x.chunk(parts, 0)?.into_iter().zip(numbers.chunk(parts, 0)?) {
                let weight = numbers.numel() as f64 / count as f64;
                shares.push(network.loss(&[x, numbers])?.mul(weight)?);
                shares[shares.len() - 1].backward()?;
            }
            optimizer.step_if(count, clip)?;
            let own = shares.iter().map(|it| it.item::<f32>().wait()).sum::<Result<f32>>()?;
            losses.push(world.mean(own.into(), count));
        }
        let (wanted_losses, wanted) = alone(rule)?;
        crate::finetune::assert_within(tolerance, &losses, &wanted_losses);
        let weights = network.weights()?;
        assert_eq!(wanted.mismatch(&Array::read(&weights)?, tolerance, 0.0), None, "case {case}");
        assert!(
            world.broadcast(&weights, 0)?.to_bytes().wait()? == weights.to_bytes().wait()?,
            "case {case}"
        );

        let (traffic, state) = (optimizer.traffic(), optimizer.optimizer().state());
        let used: usize = network.layers.state_dict().values().map(Tensor::numel).sum();
        let bytes = (used * if case < 2 { 4 } else { 2 }) as u64;
        assert!((bytes..=bytes + 72 * 4).contains(&traffic.reduced), "{traffic:?}");
        assert_eq!(traffic.buckets, if case == 0 { 1 } else { 3 }, "case {case}");
        // The three layers and the rare one have state, on every rank or on one.
        let held = state.parameters.iter().filter(|it| !it.tensors.is_empty()).count();
        let holders = if case % 2 == 1 { 1 } else { world.size() };
        assert_eq!(
            (world.mean(held as f64, 1) * world.size() as f64).round(),
            (8 * holders) as f64
        );
    }
    let stats = device.stats();
    assert!(
        choice == DeviceChoice::Cpu || (stats.paged_in > 0 && stats.peak <= 3 << 20),
        "{stats:?}"
    );
    Ok(())
}

fn buffers_and_random_streams(world: &World) -> Outcome {
    let cpu = Device::cpu();
    let [norm, first] = [BatchNorm::new(3, &cpu)?, BatchNorm::new(3, &cpu)?];
    let optimizer = Optimizer::new(norm.parameters(), Sgd::new(0.1))?;
    let mut optimizer = DataParallel::new(world, &norm, optimizer, ParallelOptions::default())?;
    let batch = |rank: usize| Array::random(&[4, 3], rank as u64).on(&cpu);
    norm.forward(&batch(world.rank())?)?.exp()?.mean((), false)?.backward()?;
    optimizer.step(4)?;
    first.forward(&batch(0)?)?;
    for ((name, got), (_, wanted)) in norm.named_buffers().into_iter().zip(first.named_buffers()) {
        Array::read(&wanted.tensor())?.assert_is(&got.tensor(), 0.0, name);
    }
    let drawn = world.all_gather(&Tensor::rand(1, &cpu)?)?.to_vec::<f32>().wait()?;
    assert_ne!(drawn[0], drawn[1]);

    norm.parameters()[0].set_requires_grad(world.rank() == 0);
    assert_refused(optimizer.step(4), &["frozen on some ranks"]);
    Ok(())
}

/// Rank 1 holds its first bucket back until the backward pass of rank 0 has reached the second.
fn overlap(world: &World) -> Outcome {
    static BEFORE: AtomicU64 = AtomicU64::new(0);
    let (device, rank, sign) = (Device::cpu(), world.rank(), Path::new("reached"));
    let copy = CustomOp::new("copy", "").input("x", DType::F32, 1);
    let spy = copy.clone().cpu(move |item, result: &mut [f32]| {
        assert!(Device::cpu().stats().dispatches > BEFORE.load(Relaxed), "it is all one program");
        std::fs::write(sign, "").expect("the folder is writable");
        item.input(0).map(|it| result.copy_from_slice(it))
    });
    let copy = copy.cpu(move |item, result: &mut [f32]| {
        let started = Instant::now();
        while rank == 1 && !sign.exists() {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "rank 0 waits for the first bucket"
            );
            std::thread::sleep(Duration::from_millis(5));
        }
        item.input(0).map(|it| result.copy_from_slice(it))
    });
    let copy = copy.gradient(move |given| Ok(vec![Some(spy.apply(&[given.grad])?)]));

    let layers = [Linear::new(8, 8, &device)?, Linear::new(8, 8, &device)?];
    let optimizer = Optimizer::new(layers.parameters(), Sgd::new(0.1))?;
    let options = ParallelOptions::default().bucket_size(ByteSize(72 * 4));
    let mut optimizer = DataParallel::new(world, &layers, optimizer, options)?;
    let hidden = copy.apply(&[&layers[0].forward(&Array::random(&[2, 8], 1).on(&device)?)?])?;
    layers[1].forward(&hidden)?.square()?.mean((), false)?.backward()?;
    BEFORE.store(device.stats().dispatches, Relaxed);
    optimizer.step(2)?;
    assert!(optimizer.traffic().buckets == 2 && sign.exists());
    Ok(())
}

fn different_models(world: &World) -> Outcome {
    let layer = Linear::new(4, 4 + world.rank(), &Device::cpu())?;
    let optimizer = Optimizer::new(layer.parameters(), Sgd::new(0.1))?;
    let words = [
        "differ in their models or optimizers",
        "rank 0 has weight (f32 [4, 4])",
        "rank 1 has weight (f32 [5, 4])",
    ];
    assert_refused(DataParallel::new(world, &layer, optimizer, ParallelOptions::default()), &words);
    Ok(())
}
