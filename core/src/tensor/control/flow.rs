//! Branches and loops that stay on the device.

use std::sync::Arc;

use super::traced::{Application, Traced, differentiable};
use crate::{
    Device, Error, Result, Tensor,
    base::{atomically, require},
    device::Usage,
    tensor::scope::{Borrowed, Scope},
};

/// A loop is written out in the graph, which takes the host about 1 kB for each op.
const MAX_LOOP_NODES: usize = if cfg!(target_pointer_width = "32") { 1 << 19 } else { 1 << 21 };
/// About how many ops there are in all for each op that a backward pass goes through.
const WITH_GRADIENT: usize = 4;

pub(super) type Work<'a> = Box<dyn FnOnce(Vec<Tensor>) -> Result<Vec<Tensor>> + 'a>;

/// A branch, or the body of a loop. The buffers that it uses follow its own inputs and outputs.
pub(super) struct Body {
    pub function: Arc<Traced>,
    pub results: Vec<Tensor>,
    pub buffers: Vec<Borrowed>,
    /// Where each random key is drawn.
    pub draws: Vec<Device>,
}

impl Body {
    pub fn trace(op: &'static str, usage: Usage, like: &[Tensor], work: Work<'_>) -> Result<Self> {
        let scope = Scope::new(op);
        let inputs = like.iter().map(|it| differentiable(scope.stand_in(it)));
        let mut inputs = inputs.collect::<Result<Vec<_>>>()?;
        let (results, scope) = scope.run(|| work(inputs.clone()))?;
        let draws = scope.keys.iter().map(|[key, _]| key.device().clone()).collect();
        inputs.extend(scope.borrowed.iter().map(|it| it.stand_in.clone()));
        inputs.extend(scope.keys.into_iter().flatten());
        let left = scope.borrowed.iter().map(|it| it.twin.latest());
        let outputs = results.iter().cloned().chain(left).collect();
        let function = Traced::new(op, scope.start, usage, inputs, outputs)?;
        Ok(Self { function, results, buffers: scope.borrowed, draws })
    }

    /// Applies it so many times, each time to what it gave before.
    fn run(&self, count: usize, inputs: &[Tensor], gate: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let run = || {
            let buffers = self.buffers.iter().map(|it| it.buffer.tensor());
            let first = inputs.iter().cloned().chain(buffers).collect();
            self.finish((0..count).try_fold(first, |carried, _| self.apply(carried, gate))?, gate)
        };
        if self.buffers.iter().any(Borrowed::is_changed) { atomically(run) } else { run() }
    }

    fn apply(&self, mut inputs: Vec<Tensor>, gate: Option<&Tensor>) -> Result<Vec<Tensor>> {
        inputs.extend(self.draws.iter().flat_map(Tensor::random_key));
        self.function.apply(&inputs, &Application::Once(gate.cloned()))
    }

    /// Has each buffer that it changes take its last value while the gate is open, and returns the
    /// outputs before those.
    fn finish(&self, mut outputs: Vec<Tensor>, gate: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let values = outputs.split_off(self.results.len());
        for (Borrowed { buffer, .. }, new) in
            self.buffers.iter().zip(values).filter(|it| it.0.is_changed())
        {
            buffer.set(&gate.map_or(Ok(new.clone()), |it| it.where_cond(new, buffer.tensor()))?)?;
        }
        Ok(outputs)
    }
}

fn require_alike(op: &'static str, what: &str, first: &[Tensor], second: &[Tensor]) -> Result<()> {
    let form = |it: &Tensor| (it.shape().to_vec(), it.dtype().computed(), it.device().clone());
    require!(
        first.iter().map(form).eq(second.iter().map(form)),
        op,
        "{what} must agree in shapes, dtypes and device, and are {first:?} and {second:?}"
    );
    Ok(())
}

pub(super) fn from_list<T: TryFrom<Vec<Tensor>>>(
    op: &'static str,
    tensors: Vec<Tensor>,
) -> Result<T> {
    T::try_from(tensors).map_err(|_| Error::invalid(op, "the list of tensors has another length"))
}

/// What `then` gives if the only element of `predicate` is not zero, and else what `otherwise` gives.
/// Both give an array or a `Vec` of tensors, with the same shapes.
///
/// The device computes both and selects, so nothing is read back. The branch that is not taken has no
/// effect: its NaN reaches no result and no gradient, a bad index that it computes is no error, and
/// its buffers stay as they were.
///
/// ```
/// # use coracle::{Device, Tensor, autograd::grad, cond};
/// # pollster::block_on(async {
/// let x = Tensor::from_slice(&[-4f32], (), &Device::cpu())?.with_grad()?;
/// let [y] = cond(&x.gt(0)?, || Ok([x.sqrt()?]), || Ok([x.mul(3)?]))?;
/// assert_eq!(grad(&y, &[&x])?[0].item::<f32>().await?, 3.0);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn cond<T: AsRef<[Tensor]> + TryFrom<Vec<Tensor>>>(
    predicate: &Tensor,
    then: impl FnOnce() -> Result<T>,
    otherwise: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let then: Work<'_> = Box::new(|_| Ok(then()?.as_ref().into()));
    from_list("cond", branch(predicate, [then, Box::new(|_| Ok(otherwise()?.as_ref().into()))])?)
}

fn branch(predicate: &Tensor, branches: [Work<'_>; 2]) -> Result<Vec<Tensor>> {
    const OP: &str = "cond";
    require!(
        predicate.numel() == 1,
        OP,
        "the predicate is {predicate:?}, and must have one element"
    );
    let [then, otherwise] = branches.map(|work| Body::trace(OP, Usage::Gated, &[], work));
    let (then, otherwise) = (then?, otherwise?);
    require_alike(OP, "the results of the branches", &then.results, &otherwise.results)?;
    let is_taken = predicate.reshape(())?.ne(0)?;
    let first = then.run(1, &[], Some(&is_taken))?;
    let second = otherwise.run(1, &[], Some(&is_taken.logical_not()?))?;
    first
        .into_iter()
        .zip(second)
        .map(|(first, second)| is_taken.where_cond(first, second))
        .collect()
}

/// Applies `body` so many times, each time to what it gave before. It takes and gives an array or a
/// `Vec` of tensors, whose shapes stay the same.
///
/// `body` is called once, and may hold any op and use any layer. Each iteration draws its own random
/// numbers and updates buffers, such as a batch norm's. Gradients flow to the inputs and to whatever
/// it uses; for them it keeps each iteration's inputs, and computes the rest again.
///
/// ```
/// # use coracle::{Device, Tensor, for_loop};
/// # pollster::block_on(async {
/// let one = Tensor::from_slice(&[1], (), &Device::cpu())?;
/// let [_, tenth] = for_loop(8, |[a, b]| Ok([b.clone(), a.add(b)?]), [one.clone(), one])?;
/// assert_eq!(tenth.item::<i32>().await?, 55);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn for_loop<T: AsRef<[Tensor]> + TryFrom<Vec<Tensor>>>(
    count: usize,
    body: impl FnOnce(T) -> Result<T>,
    inputs: T,
) -> Result<T> {
    let body: Work<'_> =
        Box::new(|inputs| Ok(body(from_list("for_loop", inputs)?)?.as_ref().into()));
    from_list("for_loop", repeat(count, body, inputs.as_ref())?)
}

fn repeat(count: usize, body: Work<'_>, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    const OP: &str = "for_loop";
    let body = Body::trace(OP, Usage::Plain, inputs, body)?;
    require_alike(OP, "its inputs and the body's results", inputs, &body.results)?;
    let has_gradient = body.function.passes_gradients(inputs);
    let nodes = body.function.nodes().max(1) * if has_gradient { WITH_GRADIENT } else { 1 };
    require!(
        count <= MAX_LOOP_NODES / nodes,
        OP,
        "{count} iterations of {nodes} ops are more than {MAX_LOOP_NODES} ops; compile a shorter loop, \
         and call it several times"
    );
    body.run(count, inputs, None)
}
