//! Anomaly mode.

use coracle::{
    Device, Result, Tensor,
    autograd::detect_anomaly,
    nn::{Layer, Linear},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::Setup,
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add_on(Setup::BOTH, it_names_the_first_op_and_its_line);
    suite.add_on(Setup::BOTH, it_finds_nothing_in_sound_work);
}

fn it_names_the_first_op_and_its_line(device: &Device) -> Outcome {
    let x = Tensor::from_slice(&[0f32, 4.0], 2, device)?.with_grad()?;
    let layer = Linear::new(2, 2, device)?;
    let unknown = x.detach().full_like(f64::NAN)?;
    let find = |line: u32, words: [&str; 2], work: &dyn Fn() -> Result<Tensor>| {
        let outcome = detect_anomaly(|| work()?.sum((), false)?.backward()).wait();
        assert_refused(outcome, &[words[0], words[1], &format!("anomalies.rs:{line}:")]);
    };
    find(line!(), ["log,", "makes a NaN"], &|| x.sub(1)?.log()?.neg()?.sqrt());
    find(line!(), ["softmax,", "makes a NaN"], &|| x.reciprocal()?.softmax(0)?.exp());
    find(line!(), ["gradient of sqrt,", "makes a NaN"], &|| x.sqrt()?.mul(&x));
    find(line!(), ["gradient of log,", "makes a NaN"], &|| x.gt(0)?.where_cond(x.log()?, 0));
    find(line!(), ["add,", "from outside"], &|| x.add(&unknown));
    find(line!(), ["Linear,", "from outside"], &|| layer.forward(&unknown));
    Ok(())
}

fn it_finds_nothing_in_sound_work(device: &Device) -> Outcome {
    let x = Tensor::from_slice(&[0f32, 4.0], 2, device)?.with_grad()?;
    // Within these ops a NaN may arise, and is selected away.
    let work = || {
        x.sinc()?
            .add(x.detach().xlogy(x.detach())?)?
            .add(x.logcumsumexp(0)?)?
            .sum((), false)?
            .backward()
    };
    work()?;
    let plain = x.grad().unwrap().to_vec::<f32>().wait()?;
    x.set_grad(None)?;
    detect_anomaly(work).wait()?;
    assert_eq!(x.grad().unwrap().to_vec::<f32>().wait()?, plain);
    assert_refused(detect_anomaly(|| detect_anomaly(|| Ok(())).wait()).wait(), &["on already"]);
    assert!(x.neg()?.sqrt()?.to_vec::<f32>().wait()?[1].is_nan(), "the mode has ended");
    Ok(())
}
