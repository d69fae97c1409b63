//! The data loader.

use coracle::{
    Device, Result, Tensor,
    data::{DataLoader, Dataset, TensorDataset},
};
use coracle_native::Wait;
use coracle_tests::harness::{Outcome, Suite, assert_refused};

pub fn register(suite: &mut Suite) {
    suite.add(&[], every_example_comes_once_with_its_label);
    suite.add(&[], an_error_reaches_the_loop);
}

fn every_example_comes_once_with_its_label() -> Outcome {
    let labels = Tensor::arange(10, &Device::cpu())?;
    let rows = labels.unsqueeze(1)?.expand([10, 3])? * 1.0;
    let loader = || DataLoader::new(TensorDataset::new([&rows, &labels]).wait()?, 4);
    let order = |loader: DataLoader<TensorDataset<2>>, epoch, first| {
        let check = |batch: Result<[Tensor; 2]>| {
            let [rows, labels] = batch?;
            assert!(rows.eq(labels.unsqueeze(1)?)?.all((), false)?.item::<bool>().wait()?);
            labels.to_vec::<i32>().wait()
        };
        loader.epoch_from(epoch, first).map(check).collect::<Result<Vec<_>>>()
    };
    assert_eq!(order(loader()?, 0, 0)?, [&[0, 1, 2, 3][..], &[4, 5, 6, 7], &[8, 9]]);
    let shuffled = order(loader()?.shuffle(1), 0, 0)?;
    assert!(
        shuffled
            .concat()
            .into_iter()
            .collect::<std::collections::BTreeSet<_>>()
            .into_iter()
            .eq(0..10)
    );
    assert_eq!(order(loader()?.shuffle(1).prefetch(0).drop_last(true), 0, 1)?, shuffled[1..2]);
    assert_ne!(order(loader()?.shuffle(1), 1, 0)?, shuffled);
    assert_ne!(order(loader()?.shuffle(2), 0, 0)?, shuffled);
    let share = |rank| order(loader()?.shard(rank, 3)?, 0, 0);
    assert_eq!(share(0)?, [&[0, 3][..], &[4, 7], &[8]]);
    assert_eq!(share(2)?, [&[2][..], &[6], &[]]);
    assert_refused(share(3), &["no rank 3 among 3"]);
    assert_refused(TensorDataset::new([&rows, &labels.i(1..)?]).wait(), &["[10, 3]", "[9]"]);
    Ok(())
}

struct Flawed;

impl Dataset for Flawed {
    type Batch = usize;

    fn len(&self) -> usize {
        3
    }

    fn batch(&self, indices: &[usize]) -> Result<usize> {
        if indices == [1] {
            Err(coracle::Error::file("one.png", "it is corrupt"))
        } else {
            Ok(indices[0])
        }
    }
}

fn an_error_reaches_the_loop() -> Outcome {
    let batches: Vec<_> = DataLoader::new(Flawed, 1)?.epoch(0).map(Result::ok).collect();
    assert_eq!(batches, [Some(0), None, Some(2)]);
    Ok(())
}
