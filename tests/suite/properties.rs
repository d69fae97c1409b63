//! Seeded random programs, over random shapes, strides and dtypes, give the same on every set-up as
//! on the CPU with fusion off. Their values are small integers, so that the results are exact.

use coracle::{DType, Device, PadMode, Result, ScatterReduce, Tensor};
use coracle_tests::{
    array::{Array, Random},
    devices::Setup,
    harness::{Need, Outcome, Suite},
};

use crate::elementwise::DTYPES;

pub fn register(suite: &mut Suite) {
    suite.add(&[], many_programs_fused_and_unfused);
    suite.add_on(&Setup::ALL[2..], random_programs);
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
        sizes[axis] = 1 + self.random.below(40);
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

/// The last value, and one on the way that is held too.
fn program(seed: u64, device: &Device) -> Result<[Tensor; 2]> {
    let mut maker = Maker { random: Random(seed), device };
    let shape: Vec<_> =
        (0..=maker.random.below(3)).map(|_| [1, 2, 3, 5, 8, 33][maker.random.below(6)]).collect();
    let dtype = maker.dtype();
    let mut x = maker.integers(&shape, 4, dtype)?;
    let mut held = x.clone();
    for _ in 0..6 {
        x = maker.next(&x, &held)?;
        match maker.random.below(6) {
            0 => held = x.clone(),
            // What follows may then overwrite it.
            1 => coracle_native::Wait::wait(x.eval())?,
            _ => {}
        }
    }
    Ok([x, held])
}

fn agree(seeds: std::ops::Range<u64>, device: &Device) -> Outcome {
    for seed in seeds {
        for (want, got) in
            program(seed, &Setup::CpuUnfused.shared())?.iter().zip(program(seed, device)?)
        {
            assert_eq!(got.dtype(), want.dtype());
            Array::read(want)?.assert_is(&got, 0.0, seed);
        }
    }
    Ok(())
}

fn many_programs_fused_and_unfused() -> Outcome {
    agree(0..1500, &Device::cpu())
}

fn random_programs(device: &Device) -> Outcome {
    agree(0..24, device)
}
