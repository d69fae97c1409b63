//! What the tape does, apart from the values of gradients.

use coracle::{
    Device, Tensor,
    autograd::{Backward, grad, no_grad},
};
use coracle_native::Wait;
use coracle_tests::{
    devices::{Setup, open},
    harness::{Outcome, Suite, assert_refused},
};

pub fn register(suite: &mut Suite) {
    suite.add(&[], gradients_accumulate_and_can_be_stopped);
    suite.add(&[], misuse_is_an_error);
    suite.add(&[], forward_and_backward_are_one_cached_program);
    suite.add(&[], a_long_tape_overflows_no_stack);
}

fn leaf(value: f32, device: &Device) -> coracle::Result<Tensor> {
    Tensor::from_slice(&[value], (), device)?.with_grad()
}

fn gradients_accumulate_and_can_be_stopped() -> Outcome {
    let x = leaf(3.0, &Device::cpu())?;
    let gathered = || x.grad().unwrap().item::<f32>().wait();
    (&x * x.detach() + no_grad(|| &x * 100)).backward()?;
    assert_eq!(gathered()?, 3.0);
    let square = &x * &x;
    Backward::of(&square)?.retain_graph().accumulate()?;
    let through = grad(&(&square * 5), &[&square, &x])?;
    assert_eq!(
        (through[0].item::<f32>().wait()?, through[1].item::<f32>().wait()?, gathered()?),
        (5.0, 30.0, 9.0)
    );
    assert!(!through[1].requires_grad());
    x.set_grad(None)?;
    assert!(x.grad().is_none());
    Ok(())
}

fn misuse_is_an_error() -> Outcome {
    let (x, unused) = (leaf(3.0, &Device::cpu())?, leaf(1.0, &Device::cpu())?);
    let square = &x * &x;
    assert_refused(grad(&square, &[&unused]), &["does not depend on input 0"]);
    square.backward()?;
    assert_refused(square.backward(), &["retain_graph"]);
    assert_refused(x.expand(2)?.backward(), &["[2]", "single number"]);
    assert_refused(no_grad(|| x.exp())?.backward(), &["no_grad"]);
    assert_refused(x.gt(0)?.with_grad(), &["floats"]);
    Ok(())
}

fn forward_and_backward_are_one_cached_program() -> Outcome {
    let device = open(Setup::Cpu.options());
    for value in [1.0, 2.0, 3.0] {
        let x = leaf(value, &device)?;
        let loss = (&x * &x * value).tanh()?;
        loss.backward()?;
        loss.eval().wait()?;
        let dispatches = device.stats().dispatches;
        x.grad().unwrap().eval().wait()?;
        assert_eq!(device.stats().dispatches, dispatches);
    }
    assert_eq!(device.stats().programs_built, 1);
    Ok(())
}

fn a_long_tape_overflows_no_stack() -> Outcome {
    let x = leaf(1.0, &open(Setup::Cpu.options()))?;
    let chain = || (0..50_000).fold(x.clone(), |power, _| power * &x);
    drop(chain());
    assert_eq!(grad(&chain(), &[&x])?[0].item::<f32>().wait()?, 50_001.0);
    Ok(())
}
