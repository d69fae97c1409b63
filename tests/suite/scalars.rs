//! The scalars of a compiled function, and the ops that take a position from one.

use std::time::Duration;

use coracle::{
    AttentionOptions, ByteSize, DType, Device, DeviceChoice, DeviceOptions, Result, Scalar, Tensor,
    compile, cond,
};
use coracle_native::Wait;
use coracle_tests::{
    array::Array,
    devices::{Setup, budgeted, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on_both(they_change_with_no_new_trace);
    suite.add_on(Setup::ALL, a_window_is_written_at_a_scalar);
    suite.add_on(Setup::ALL, attention_starts_at_a_scalar);
    suite.add_on_both(inputs_are_overwritten_unless_they_are_held);
    suite.add_on_both(constants_may_move_between_calls);
    suite.add(&[], it_keeps_as_many_traces_as_it_is_told);
    suite.add(&[], a_position_may_be_any_tensor_and_passes_gradients);
}

fn they_change_with_no_new_trace(choice: DeviceChoice) -> Outcome {
    let device = open(DeviceOptions::new(choice));
    let x = Tensor::from_slice(&[1f32, 2., 3.], 3, &device)?;
    let mut function = compile(|it| {
        let [x, scale, row, is_on, long] = it else { unreachable!() };
        let [y] = cond(is_on, || Ok([x.mul(scale)?]), || Ok([x.neg()?]))?;
        Ok(vec![y.index_select(0, row)?, long.add(1)?])
    });
    let mut call = |scale: f64, row: i32, is_on: bool, long: i64| {
        let scalars = [scale.into(), row.into(), is_on.into(), long.into()];
        let results = function.call_with(vec![x.clone()], &scalars).wait()?;
        Result::Ok((results[0].item::<f32>().wait()?, results[1].item::<i64>().wait()?))
    };
    assert_eq!(call(2., 0, true, 1 << 40)?, (2., (1 << 40) + 1));
    let built = device.stats().programs_built;
    assert_eq!(call(-0.5, 2, true, -5 << 33)?, (-1.5, (-5 << 33) + 1));
    assert_eq!(call(7., 1, false, i64::MAX - 1)?, (-2., i64::MAX));
    for row in [3, -1] {
        assert_refused(call(1., row, true, 1 << 40), &[&format!("index {row} is out of range")]);
    }
    assert_eq!((function.compilations(), device.stats().programs_built), (1, built));
    assert_refused(
        compile(|it| Ok(it.to_vec())).call_with(vec![], &[1.into()]).wait(),
        &["device"],
    );
    Ok(())
}

fn a_window_is_written_at_a_scalar(device: &Device) -> Outcome {
    // Some rows are a multiple of four elements apart, as vector stores need, and some are not.
    for (shape, dim, count) in
        [([2, 6, 8], 1, 2), ([2, 5, 3], 1, 1), ([1, 2, 16], 2, 4), ([3, 1, 4], 0, 3)]
    {
        let mut part = shape;
        part[dim] = count;
        let [base, source] =
            [(shape, 1), (part, 2)].map(|(it, seed)| Array::random(&it, seed).on(device));
        let (inputs, last) = (vec![base?, source?], shape[dim] - count);
        let mut write =
            compile(|it| Ok(vec![it[0].slice_scatter_at(&it[1].exp()?, dim as isize, &it[2])?]));
        for start in (0..=last).rev() {
            let wanted = inputs[0].slice_scatter(&inputs[1].exp()?, dim as isize, start)?;
            let got = write.call_with(inputs.clone(), &[Scalar::Int(start as i64)]).wait()?;
            Array::read(&wanted)?.assert_is(&got[0], 1e-6, (shape, start));
        }
        for start in [-1, last as i64 + 1] {
            assert_refused(
                write.call_with(inputs.clone(), &[start.into()]).wait(),
                &["out of range"],
            );
        }
        assert_eq!(write.compilations(), 1);
    }
    Ok(())
}

fn attention_starts_at_a_scalar(device: &Device) -> Outcome {
    // No kernel takes the second size of head.
    for (size, tokens, window) in [(8, 1, None), (8, 3, Some(2)), (6, 2, Some(4))] {
        let heads = [[1, 4, tokens, size], [1, 2, 9, size], [1, 2, 9, size]].into_iter().zip(1..);
        let heads = heads.map(|(shape, seed)| Array::random(&shape, seed).on(device));
        let heads = heads.collect::<Result<Vec<_>>>()?;
        let attend = |it: &[Tensor], options: AttentionOptions| {
            it[0].scaled_dot_product_attention(&it[1], &it[2], &options.window(window))
        };
        let mut compiled = compile(|it| Ok(vec![attend(it, AttentionOptions::causal_at(&it[3]))?]));
        for position in [4, 0, 9 - tokens] {
            let wanted = Array::read(&attend(&heads, AttentionOptions::causal_from(position))?)?;
            let got = compiled.call_with(heads.clone(), &[Scalar::Int(position as i64)]).wait()?;
            wanted.assert_is(&got[0], 1e-5, (size, tokens, position));
        }
        let past = Scalar::Int(10 - tokens as i64);
        assert_refused(compiled.call_with(heads.clone(), &[past]).wait(), &["out of range"]);
    }
    Ok(())
}

fn inputs_are_overwritten_unless_they_are_held(choice: DeviceChoice) -> Outcome {
    const BYTES: u64 = 4 << 20;
    let device = open(DeviceOptions::new(choice));
    let mut write =
        compile(|it| Ok(vec![it[0].slice_scatter_at(&it[1].add(1)?.reshape(1)?, 0, &it[1])?]));
    let mut list = vec![Tensor::zeros(1 << 20, DType::I32, &device)?];
    for at in 0..3 {
        list = write.call_with(list, &[at.into()]).wait()?;
    }
    assert!(device.stats().in_use < 2 * BYTES && device.stats().buffers_created <= 2);
    let held = list[0].clone();
    list = write.call_with(list, &[3.into()]).wait()?;
    let start = |it: &Tensor| it.narrow(0, 0, 5)?.to_vec::<i32>().wait();
    assert_eq!((start(&held)?, start(&list[0])?), (vec![1, 2, 3, 0, 0], vec![1, 2, 3, 4, 0]));
    Ok(())
}

fn a_position_may_be_any_tensor_and_passes_gradients() -> Outcome {
    let device = Device::cpu();
    let [base, part] = [5, 2].map(|rows| Array::random(&[1, 1, rows, 4], rows as u64).on(&device));
    let (base, part) = (base?, part?);
    let results = |work: &dyn Fn(&Tensor, &Tensor) -> Result<Tensor>| {
        let (base, part) = (base.with_grad()?, part.with_grad()?);
        let result = work(&base, &part)?;
        result.square()?.sum((), false)?.backward()?;
        [result, base.grad().unwrap(), part.grad().unwrap()]
            .iter()
            .map(Array::read)
            .collect::<Result<Vec<_>>>()
    };
    let computed = Tensor::arange(3, &device)?.amax((), false)?;
    let seen = Tensor::arange(5, &device)?.ne(1)?;
    let attend = |base: &Tensor, part: &Tensor, options: AttentionOptions| {
        part.scaled_dot_product_attention(base, base, &options.window(3).mask(&seen))
    };
    for (wanted, got) in [
        (
            results(&|base, part| base.slice_scatter(part, 2, 2))?,
            results(&|base, part| base.slice_scatter_at(part, 2, &computed))?,
        ),
        (
            results(&|base, part| attend(base, part, AttentionOptions::causal_from(2)))?,
            results(&|base, part| attend(base, part, AttentionOptions::causal_at(&computed)))?,
        ),
    ] {
        wanted.iter().zip(&got).for_each(|(a, b)| assert_eq!(a.mismatch(b, 1e-6, 1e-6), None));
    }
    let past = base.slice_scatter_at(&part, 2, &computed.add(2)?)?;
    assert_refused(past.eval().wait(), &["index 4 is out of range", "slice_scatter_at"]);
    assert_refused(base.slice_scatter_at(&part, 2, &seen), &["0-d"]);
    Ok(())
}

fn it_keeps_as_many_traces_as_it_is_told() -> Outcome {
    let mut negate = compile(|it| Ok(vec![it[0].neg()?])).keeping(2);
    for (len, compilations) in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)] {
        negate.call(&[&Tensor::arange(len, &Device::cpu())?]).wait()?;
        assert_eq!(negate.compilations(), compilations);
    }
    Ok(())
}

/// A warm call does not look at its constants, and so must learn of all that moves them.
fn constants_may_move_between_calls(choice: DeviceChoice) -> Outcome {
    let device = open(budgeted(choice, ByteSize::mib(16)));
    let table = Tensor::arange(1 << 18, &device)?.mul(2)?;
    let mut function = compile(|it| Ok(vec![table.add(&it[0])?.add(&it[1])?.amax((), false)?]));
    let (one, mut others) = (Tensor::from_slice(&[1], 1, &device)?, Vec::new());
    for step in 0..24 {
        match step {
            3 => device.evict_idle().wait()?,
            6 => device.release_memory(None),
            9 => table.pin().wait()?,
            12 => table.unpin(),
            15 => device.set_time_slice(Duration::from_millis(1)),
            16 => device.set_time_slice(None),
            18.. => {
                others.push(Tensor::arange(1 << 20, &device)?.add(step)?);
                others[others.len() - 1].eval().wait()?;
            }
            _ => {}
        }
        let highest = function.call_with(vec![one.clone()], &[step.into()]).wait()?;
        assert_eq!(highest[0].item::<i32>().wait()?, (1 << 19) - 1 + step);
    }
    assert!(device.stats().peak <= 16 << 20);
    Ok(())
}
