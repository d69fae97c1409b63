//! Work under a memory budget.

use std::{borrow::Cow, ops::Range, sync::Arc};

use coracle::{
    BoxFuture, ByteSize, ByteSource, DType, Device, DeviceChoice, ErrorKind, Result, Tensor,
    formats::Files,
    models::{Generator, LanguageModel, Sampling},
};
use coracle_native::{Folder, Wait};
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Need, Outcome, Suite, assert_refused},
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
    suite.add_on_both(a_cache_larger_than_the_budget_is_paged);
    suite.add_on_both(a_batch_shares_its_uploads_and_changes_no_token);
    suite.add(&[], the_cpu_pages_what_is_not_mapped);
}

pub fn within(budget: ByteSize) -> Device {
    open(budgeted(DeviceChoice::Gpu(0), budget))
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
    for &setup in Setup::FUSED {
        let options = setup.options().gpu_memory(ByteSize::mib(4)).host_memory(ByteSize::mib(4));
        let device = open(options.audit_allocator(true));
        let weight = Array::random(&[1100, 1030], 2);
        for (rows, way) in
            [(1, Stored::Rows), (1, Stored::Columns), (6, Stored::Rows), (6, Stored::Columns)]
        {
            let x = Array::random(&[rows, 1100], 1);
            let got = x.on(&device)?.matmul(&stored(&weight, way, DType::F32, &device)?)?.relu()?;
            product(&x, &weight).map(|it| it.max(0.0)).assert_is(&got, 1e-5, (setup, rows, way));
        }
        let band = weight.on(&device)?.narrow(0, 50, 200)?.select(1, 3)?;
        Array::from_fn(&[200], |at| -weight.at(&[50 + at[0], 3])).assert_is(&-band, 0.0, setup);
        let rows = [1099, 0, 0, 640, 63, 64];
        let picked = Tensor::from_slice(&rows.map(|it| it as i32), 6, &device)?
            .add(0)?
            .embedding(&weight.on(&device)?)?;
        Array::from_fn(&[6, 1030], |at| weight.at(&[rows[at[0]], at[1]]))
            .assert_is(&picked, 0.0, setup);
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
    for budget in [ByteSize(0), ByteSize::mib(1)] {
        let error = steps(&mut greedy(&load(&tiny, &within(budget))?), &prompt, 12).unwrap_err();
        let ErrorKind::Budget { sufficient, .. } = *error.kind() else { return Err(error.into()) };
        assert!(sufficient <= ByteSize::mib(4), "{error}");
        let device = within(sufficient);
        assert_eq!(steps(&mut greedy(&load(&tiny, &device)?), &prompt, 12)?.len(), 12);
        assert_kept_its_budget(&device);
    }
    Ok(())
}

fn a_cache_larger_than_the_budget_is_paged(choice: DeviceChoice) -> Outcome {
    let mut tiny = Tiny::large();
    tiny.config["max_position_embeddings"] = 2048.into();
    let prompt: Vec<u32> = (0..1020).map(|at| at * 37 % 4100).collect();
    let want = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 8)?);
    let device = open(budgeted(choice, ByteSize::mib(3)));
    let steps = steps(&mut greedy(&load(&tiny, &device)?), &prompt, 8)?;
    assert_eq!(tokens_of(&steps), want);
    let (before, after) = (steps[6].1, steps[7].1);
    let held = after.host.in_use + after.spill.in_use;
    // A step writes to one shard of each of the cache's tensors, and only those are dirty.
    assert!(after.paged_out - before.paged_out < held / 4, "{before:?}, {after:?}");
    assert_eq!(after.programs_built, before.programs_built);
    assert_kept_its_budget(&device);
    Ok(())
}

fn a_batch_shares_its_uploads_and_changes_no_token(choice: DeviceChoice) -> Outcome {
    let (tiny, device) = (Tiny::large(), open(budgeted(choice, ByteSize::mib(6))));
    let (model, plain) = (load(&tiny, &device)?, load(&tiny, &Device::cpu())?);
    let cases = [
        (vec![5, 4000, 77], 6),
        (vec![9], 2),
        (vec![31; 270], 5),
        (vec![8, 8], 0),
        (vec![1, 2], 7),
    ];
    let sampling = |at: usize| Sampling::with_temperature((at % 2) as f64, 3);
    let mut batch = Vec::new();
    for (at, (prompt, count)) in cases.iter().enumerate() {
        batch.push(Generator::new(model.clone(), sampling(at)?));
        batch[at].start(prompt, *count)?;
    }
    let mut rounds = Vec::new();
    for round in 0..8 {
        let before = device.stats().uploaded;
        rounds.push(Generator::next_tokens(&mut batch).wait()?);
        assert!(round == 0 || device.stats().uploaded - before < tiny.weight_bytes());
    }
    for (at, (prompt, count)) in cases.iter().enumerate() {
        let alone = steps(&mut Generator::new(plain.clone(), sampling(at)?), prompt, *count)?;
        assert_eq!(rounds.iter().filter_map(|it| it[at]).collect::<Vec<_>>(), tokens_of(&alone));
    }
    assert_refused(
        Generator::next_tokens(&mut [greedy(&model), greedy(&plain)]).wait(),
        &["different models"],
    );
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

/// A folder as a browser has it: its files can be read by range, but not mapped.
struct Unmapped<T>(T);

impl Files for Unmapped<Folder> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn open<'a>(&'a self, file: &'a str) -> BoxFuture<'a, Result<Option<Arc<dyn ByteSource>>>> {
        Box::pin(async { Ok(self.0.open(file).await?.map(|it| Arc::new(Unmapped(it)) as _)) })
    }
}

impl ByteSource for Unmapped<Arc<dyn ByteSource>> {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read(&self, range: Range<u64>) -> BoxFuture<'_, Result<Cow<'_, [u8]>>> {
        self.0.read(range)
    }
}

fn the_cpu_pages_what_is_not_mapped() -> Outcome {
    let (tiny, prompt, budget) = (Tiny::large(), [5, 4000, 77, 2050, 9], ByteSize::mib(4));
    let want = tokens_of(&steps(&mut greedy(&load(&tiny, &Device::cpu())?), &prompt, 6)?);
    let written = tiny.write()?;
    let folder = Folder::new(written.path());
    for (files, is_copied) in [(&Unmapped(folder.clone()) as &dyn Files, true), (&folder, false)] {
        let device = open(Setup::Cpu.options().host_memory(budget));
        let model = LanguageModel::load(files, &device).wait()?;
        let steps = steps(&mut greedy(&model), &prompt, 6)?;
        assert_eq!(tokens_of(&steps), want);
        assert!(device.stats().peak <= budget.0);
        let resident: u64 = model.weights().values().map(Tensor::resident_bytes).sum();
        let moved = steps[5].1.uploaded - steps[4].1.uploaded;
        // Of the embedding, one row is read.
        let read = tiny.weight_bytes() - 4099 * 256 * 2;
        assert_eq!((resident + moved, resident > 0), (if is_copied { read } else { 0 }, is_copied));
    }
    Ok(())
}
