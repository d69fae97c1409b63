//! A compiled function, with a recording for each kind of call.

use std::{fmt, time::Duration};

use rustc_hash::FxHashSet;
use web_time::Instant;

use super::{
    recording::{Draft, OP, Recording, exclusive},
    state::{Cells, Signature, State},
};
use crate::{
    Device, Error, Result, Tensor,
    base::require,
    nn::{Buffer, Module},
    optim::Optimizer,
    tensor::{scope, tape::is_recording},
};

/// Past so many, the trace that was used longest ago is dropped.
const MAX_RECORDINGS: usize = 64;

/// A function that is traced at its first call, and replayed by later ones.
pub struct Compiled<F> {
    function: F,
    cells: Cells,
    /// The last was used last.
    recordings: Vec<(Signature, Recording)>,
    compilations: usize,
    compile_time: Duration,
}

/// Has a function traced once for each set of input shapes. A later call runs that program, and builds
/// no graph. Random ops draw afresh each time, just as they would without it.
///
/// Whatever changes must be an input, or a parameter or buffer of its [state](Compiled::with_state).
/// Any other tensor or number that the function uses is a constant. It cannot read a tensor.
///
/// ```
/// use coracle::{Device, Reduction, Tensor, compile, nn::*, optim::*};
///
/// # pollster::block_on(async {
/// let device = Device::cpu();
/// let model = Linear::new(4, 1, &device)?;
/// let mut optimizer = Optimizer::new(model.parameters(), AdamW::new(1e-2))?;
/// let mut train = compile(|inputs| {
///     let loss = model.forward(&inputs[0])?.mse_loss(&inputs[1], Reduction::Mean)?;
///     loss.backward()?;
///     Ok(vec![loss])
/// })
/// .with_state(&model);
/// for _ in 0..10 {
///     let x = Tensor::randn([32, 4], &device)?;
///     train.step(&mut optimizer, &[&x, &x.sum(1, true)?]).await?;
/// }
/// assert_eq!(train.compilations(), 1);
/// # Ok::<(), coracle::Error>(()) }).unwrap();
/// ```
pub fn compile<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>>>(function: F) -> Compiled<F> {
    let (cells, recordings, compile_time) = Default::default();
    Compiled { function, cells, recordings, compilations: 0, compile_time }
}

impl<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>>> Compiled<F> {
    /// Lets the function use and change a module's parameters, gradients and buffers. It is traced
    /// again when the module goes from training to evaluation, or a parameter is frozen.
    #[must_use]
    pub fn with_state(mut self, module: &dyn Module) -> Self {
        self.cells.add(module);
        self.recordings.clear();
        self
    }

    /// Runs the function. No gradient flows through its results, so call `backward` within it.
    pub async fn call(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.run(None, inputs).await
    }

    /// Runs the function and [`Optimizer::step_and_zero_grad`] as one program. The optimizer's
    /// parameters are state too, and its learning rates may change freely. A failure, or dropping the
    /// future, has the effects that it has on [`Optimizer::step`].
    pub async fn step(
        &mut self,
        optimizer: &mut Optimizer,
        inputs: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        self.run(Some(optimizer), inputs).await.map_err(|error| optimizer.explain(error))
    }

    async fn run(
        &mut self,
        optimizer: Option<&mut Optimizer>,
        given: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        let mut state = State::new(&self.cells, optimizer);
        let (inputs, device) = prepared(given, &state)?;
        let signature = state.signature(&inputs, device.as_ref());
        let recording = match self.recordings.iter().rposition(|it| it.0 == signature) {
            Some(at) => self.recordings.remove(at).1,
            None => {
                let started = Instant::now();
                let draft = Draft::of(&mut self.function, &inputs, &state, &signature)?;
                let recording = draft.finish(device).await?;
                self.compilations += 1;
                self.compile_time += started.elapsed();
                recording
            }
        };
        if self.recordings.len() == MAX_RECORDINGS {
            self.recordings.remove(0);
        }
        self.recordings.push((signature, recording));
        let (_, recording) = &self.recordings[self.recordings.len() - 1];
        let outcome = recording.run(&inputs, &mut state).await;
        self.compile_time += recording.replay.take_compile_time();
        outcome
    }
}

/// The inputs as a program takes them, and the device if they or the state have one.
fn prepared(given: &[&Tensor], state: &State<'_>) -> Result<(Vec<Tensor>, Option<Device>)> {
    scope::refuse_reading()?;
    let cells = state.slots().into_iter().filter_map(|slot| state.get(slot));
    let mut devices =
        given.iter().map(|it| it.device().clone()).chain(cells.map(|it| it.device().clone()));
    let device = devices.next();
    if let (Some(device), Some(other)) = (&device, devices.find(|it| Some(it) != device.as_ref())) {
        return Err(Error::invalid(
            OP,
            format!("it runs on one device, and has {device} and {other}"),
        ));
    }
    require!(
        !is_recording() || given.iter().all(|it| !it.requires_grad()),
        OP,
        "no gradient flows back to its inputs; detach them, or take the gradient within the function"
    );
    let mut seen = FxHashSet::default();
    let inputs = given.iter().map(|it| exclusive(&it.detach(), &mut seen));
    Ok((inputs.collect::<Result<_>>()?, device))
}

impl<F> Compiled<F> {
    /// How often the function was traced.
    pub fn compilations(&self) -> usize {
        self.compilations
    }

    /// The time that tracing, planning and compiling shaders have taken in all.
    pub fn compile_time(&self) -> Duration {
        self.compile_time
    }

    /// A buffer of its state, by its name in the state dict. [`Buffer::set`] overwrites it for the
    /// next call, with no new compilation.
    pub fn buffer(&self, name: &str) -> Result<&Buffer> {
        let buffers = &self.cells.buffers;
        match buffers.iter().filter(|it| it.0 == name).collect::<Vec<_>>()[..] {
            [(_, buffer)] => Ok(buffer),
            _ => {
                let names: Vec<_> = buffers.iter().map(|it| &it.0).collect();
                Err(Error::invalid(
                    OP,
                    format!("its buffers {names:?} do not have {name} just once"),
                ))
            }
        }
    }
}

impl<F> fmt::Debug for Compiled<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Compiled({} traces)", self.recordings.len())
    }
}
