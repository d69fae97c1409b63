//! Views, joins, updates and lookups.

use coracle::{DType, Device, Tensor};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::ALL, views_compose);
    suite.add_on(Setup::FUSED, cat_keeps_neighbours_in_a_word);
    suite.add_on(Setup::ALL, an_update_never_changes_a_tensor_that_is_held);
    suite.add_on(Setup::ALL, lookups);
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
