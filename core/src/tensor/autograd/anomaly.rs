//! Finds the first op that makes a NaN.
//!
//! Only what the program itself calls is checked, and not the ops that those are made of, whose NaN may well be selected away.
//! The checks are lazy like any op, and are all read at the end.

use std::{cell::RefCell, marker::PhantomData, panic::Location, sync::Arc};

use super::no_grad;
use crate::{
    ErrorKind, Result, Tensor,
    base::require,
    device::Node,
    eval,
    tensor::{scope, tape::Step},
};

/// One call of an op by the program.
pub(crate) struct Call {
    op: &'static str,
    place: String,
}

struct Check {
    /// There is none for the gradient of an op from before the watch.
    call: Option<Arc<Call>>,
    is_backward: bool,
    /// Whether the result has a NaN, and whether each input does.
    flags: Vec<Tensor>,
}

/// The call that is running, or whose gradient is.
struct Running {
    call: Option<Arc<Call>>,
    /// Nodes with lower ids are its inputs.
    start: u64,
    inputs: Vec<Tensor>,
    latest: Option<Tensor>,
}

#[derive(Default)]
struct Watch {
    checks: Vec<Check>,
    running: Option<Running>,
    place: Option<String>,
}

thread_local!(static WATCH: RefCell<Option<Watch>> = const { RefCell::new(None) });

fn with_watch<T>(work: impl FnOnce(&mut Watch) -> Option<T>) -> Option<T> {
    WATCH.with_borrow_mut(|watch| work(watch.as_mut()?))
}

/// While it lives, the ops that this thread calls are parts of one call.
pub(crate) struct Entered {
    is_checked: bool,
}

fn start(call: impl FnOnce(&Watch) -> Option<Arc<Call>>, is_checked: bool) -> Option<Entered> {
    with_watch(|watch| {
        watch.running.is_none().then(|| {
            watch.running = Some(Running {
                call: call(watch),
                start: Node::next_id(),
                inputs: Vec::new(),
                latest: None,
            });
            Entered { is_checked }
        })
    })
}

#[track_caller]
pub(crate) fn enter(op: &'static str) -> Option<Entered> {
    let location = Location::caller();
    start(
        |watch| {
            Some(Arc::new(Call {
                op,
                place: watch.place.clone().unwrap_or_else(|| location.to_string()),
            }))
        },
        true,
    )
}

/// For the work of a backward pass at one step of the tape.
pub(super) fn enter_step(step: &Step) -> Option<Entered> {
    start(|_| step.call.clone(), false)
}

impl Drop for Entered {
    fn drop(&mut self) {
        // An op's result is the last float that it computes.
        let made = with_watch(|watch| {
            let running = watch.running.as_mut().filter(|_| self.is_checked)?;
            Some((
                running.call.clone(),
                running.latest.take()?,
                std::mem::take(&mut running.inputs),
            ))
        });
        if let Some((call, result, inputs)) = made {
            check(call, false, [result].iter().chain(&inputs));
        }
        with_watch(|watch| watch.running.take());
    }
}

pub(crate) fn running_call() -> Option<Arc<Call>> {
    with_watch(|watch| watch.running.as_ref()?.call.clone())
}

/// Hears of every node that is added to the graph.
pub(crate) fn note(operands: &[&Tensor], result: &Tensor) {
    with_watch(|watch| {
        let running = watch.running.as_mut()?;
        let given =
            operands.iter().filter(|it| it.node().id < running.start && it.dtype().is_inexact());
        running.inputs.extend(given.map(|it| it.detach()));
        result.dtype().is_inexact().then(|| running.latest.replace(result.clone()))
    });
}

/// Checks a gradient if it leaves the steps of one call.
pub(super) fn note_gradient(step: &Step, input: &Step, grad: &Tensor) {
    let is_inside =
        step.call.as_ref().zip(input.call.as_ref()).is_some_and(|(a, b)| Arc::ptr_eq(a, b));
    if !is_inside && with_watch(|_| Some(())).is_some() {
        check(step.call.clone(), true, [grad].into_iter());
    }
}

fn check<'a>(
    call: Option<Arc<Call>>,
    is_backward: bool,
    tensors: impl Iterator<Item = &'a Tensor>,
) {
    // A stand-in has no data to look at. Nor can a GPU compare an f64 that it only moves.
    if !scope::is_tracing()
        && let Ok(flags) = no_grad(|| tensors.map(|it| it.isnan()?.any((), false)).collect())
    {
        with_watch(|watch| {
            watch.checks.push(Check { call, is_backward, flags });
            Some(())
        });
    }
}

/// Anomaly mode on this thread, for as long as it lives. [`detect_anomaly`] is the usual way to it.
#[must_use]
#[derive(Debug)]
pub struct AnomalyWatch(PhantomData<*const ()>);

impl AnomalyWatch {
    /// From now on the result of each op is checked, and so is each gradient that it passes back.
    pub fn start() -> Result<Self> {
        let is_first = WATCH.with_borrow_mut(|watch| {
            watch.is_none().then(|| *watch = Some(Watch::default())).is_some()
        });
        require!(is_first, "detect_anomaly", "it is on already");
        Ok(Self(PhantomData))
    }

    /// Where the next ops are called, for a program in another language.
    pub fn set_place(&self, place: String) {
        with_watch(|watch| watch.place.replace(place));
    }

    /// Ends it. The future runs all that was checked, and gives an [`ErrorKind::Anomaly`] for the first NaN.
    pub fn finish(self) -> impl Future<Output = Result<()>> + use<> {
        let checks = WATCH.take().unwrap_or_default().checks;
        async move {
            eval(&checks.iter().flat_map(|it| &it.flags).collect::<Vec<_>>()).await?;
            for Check { call, is_backward, flags } in checks {
                if !flags[0].item::<bool>().await? {
                    continue;
                }
                let mut was_given = false;
                for flag in &flags[1..] {
                    was_given |= flag.item::<bool>().await?;
                }
                let (op, place) = call
                    .map_or(("an op", "some place before anomaly mode".into()), |it| {
                        (it.op, it.place.clone())
                    });
                return Err(ErrorKind::Anomaly { op, place, is_backward, was_given }.into());
            }
            Ok(())
        }
    }
}

impl Drop for AnomalyWatch {
    fn drop(&mut self) {
        WATCH.take();
    }
}

/// Calls `work` at once, and then runs its ops. If one makes a NaN, forwards or in a backward pass, the error names the first
/// and where it was called. It does not look into a function that is traced, as by `compile` or `vmap`.
///
/// ```
/// # use coracle::{Device, Tensor, autograd::detect_anomaly};
/// # pollster::block_on(async {
/// let x = Tensor::from_slice(&[0f32, 4.], 2, &Device::cpu())?.with_grad()?;
/// let outcome = detect_anomaly(|| x.sqrt()?.mul(&x)?.sum((), false)?.backward()).await;
/// assert!(outcome.unwrap_err().to_string().starts_with("the gradient of sqrt, called at"));
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn detect_anomaly<T, W: FnOnce() -> Result<T>>(
    work: W,
) -> impl Future<Output = Result<T>> + use<T, W> {
    let begun = AnomalyWatch::start().and_then(|watch| Ok((work()?, watch.finish())));
    async move {
        let (result, checks) = begun?;
        checks.await.map(|()| result)
    }
}
