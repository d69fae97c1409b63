//! Rows that are written in place, and attention to keys in pages.

use std::num::NonZeroU32;

use coracle::{AttentionOptions, DType, Device, Result, Tensor, autograd::grad};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, open},
    harness::{Need, Outcome, Suite, assert_refused},
};

use crate::{
    candidates,
    matrix_units::{F16, GPU, kernels},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, rows_go_where_the_index_says);
    suite.add_on(Setup::FUSED, rows_are_written_in_place);
    suite.add_on(Setup::ALL, each_sequence_sees_its_own_pages);
    for &setup in Setup::FUSED {
        suite.add_named(format!("pages::in_tiles::{}", setup.name()), setup.needs(), move || {
            let device = open(setup.options().tiles_of(NonZeroU32::new(50).unwrap()));
            rows_go_where_the_index_says(&device)?;
            SHORT.check(&open(setup.options().tiles_of(NonZeroU32::new(700).unwrap())), 2e-5)
        });
    }
    suite.add(&[Need::Gpu], every_kernel_finds_the_pages);
    suite.add(&[], bad_arguments_are_refused);
}

fn rows_go_where_the_index_says(device: &Device) -> Outcome {
    let rows = [17, 0, 5, 19];
    let on_host = Tensor::from_slice(&rows.map(|it| it as i32), 4, device)?;
    for (width, dtype, index) in [
        (12, DType::F32, on_host.clone()),
        (12, DType::BF16, on_host.clone()),
        (7, DType::F16, on_host.clone()),
        (1, DType::F32, on_host.clone()),
        (7, DType::F32, on_host.add(0)?),
    ] {
        let (base, source) = (Array::random(&[20, width], 1), Array::random(&[4, width], 2));
        let wanted =
            Array::from_fn(&base.shape, |at| match rows.iter().position(|&it| it == at[0]) {
                Some(row) => -source.at(&[row, at[1]]),
                None => base.at(at),
            });
        let before = base.tensor(dtype, device)?;
        wanted.assert_is(
            &before.with_rows(&index, &source.on(device)?.neg()?)?,
            0.0,
            (width, dtype),
        );
        base.assert_is(&before, 0.0, "the old tensor");
    }
    // A lone row of this width starts within a word, and is long enough for several subgroups.
    let (base, source) = (Array::random(&[3, 1001], 1), Array::random(&[1, 1001], 2));
    let got = base
        .tensor(DType::F16, device)?
        .with_rows(&Tensor::from_slice(&[1], 1, device)?, &source.on(device)?)?;
    Array::from_fn(&base.shape, |at| if at[0] == 1 { source.values[at[1]] } else { base.at(at) })
        .assert_is(&got, 0.0, "one row");
    let (base, source) = (
        Array::random(&[20, 3], 1).on(device)?.with_grad()?,
        Array::random(&[4, 3], 2).on(device)?.with_grad()?,
    );
    let grads = grad(&base.with_rows(&on_host, &source)?.sum((), false)?, &[&base, &source])?;
    Array::from_fn(&[20, 3], |at| f64::from(!rows.contains(&at[0])))
        .assert_is(&grads[0], 0.0, "base");
    Array::from_fn(&[4, 3], |_| 1.0).assert_is(&grads[1], 0.0, "source");
    Ok(())
}

fn rows_are_written_in_place(shared: &Device) -> Outcome {
    let setup = Setup::FUSED.iter().find(|it| it.shared() == *shared).unwrap();
    let device = open(setup.options());
    let mut pool = Tensor::ones([4096, 64], DType::F32, &device)?.contiguous()?;
    pool.eval().wait()?;
    let before = device.stats();
    pool = pool.with_rows(
        &Tensor::from_slice(&[9, 3], 2, &device)?,
        &Array::random(&[2, 64], 1).on(&device)?.exp()?,
    )?;
    pool.eval().wait()?;
    let after = device.stats();
    assert!(
        after.dispatches - before.dispatches == 1 && after.peak - before.peak < 64 << 10,
        "{before:?}, {after:?}"
    );
    Ok(())
}

#[derive(Clone, Copy, Debug)]
struct Case {
    tokens: usize,
    positions: [usize; 3],
    page_len: usize,
    size: usize,
    dtype: DType,
    window: Option<usize>,
}

const SHORT: Case = Case {
    tokens: 5,
    positions: [0, 33, 14],
    page_len: 6,
    size: 8,
    dtype: DType::F32,
    window: Some(20),
};
/// Its keys are in parts.
const LONG: Case = Case {
    tokens: 1,
    positions: [1100, 3, 600],
    page_len: 64,
    dtype: DType::BF16,
    window: None,
    ..SHORT
};

impl Case {
    /// The keys of each sequence lie in pages that are shuffled. All else in the pool is NaN.
    fn run(self, on: &Device) -> Result<Tensor> {
        let Self { tokens, positions, page_len, size, .. } = self;
        let width = (positions.iter().max().unwrap() + tokens).div_ceil(page_len) + 1;
        // Multiplying by a prime shuffles them.
        let table: Vec<_> = (0..3 * width).map(|at| at * 101 % (3 * width)).collect();
        let pool = |seed| {
            let all = self.heads(2, width * page_len, seed);
            let element = |at: &[usize]| {
                let listed = table.iter().position(|&it| it == at[0]).unwrap();
                let (sequence, key) = (listed / width, listed % width * page_len + at[1]);
                if key < positions[sequence] + tokens {
                    all[sequence].at(&[key, at[2], at[3]])
                } else {
                    f64::NAN
                }
            };
            Array::from_fn(&[3 * width, page_len, 2, size], element).tensor(self.dtype, on)
        };
        let table = Tensor::from_vec(table.iter().map(|&it| it as i32).collect(), [3, width], on)?;
        let queries = self
            .heads(6, tokens, 1)
            .iter()
            .map(|it| it.on(on)?.transpose(0, 1))
            .collect::<Result<Vec<_>>>()?;
        let (positions, options) = (
            Tensor::from_slice(&positions.map(|it| it as i32), 3, on)?,
            AttentionOptions::default().window(self.window),
        );
        Tensor::stack(&queries, 0)?.paged_attention(
            &pool(2)?,
            &pool(3)?,
            &table,
            &positions,
            &options,
        )
    }

    fn heads(self, heads: usize, length: usize, seed: u64) -> [Array; 3] {
        [0, 10, 20].map(|sequence| Array::random(&[length, heads, self.size], seed + sequence))
    }

    #[track_caller]
    fn check(self, device: &Device, tolerance: f64) -> Outcome {
        let (cpu, mut wanted) = (Setup::CpuUnfused.shared(), Vec::new());
        for (sequence, position) in self.positions.into_iter().enumerate() {
            let own = |heads, length, seed| {
                self.heads(heads, length, seed)[sequence].on(&cpu)?.transpose(0, 1)
            };
            let (keys, options) = (
                position + self.tokens,
                AttentionOptions::causal_from(position).window(self.window),
            );
            wanted.push(own(6, self.tokens, 1)?.scaled_dot_product_attention(
                &own(2, keys, 2)?,
                &own(2, keys, 3)?,
                &options,
            )?);
        }
        Array::read(&Tensor::stack(&wanted, 0)?)?.assert_is(&self.run(device)?, tolerance, self);
        Ok(())
    }
}

fn each_sequence_sees_its_own_pages(device: &Device) -> Outcome {
    [SHORT, LONG, Case { size: 6, ..SHORT }]
        .into_iter()
        .try_for_each(|case| case.check(device, 2e-5))
}

fn every_kernel_finds_the_pages() -> Outcome {
    assert!(candidates::check(&open(Setup::GpuHardware.options()), SHORT, |on| SHORT.run(on))? > 1);
    let prompt = Case { tokens: 70, positions: [0, 200, 61], size: 16, ..LONG };
    let attending =
        kernels(|on| prompt.run(on))?.into_iter().filter(|it| it.starts_with("attention"));
    assert_eq!(attending.collect::<Vec<_>>(), ["attention_cooperative"]);
    prompt.check(&GPU, F16 / 2.0)
}

fn bad_arguments_are_refused() -> Outcome {
    let device = Device::cpu();
    let (pool, list) = (Array::random(&[2, 4, 1, 4], 1).on(&device)?, |values: &[i32]| {
        Tensor::from_slice(values, values.len(), &device)
    });
    assert_refused(pool.with_rows(&list(&[1, 1])?, &pool), &["row 1", "twice"]);
    assert_refused(pool.with_rows(&list(&[0, 2])?, &pool), &["2"]);
    assert_refused(pool.with_rows(&list(&[0])?, &pool), &["with_rows", "shape"]);
    let query = Array::random(&[1, 1, 2, 4], 2).on(&device)?;
    let attend = |pages: &[i32], positions: &[i32], options| {
        query.paged_attention(
            &pool,
            &pool,
            &list(pages)?.unsqueeze(0)?,
            &list(positions)?,
            &options,
        )
    };
    assert_refused(attend(&[2], &[0], AttentionOptions::default()), &["index 2"]);
    assert_refused(attend(&[1], &[3], AttentionOptions::default()), &["index 3"]);
    assert_refused(attend(&[1], &[0, 0], AttentionOptions::default()), &["paged_attention", "[B]"]);
    assert_refused(attend(&[1], &[0], AttentionOptions::causal()), &["no position"]);
    Ok(())
}
