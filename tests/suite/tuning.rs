//! The autotuner, and its cache.

use std::{fs, path::Path, sync::Arc};

use coracle::{Device, Fault, KernelStyle, Tensor};
use coracle_native::{CacheFolder, Wait};
use coracle_tests::{
    array::Array,
    devices::gpu,
    harness::{Need, Outcome, Suite},
    tiny::Tiny,
};

use crate::{matmul::product, models};

pub fn register(suite: &mut Suite) {
    suite.add(&[Need::Gpu], a_loop_is_tuned_once_and_the_choice_is_cached);
    suite.add(&[Need::Gpu], a_fast_but_wrong_candidate_is_never_chosen);
    suite.add(&[Need::Gpu], results_that_prove_nothing_choose_nothing);
    suite.add(&[Need::Gpu], no_first_token_waits);
}

fn tuning_device(cache: &Path, autotune: bool) -> Outcome<Device> {
    let options = gpu().kernels(KernelStyle::Software).autotune(autotune);
    Ok(Device::open(options.kernel_cache(Arc::new(CacheFolder::new(cache)))).wait()?)
}

/// How many kernels were tuned after each of some products.
fn run_loop(device: &Device) -> Outcome<Vec<u64>> {
    let [a, b] = [1, 2].map(|seed| Array::random(&[128, 128], seed));
    let (wanted, operands): (_, [Tensor; 2]) = (product(&a, &b), [a.on(device)?, b.on(device)?]);
    let turn = |turn| {
        wanted.assert_is(&operands[0].matmul(&operands[1])?, 1e-5, turn);
        Ok(device.stats().kernels_tuned)
    };
    (0..5).map(turn).collect()
}

fn blobs(cache: &Path) -> Outcome<Vec<std::path::PathBuf>> {
    Ok(fs::read_dir(cache.join("kernels"))?.map(|it| it.unwrap().path()).collect())
}

fn a_loop_is_tuned_once_and_the_choice_is_cached() -> Outcome {
    let cache = tempfile::tempdir()?;
    let counts = |autotune| run_loop(&tuning_device(cache.path(), autotune)?);
    assert_eq!(counts(false)?, [0; 5]);
    assert_eq!(counts(true)?, [0, 0, 1, 1, 1]);
    assert_eq!(counts(true)?, [0; 5]);
    let damages: [fn(&mut Vec<u8>); 3] = [
        Vec::clear,
        |bytes| bytes.truncate(bytes.len() - 3),
        |bytes| *bytes.last_mut().unwrap() ^= 1,
    ];
    for damage in damages {
        for path in blobs(cache.path())? {
            let mut bytes = fs::read(&path)?;
            if !bytes.is_empty() {
                damage(&mut bytes);
            }
            fs::write(path, bytes)?;
        }
        assert_eq!(counts(true)?, [0, 0, 1, 1, 1]);
    }
    // A cache that cannot be written costs only time.
    assert_eq!(run_loop(&tuning_device(&blobs(cache.path())?[0], true)?)?, [0, 0, 1, 1, 1]);
    Ok(())
}

fn a_fast_but_wrong_candidate_is_never_chosen() -> Outcome {
    let cache = tempfile::tempdir()?;
    let device = tuning_device(cache.path(), true)?;
    device.inject(Fault::WrongCandidates).wait();
    assert_eq!(run_loop(&device)?, [0, 0, 1, 1, 1]);
    let path = blobs(cache.path())?.into_iter().find(|it| it.extension().unwrap() == "tuning");
    let text = String::from_utf8_lossy(&fs::read(path.unwrap())?).into_owned();
    assert!(text.ends_with("[Registers(8), Registers(16)]\tRegisters(8)\n"), "{text}");
    Ok(())
}

fn results_that_prove_nothing_choose_nothing() -> Outcome {
    for value in [0.0, f64::NAN] {
        let cache = tempfile::tempdir()?;
        let device = tuning_device(cache.path(), true)?;
        let x = Array::from_fn(&[128, 128], |_| value).on(&device)?;
        (0..5).try_for_each(|_| x.matmul(&x)?.to_bytes().wait().map(drop))?;
        assert!(device.stats().kernels_tuned == 0 && !device.stats().tuning_time.is_zero());
    }
    Ok(())
}

/// Both the chunks of a long prompt, and prompts of one length, repeat a program.
fn no_first_token_waits() -> Outcome {
    let cache = tempfile::tempdir()?;
    let device = tuning_device(cache.path(), true)?;
    let model = models::load(&Tiny::named("llama3"), &device)?;
    for length in [1020, 9, 9, 9, 9, 9] {
        let prompt: Vec<u32> = (0..length).map(|at| at % 251).collect();
        let (_, stats) = models::steps(&mut models::greedy(&model), &prompt, 1)?[0];
        assert!(stats.tuning_time.is_zero());
    }
    Ok(())
}
