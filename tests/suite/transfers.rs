//! The ways in which paged data crosses the bus, reading ahead, and the work that the host takes on.

use std::{
    borrow::Cow,
    fs,
    ops::Range,
    sync::{Arc, Mutex},
};

use coracle::{
    BoxFuture, ByteSize, ByteSource, DType, Device, DeviceChoice, DeviceOptions, Fault, Result,
    Stats, Tensor, Transfers, eval,
    nn::{Module, Parameter},
    optim::{AdamW, Optimizer},
};
use coracle_native::{MappedFile, SpillFile, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
    tiny::Tiny,
};

use crate::{
    faults::with_faults,
    memory::{Mlp, assert_close},
    models::{greedy, load, steps, tokens_of},
    paging::assert_kept_its_budget,
};

const WAYS: [Transfers; 5] = [
    Transfers::Staged,
    Transfers::Buffers,
    Transfers::FewPages,
    Transfers::OwnPages,
    Transfers::AnyPages,
];

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], the_processor_copies_no_weight_in_a_warm_step);
    suite.add(&[Need::Gpu], the_host_updates_what_lies_with_it);
    suite.add(&[Need::Gpu], what_is_kept_stays_within_the_hosts_budget_and_makes_way);
    suite.add(&[Need::Gpu], a_file_that_changes_under_the_gpu_is_an_error);
    suite.add(&[Need::Gpu], a_loss_at_any_submit_gives_no_wrong_number);
    suite.add(&[Need::Gpu], the_host_adds_up_a_gradient_of_odd_size);
    suite.add_on_both(reads_are_announced_ahead);
}

fn options(way: Transfers, mib: u64) -> DeviceOptions {
    budgeted(DeviceChoice::Gpu(0), ByteSize::mib(mib)).transfers(way)
}

/// The bytes that the processor copied between two counts.
fn copied(before: &Stats, after: &Stats) -> u64 {
    let all = |it: &Stats| it.uploaded + it.downloaded - it.direct;
    all(after) - all(before)
}

/// Other back ends import no pages.
fn has_pages(way: Transfers, device: &Device) -> bool {
    matches!(way, Transfers::OwnPages | Transfers::AnyPages) && device.info().backend == "vulkan"
}

fn the_processor_copies_no_weight_in_a_warm_step() -> Outcome {
    let (tiny, prompt) = (Tiny::large(), [5, 4000, 77, 2050, 9]);
    let want = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 6)?);
    for way in WAYS {
        let device = open(options(way, 5));
        let steps = steps(&mut greedy(&load(&tiny, &device)?), &prompt, 6)?;
        assert_eq!(tokens_of(&steps), want, "{way:?}");
        let (before, after) = (&steps[4].1, &steps[5].1);
        assert!(after.paged_in - before.paged_in > 2 << 20);
        if way == Transfers::Staged {
            assert_eq!(after.direct, 0);
        } else if way == Transfers::Buffers || has_pages(way, &device) {
            // What is left is the token both ways, its position, and its row of the embedding.
            assert!(copied(before, after) <= 12 + 2 * 256, "{way:?}: {before:?}, {after:?}");
        }
        if way != Transfers::Buffers {
            assert_kept_its_budget(&device);
        }
    }
    Ok(())
}

fn the_host_updates_what_lies_with_it() -> Outcome {
    let (want, weights) = (Mlp::unpaged_losses(8, 5)?, Mlp::WEIGHT_BYTES);
    for way in WAYS {
        let device = open(options(way, 3));
        let mut mlp = Mlp::new(8, &device)?;
        let mut losses = mlp.losses(4)?;
        let before = device.stats();
        losses.push(mlp.step()?);
        let after = device.stats();
        assert_close(&losses, &want);
        // The weights come in for each pass, and their gradients leave. Adam's averages would add twice as much each way.
        assert!(after.uploaded - before.uploaded <= 2 * weights, "{way:?}: {before:?}, {after:?}");
        assert!(
            after.downloaded - before.downloaded <= weights + weights / 8,
            "{way:?}: {before:?}, {after:?}"
        );
        assert!(
            !has_pages(way, &device) || copied(&before, &after) <= 4,
            "{way:?}: {before:?}, {after:?}"
        );
        assert_eq!(after.host.in_use, before.host.in_use);
        drop(mlp);
        device.evict_idle().wait()?;
        assert_eq!((device.stats().host.in_use, device.stats().host.reserved), (0, 0));
    }
    Ok(())
}

fn the_host_adds_up_a_gradient_of_odd_size() -> Outcome {
    let losses = |device: &Device, budget: Option<ByteSize>| -> Result<Vec<f32>> {
        // Made within a small budget, it is cut finer than the terms of its gradient. So their sum is a dispatch of its own.
        let table = Parameter::new(Array::random(&[20_001, 73], 1).on(device)?.mul(0.1)?)?;
        table.tensor().eval().wait()?;
        budget.map_or(Ok(()), |it| device.set_budget(it).wait())?;
        let mut optimizer = Optimizer::new(table.parameters(), AdamW::new(1e-4))?;
        let step = |_| {
            let rows = Tensor::from_vec((0..80).map(|it| 250 * it).collect(), 80, device)?;
            let x = (0..80)
                .try_fold(rows.embedding(&table.tensor())?, |x, _| x.softmax(-1)?.add(&x))?;
            let loss = x.linear(&table.tensor(), None)?.cross_entropy(&rows)?;
            loss.backward()?;
            optimizer.step_and_zero_grad().wait()?;
            loss.item().wait()
        };
        (0..3).map(step).collect()
    };
    let want = losses(&Setup::Cpu.shared(), None)?;
    for way in [Transfers::Staged, Transfers::AnyPages] {
        assert_close(&losses(&open(options(way, 2)), Some(ByteSize::mib(8)))?, &want);
    }
    Ok(())
}

fn what_is_kept_stays_within_the_hosts_budget_and_makes_way() -> Outcome {
    let (tiny, prompt, want) = (Tiny::large(), [5, 4000, 77], Mlp::unpaged_losses(8, 3)?);
    let tokens = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 5)?);
    for (way, mib) in [
        (Transfers::OwnPages, 2),
        (Transfers::AnyPages, 2),
        (Transfers::OwnPages, 10),
        (Transfers::AnyPages, 10),
        (Transfers::Buffers, 10),
    ] {
        let budget = ByteSize::mib(mib);
        let device = open(options(way, 3).host_memory(budget).spill(Arc::new(SpillFile::new())));
        let is_within =
            |it: &Stats| it.host.in_use + it.host.reserved <= budget.0 && it.host.peak <= budget.0;
        let model = load(&tiny, &device)?;
        for _ in 0..2 {
            let steps = steps(&mut greedy(&model), &prompt, 5)?;
            assert_eq!(tokens_of(&steps), tokens);
            assert!(steps.iter().all(|it| is_within(&it.1)), "{way:?}: {steps:?}");
            device.store(vec![0; budget.0 as usize / 2]).wait()?;
            let mut mlp = Mlp::new(8, &device)?;
            assert_close(&mlp.losses(3)?, &want);
            assert!(is_within(&device.stats()));
        }
        // Its weights and their averages take 6 MiB.
        assert_eq!(device.stats().spill.written > 0, mib == 2, "{way:?}: {:?}", device.stats());
    }
    Ok(())
}

fn a_file_that_changes_under_the_gpu_is_an_error() -> Outcome {
    const SIDE: usize = 1024;
    let folder = tempfile::tempdir()?;
    for (way, len) in [
        (Transfers::AnyPages, 4 * SIDE * SIDE),
        (Transfers::AnyPages, 100),
        (Transfers::Buffers, 100),
    ] {
        let (path, device) = (folder.path().join(format!("{way:?}{len}")), open(options(way, 3)));
        fs::write(&path, 1f32.to_ne_bytes().repeat(SIDE * SIDE))?;
        let weight = Tensor::from_source(
            Arc::new(MappedFile::open(&path)?),
            0,
            [SIDE, SIDE],
            DType::F32,
            &device,
        )?;
        let total = || {
            Tensor::ones([1, SIDE], DType::F32, &device)?
                .linear(&weight, None)?
                .sum((), false)?
                .item::<f32>()
                .wait()
        };
        (0..3).try_for_each(|_| total().map(|it| assert_eq!(it, (SIDE * SIDE) as f32)))?;
        // Windows lets nobody cut a mapped file.
        if fs::write(&path, vec![0; len]).is_ok() {
            match total() {
                // It has a copy of all that it reads.
                Ok(total) => assert_eq!(total, (SIDE * SIDE) as f32),
                outcome => assert_refused(outcome, &["changed"]),
            }
        }
    }
    Ok(())
}

fn a_loss_at_any_submit_gives_no_wrong_number() -> Outcome {
    for way in WAYS {
        let device = open(options(way, 3).host_memory(ByteSize::mib(24)));
        let lose = |round: Option<u64>| {
            device.inject(Fault::LossAfter(round.map_or(1 << 40, |it| it * it))).wait()
        };
        assert!(!with_faults(&device, 5, &lose)?.is_empty());
        assert!(device.stats().recoveries > 0 && device.stats().host.reserved <= 24 << 20);

        // What lies in the host's memory outlasts the device that put it there.
        let mut mlp = Mlp::new(8, &device)?;
        mlp.losses(2)?;
        device.evict_idle().wait()?;
        let read = || {
            mlp.layers
                .parameters()
                .iter()
                .map(|it| it.tensor().add(0)?.to_vec::<f32>().wait())
                .collect::<Result<Vec<_>>>()
        };
        let before = read()?;
        lose(Some(0));
        assert_eq!(read()?, before);
    }
    Ok(())
}

#[derive(Clone, Debug, PartialEq)]
enum Event {
    Announced(Range<u64>),
    Read(Range<u64>),
}

struct Watched(Vec<u8>, Mutex<Vec<Event>>);

impl ByteSource for Watched {
    fn name(&self) -> &str {
        "watched"
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        self.1.lock().unwrap().push(Event::Read(range.clone()));
        ByteSource::read(&self.0, range)
    }

    fn will_read(&self, range: Range<u64>) {
        self.1.lock().unwrap().push(Event::Announced(range));
    }
}

fn reads_are_announced_ahead(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(4)));
    let source = Arc::new(Watched(vec![0; 16 << 20], Mutex::default()));
    let weight =
        |at: u64| Tensor::from_source(source.clone(), at << 20, [512, 512], DType::F32, &device);
    let x = (0..16)
        .try_fold(Array::random(&[1, 512], 1).on(&device)?, |x, at| x.linear(&weight(at)?, None))?;
    eval(&[&x]).wait()?;
    let events = source.1.lock().unwrap().clone();
    // The window is larger than this model, so all is announced before the first read, in the order of the reads.
    let (announced, read) = events.split_at(events.len() / 2);
    let wanted = read.iter().map(|it| {
        if let Event::Read(range) = it {
            Event::Announced(range.clone())
        } else {
            panic!("{events:?}")
        }
    });
    assert!(read.len() >= 16 && wanted.eq(announced.iter().cloned()), "{events:?}");
    Ok(())
}
