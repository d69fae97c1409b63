//! Work under a GPU memory budget.

use coracle::{ByteSize, DType, Device, Error, KernelStyle, Tensor};
use coracle_tests::{
    array::Array,
    devices::{gpu, open},
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};

use crate::{
    matmul::{Stored, product, stored},
    models::{greedy, load, steps, tokens_of},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], ops_read_across_shards);
    suite.add(&[Need::Gpu], a_model_larger_than_the_budget_gives_the_same_tokens);
    suite.add(&[Need::Gpu], the_budget_that_an_error_suggests_is_enough);
    suite.add(&[Need::Gpu], a_lookup_uploads_only_its_rows);
}

pub fn within(budget: ByteSize) -> Device {
    open(gpu().gpu_memory(budget).audit_allocator(true))
}

/// By our own count, and by wgpu's.
#[track_caller]
pub fn assert_kept_its_budget(device: &Device) {
    let stats = device.stats();
    let budget = stats.budget.expect("it has a budget");
    assert!(stats.peak <= budget, "{stats:?}");
    if matches!(device.info().backend, "vulkan" | "dx12") {
        let report = stats.allocator.expect("these back ends have an allocator report");
        assert!(report.allocated > 0 && report.allocated <= budget, "{stats:?}");
        assert!(report.reserved <= budget + ByteSize::mib(16).0, "{stats:?}");
    }
}

fn ops_read_across_shards() -> Outcome {
    for style in [KernelStyle::Software, KernelStyle::Hardware] {
        let device = open(gpu().gpu_memory(ByteSize::mib(4)).kernels(style).audit_allocator(true));
        let weight = Array::random(&[1100, 1030], 2);
        for (rows, way) in
            [(1, Stored::Rows), (1, Stored::Columns), (6, Stored::Rows), (6, Stored::Columns)]
        {
            let x = Array::random(&[rows, 1100], 1);
            let got = x.on(&device)?.matmul(&stored(&weight, way, DType::F32, &device)?)?.relu()?;
            product(&x, &weight).map(|it| it.max(0.0)).assert_is(&got, 1e-5, (style, rows, way));
        }
        let band = weight.on(&device)?.narrow(0, 50, 200)?.select(1, 3)?;
        Array::from_fn(&[200], |at| -weight.at(&[50 + at[0], 3])).assert_is(&-band, 0.0, style);
        assert_kept_its_budget(&device);
    }
    Ok(())
}

fn a_model_larger_than_the_budget_gives_the_same_tokens() -> Outcome {
    let (tiny, prompt) = (Tiny::large(), [5, 4000, 77, 2050, 9]);
    let want = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 6)?);
    for budget in [5, 8, 64].map(ByteSize::mib) {
        let device = within(budget);
        let steps = steps(&mut greedy(&load(&tiny, &device)?), &prompt, 6)?;
        assert_eq!(tokens_of(&steps), want, "{budget}");
        assert_kept_its_budget(&device);
        let (before, after) = (steps[4].1, steps[5].1);
        assert_eq!(after.buffers_created, before.buffers_created, "{budget}");
        // The cache, the staging ring and the stream slots take about 3 MiB from the weights.
        let at_most = (tiny.weight_bytes() + ByteSize::mib(3).0).saturating_sub(budget.0) + 1024;
        assert!(after.uploaded - before.uploaded <= at_most, "{budget}: {before:?}, {after:?}");
    }
    Ok(())
}

fn the_budget_that_an_error_suggests_is_enough() -> Outcome {
    let (tiny, prompt) = (Tiny::large(), [7; 250]);
    for budget in [ByteSize(0), ByteSize::mib(3)] {
        let error = steps(&mut greedy(&load(&tiny, &within(budget))?), &prompt, 12).unwrap_err();
        let Error::Budget { sufficient, .. } = error else { return Err(error.into()) };
        assert!(sufficient <= ByteSize::mib(24), "{error}");
        let device = within(sufficient);
        assert_eq!(steps(&mut greedy(&load(&tiny, &device)?), &prompt, 12)?.len(), 12);
        assert_kept_its_budget(&device);
    }
    Ok(())
}

fn a_lookup_uploads_only_its_rows() -> Outcome {
    let (device, table, rows) =
        (within(ByteSize::mib(4)), Array::random(&[20_000, 129], 1), [19_999, 3, 4]);
    let indices = Tensor::from_slice(&rows.map(|it| it as i32), 3, &device)?;
    let got = indices.embedding(&table.tensor(DType::BF16, &device)?)?;
    Array::from_fn(&[3, 129], |at| table.at(&[rows[at[0]], at[1]])).assert_is(&got, 0.0, "rows");
    assert!(device.stats().uploaded < 1024, "{:?}", device.stats());
    Ok(())
}
