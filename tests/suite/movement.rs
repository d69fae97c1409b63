//! Views, joins, updates and lookups.

use coracle::{ByteSize, DType, Device, DeviceChoice, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, views_compose);
    suite.add_on(Setup::FUSED, cat_keeps_neighbours_in_a_word);
    suite.add_on(Setup::ALL, an_update_never_changes_a_tensor_that_is_held);
    suite.add_on(Setup::ALL, lookups);
    suite.add_on(Setup::FUSED, resampling_reads_any_places);
    suite.add_on_both(bands_of_a_resampling_read_any_places);
    suite.add(&[], the_host_answers_without_running);
    suite.add_on(Setup::FUSED, a_bad_index_is_an_error_that_leaves_the_device_usable);
}

fn views_compose(device: &Device) -> Outcome {
    let x = Array::random(&[4, 5, 6], 1);
    let view = x.on(device)?.permute([2, 0, 1])?.flip(0)?.narrow(2, 1, 3)?.select(1, -1)?;
    let want = Array::from_fn(&[2, 18], |at| x.at(&[3, 1 + at[1] % 3, 5 - at[1] / 3]));
    want.assert_is(&view.expand([2, -1, -1])?.reshape([2, -1])?, 0.0, "view");
    Ok(())
}

fn cat_keeps_neighbours_in_a_word(device: &Device) -> Outcome {
    for dtype in [DType::F32, DType::BF16, DType::U8] {
        let want = Array::from_fn(&[3, 9], |at| (at[0] * 9 + at[1]) as f64);
        let whole = want.tensor(dtype, device)?;
        let part = |(start, length)| whole.narrow(1, start, length);
        let parts = [(0, 1), (1, 0), (1, 5), (6, 3)].map(part);
        let parts = parts.into_iter().collect::<Result<Vec<_>, _>>()?;
        want.assert_is(&Tensor::cat(&parts, 1)?, 0.0, dtype);
    }
    Ok(())
}

fn an_update_never_changes_a_tensor_that_is_held(device: &Device) -> Outcome {
    let base = Tensor::arange(5, device)? * 2;
    base.eval().wait()?;
    let updated = base.slice_scatter(&base.narrow(0, 3, 2)?, 0, 0)?;
    assert_eq!(updated.to_vec::<i32>().wait()?, [6, 8, 4, 6, 8]);
    assert_eq!(base.to_vec::<i32>().wait()?, [0, 2, 4, 6, 8]);
    // Nothing else holds this one, but the update reads what it overwrites.
    let shifted = base.slice_scatter(&base.narrow(0, 0, 4)?, 0, 1)?;
    drop(base);
    assert_eq!(shifted.to_vec::<i32>().wait()?, [0, 0, 2, 4, 6]);
    Ok(())
}

fn lookups(device: &Device) -> Outcome {
    let (table, rows) = (Array::random(&[50, 7], 1), [49, 0, 6, 6]);
    let indices = Tensor::from_slice(&rows.map(|it| it as i32), [2, 2], device)?;
    let want = Array::from_fn(&[2, 2, 7], |at| table.at(&[rows[2 * at[0] + at[1]], at[2]]));
    for dtype in [DType::F32, DType::F16] {
        want.assert_is(&indices.embedding(&table.tensor(dtype, device)?)?, 0.0, dtype);
    }
    let columns = table.on(device)?.index_select(1, &(6 - Tensor::arange(3, device)?))?;
    Array::from_fn(&[50, 3], |at| table.at(&[at[0], 6 - at[1]]))
        .assert_is(&columns, 0.0, "columns");
    Ok(())
}

fn resampling_reads_any_places(device: &Device) -> Outcome {
    let x = Tensor::from_slice(&[1f32, 2., 4., 8., 16., 32.], [2, 3], device)?;
    let resampled = |dim, results| x.resample(dim, results)?.to_vec::<f32>().wait();
    let mixed = vec![vec![(2, 0.5), (0, 1.0)], vec![(i64::MIN, 1.0)], vec![(7, -1.0)]];
    assert_eq!(resampled(-1, mixed)?, [3., 1., -4., 24., 8., -32.]);
    assert_eq!(resampled(0, vec![vec![(1, 0.25)]])?, [2., 4., 8.]);
    assert_refused(resampled(0, vec![vec![]]), &["resample", "must read a place"]);
    assert_refused(resampled(2, vec![]), &["resample"]);
    Ok(())
}

/// Under a budget, so long a dimension goes in bands. These read far from their own places.
fn bands_of_a_resampling_read_any_places(choice: DeviceChoice) -> Outcome {
    const LONG: i64 = 1 << 16;
    let small = open(budgeted(choice, ByteSize::mib(2)));
    let ends = (0..LONG).map(|at| vec![(LONG - 1 - at, 2.0), (at, 1.0)]).collect();
    let line = Tensor::arange(LONG as usize, &small)?.to_dtype(DType::F32)?;
    let want = Array::from_fn(&[LONG as usize], |at| (2 * (LONG - 1)) as f64 - at[0] as f64);
    want.assert_is(&line.resample(0, ends)?, 0.0, "bands");
    Ok(())
}

fn the_host_answers_without_running() -> Outcome {
    let device = open(Setup::Cpu.options());
    let given = Tensor::from_slice(&[1i64, 2, 3, 1 << 40], [2, 2], &device)?;
    let (turned, lazy) = (given.transpose(0, 1)?, given.add(1)?);
    assert_eq!(turned.host_integers(), Some(vec![1, 3, 2, 1 << 40]));
    assert_eq!(lazy.host_integers(), None);
    assert_eq!(Tensor::from_slice(&[1f32], 1, &device)?.host_integers(), None);
    assert!(given.is(&given.clone()) && !given.is(&turned));
    assert_eq!(Tensor::broadcast_shapes([3, 1, 0], [2, 1])?, [3, 2, 0]);
    assert_refused(Tensor::broadcast_shapes([3], [2]), &["do not broadcast"]);
    assert_eq!(device.stats().dispatches, 0);
    Ok(())
}

fn a_bad_index_is_an_error_that_leaves_the_device_usable(device: &Device) -> Outcome {
    let table = Array::random(&[4, 2], 1).on(device)?;
    let indices = Tensor::from_slice(&[1, 4], 2, device)?;
    assert_refused(indices.embedding(&table), &["index 4", "size 4"]);
    let computed = |shift: i32| (&indices - shift).embedding(&table)?.to_bytes().wait();
    assert_refused(computed(0), &["index 4", "size 4"]);
    assert_refused(computed(2), &["index -1", "size 4"]);
    computed(1)?;
    Ok(())
}
