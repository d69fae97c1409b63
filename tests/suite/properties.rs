//! Seeded random programs, over random shapes, strides and dtypes, give the same on every set-up as
//! on the CPU with fusion off. Their values are small integers, so that the results are exact.

use coracle::{
    ByteSize, DType, Device, DeviceChoice, ErrorKind, PadMode, Result, ScatterReduce, Tensor,
};
use coracle_native::{Wait, native_options};
use coracle_tests::{
    array::{Array, Random},
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite},
};

use crate::{elementwise::DTYPES, paging::assert_kept_its_budget};

pub fn register(suite: &mut Suite) {
    suite.add(&[], many_programs_fused_and_unfused);
    suite.add_on(&Setup::ALL[2..], random_programs);
    suite.add_on_both(random_programs_in_tiles);
    suite.add_on_both(random_budgets);
    for (name, choice, seeds) in
        [("cpu", DeviceChoice::Cpu, 100..400), ("gpu", DeviceChoice::Gpu(0), 100..120)]
    {
        let name = format!("properties::more_random_budgets::{name}");
        suite
            .add_named(name, &[Need::Gpu, Need::Full], move || under_random_budgets(seeds, choice));
    }
    for &setup in &Setup::ALL[2..] {
        let name = format!("properties::more_random_programs::{}", setup.name());
        suite.add_named(name, &[Need::Gpu, Need::Full], move || agree(100..200, &setup.shared()));
    }
}

struct Maker<'a> {
    random: Random,
    device: &'a Device,
}

impl Maker<'_> {
    fn integers(&mut self, shape: &[usize], limit: usize, dtype: DType) -> Result<Tensor> {
        let array = Array::from_fn(shape, |_| self.random.below(limit) as f64);
        if self.random.below(2) == 0 {
            array.tensor(dtype, self.device)
        } else {
            array.strided(dtype, self.device)
        }
    }

    fn dtype(&mut self) -> DType {
        DTYPES[self.random.below(DTYPES.len())]
    }

    fn next(&mut self, x: &Tensor, earlier: &Tensor) -> Result<Tensor> {
        let (axis, shape) = (self.random.below(x.ndim()), x.shape());
        let (dim, size) = (axis as isize, shape[axis]);
        let mut sizes = shape.to_vec();
        // A large tensor does not grow manifold.
        sizes[axis] = 1 + self.random.below(if x.numel() > 1 << 15 { size.min(40) } else { 40 });
        let small = |it: Tensor| it.to_dtype(DType::I32)?.remainder(4)?.to_dtype(x.dtype());
        match self.random.below(15) {
            0 => x.to_dtype(self.dtype()),
            1 => small(x.mul(self.integers(&shape[axis..], 3, x.dtype())?)?.add(1)?),
            2 if earlier.shape() == shape => {
                earlier.gt(1)?.where_cond(x, earlier.to_dtype(x.dtype())?)
            }
            2 | 3 => x.transpose(dim, -1)?.flip(dim),
            4 => x.slice(dim, self.random.below(size) as i64, i64::MAX, 1 + self.random.below(2)),
            5 => small(x.sum(dim, true)?.add(x.amax(0, true)?)?),
            6 => small(x.cumsum(dim)?),
            7 => x.sort(dim, self.random.below(2) == 0).map(|it| it.0),
            8 => small(x.argsort(dim, false)?.add(x.argmax(dim, true)?)?),
            9 => x.gather(dim, &self.integers(&sizes, size, DType::I32)?),
            10 => x.scatter(
                dim,
                &self.integers(&sizes, size, DType::I32)?,
                self.integers(&sizes, 4, x.dtype())?,
            ),
            11 => {
                let (index, source) =
                    (self.integers(&sizes, size, DType::U8)?, self.integers(&sizes, 4, x.dtype())?);
                let how = [ScatterReduce::Sum, ScatterReduce::Amin][self.random.below(2)];
                small(x.scatter_reduce(dim, &index, &source, how, true)?)
            }
            12 => Tensor::cat(&[x.clone(), self.integers(&sizes, 4, x.dtype())?], dim),
            13 => x.pad([1, 2], PadMode::Constant(1.0))?.roll(3, dim),
            _ => small(x.to_dtype(DType::F32)?.matmul(&self.integers(
                &[x.size(-1)?, sizes[axis]],
                3,
                DType::BF16,
            )?)?),
        }
    }
}

/// The last value, and one on the way that is held too. `meddle` may do anything to the memory.
fn program(
    seed: u64,
    is_large: bool,
    device: &Device,
    meddle: &mut dyn FnMut(&Tensor) -> Result<()>,
) -> Result<[Tensor; 2]> {
    let mut maker = Maker { random: Random(seed), device };
    let mut shape: Vec<_> =
        (0..=maker.random.below(3)).map(|_| [1, 2, 3, 5, 8, 33][maker.random.below(6)]).collect();
    if is_large {
        let side = (1500 + maker.random.below(90_000)) / shape.iter().product::<usize>();
        let rows = 20 + maker.random.below(200);
        shape.extend([rows, side / rows + 1]);
        let by = maker.random.below(shape.len());
        shape.rotate_left(by);
    }
    let dtype = maker.dtype();
    let mut x = maker.integers(&shape, 4, dtype)?;
    let mut held = x.clone();
    for _ in 0..6 {
        x = maker.next(&x, &held)?;
        match maker.random.below(6) {
            0 => held = x.clone(),
            // What follows may then overwrite it.
            1 => x.eval().wait()?,
            2 => meddle(&x)?,
            _ => {}
        }
    }
    Ok([x, held])
}

fn plain(seed: u64, is_large: bool, device: &Device) -> Result<[Tensor; 2]> {
    program(seed, is_large, device, &mut |_| Ok(()))
}

fn agree(seeds: std::ops::Range<u64>, device: &Device) -> Outcome {
    for seed in seeds {
        for (want, got) in
            plain(seed, false, &Setup::CpuUnfused.shared())?.iter().zip(plain(seed, false, device)?)
        {
            assert_eq!(got.dtype(), want.dtype());
            Array::read(want)?.assert_is(&got, 0.0, seed);
        }
    }
    Ok(())
}

fn random_programs_in_tiles(choice: DeviceChoice) -> Outcome {
    let count = if choice == DeviceChoice::Cpu { 100 } else { 3 };
    for (first, tile) in [(0, 128), (count, 300), (2 * count, 1024)] {
        agree(first..first + count, &open(native_options(choice).tiles_of(tile.try_into()?)))?;
    }
    Ok(())
}

fn random_budgets(choice: DeviceChoice) -> Outcome {
    under_random_budgets(if choice == DeviceChoice::Cpu { 0..40 } else { 0..6 }, choice)
}

/// Budgets also change on the way, and tensors are pinned and evicted.
fn under_random_budgets(seeds: std::ops::Range<u64>, choice: DeviceChoice) -> Outcome {
    let (device, mut paged) = (open(budgeted(choice, ByteSize::mib(2))), 0);
    let overhead = device.stats().allocated;
    for seed in seeds.clone() {
        let mut random = Random(!seed);
        let change_budget = |random: &mut Random| {
            assert!(Some(device.stats().peak) <= device.stats().budget, "{seed}");
            device
                .set_budget(ByteSize(overhead + 1024 * (300 + random.below(300) as u64)))
                .wait()?;
            device.reset_peaks().wait();
            Ok(())
        };
        change_budget(&mut random)?;
        let (before, mut pins) = (device.stats(), Vec::new());
        let got = program(seed, true, &device, &mut |x| match random.below(3) {
            0 => change_budget(&mut random),
            1 if x.numel() < 12_000 && pins.is_empty() => {
                // One pin ends when the program is done with the tensor, and the other outlasts it.
                pins.push(x.flip(0)?.contiguous()?);
                x.contiguous()?.pin().wait().and(pins[pins.len() - 1].pin().wait())
            }
            _ => x.eval().wait().and_then(|()| device.evict_idle().wait()),
        });
        let read = |got: [Tensor; 2]| Ok([Array::read(&got[0])?, Array::read(&got[1])?]);
        let mut got = got.and_then(read);
        paged += usize::from(got.is_ok() && device.stats().paging_since(&before).is_some());
        // A row is sorted whole. If it does not fit, the budget that the error names must do.
        let mut budget = device.stats().budget;
        while let Err(error) = &got
            && let ErrorKind::Budget { op: "sort" | "searchsorted", sufficient, .. } = *error.kind()
        {
            assert!(Some(sufficient.0) > budget, "{seed}: {error}");
            budget = Some(sufficient.0);
            got = plain(seed, true, &open(budgeted(choice, sufficient))).and_then(read);
        }
        let wanted = plain(seed, true, &Device::cpu())?;
        for (got, want) in got.map_err(|it| format!("{seed}: {it}"))?.iter().zip(wanted) {
            got.assert_is(&want, 0.0, seed);
        }
    }
    assert!(2 * paged >= seeds.count(), "only {paged} programs were paged");
    assert!(Some(device.stats().peak) <= device.stats().budget);
    // wgpu's own peak is over all the budgets, of which the first was the largest.
    device.set_budget(ByteSize::mib(2)).wait()?;
    assert_kept_its_budget(&device);
    Ok(())
}

fn many_programs_fused_and_unfused() -> Outcome {
    agree(0..1500, &Device::cpu())
}

fn random_programs(device: &Device) -> Outcome {
    agree(0..24, device)
}
