//! A compiled function, with a recording for each kind of call.

use std::{fmt, time::Duration};

use web_time::Instant;

use super::{
    draft::Draft,
    recording::{OP, Recording},
    state::{Cells, Signature, State},
};
use crate::{
    Device, Error, Result, Scalar, Tensor,
    base::require,
    nn::{Buffer, Module},
    optim::Optimizer,
    tensor::{scope, tape::is_recording},
};

const USUAL_TRACES: usize = 64;

/// A function that is traced at its first call, and replayed by later ones.
pub struct Compiled<F> {
    function: F,
    cells: Cells,
    /// The last was used last.
    recordings: Vec<(Signature, Recording)>,
    most_traces: usize,
    compilations: usize,
    compile_time: Duration,
}

/// Has a function traced once for each set of input shapes. A later call runs that program, and builds
/// no graph. Random ops draw afresh each time, just as they would without it.
///
/// Whatever changes must be an input, a [scalar](Compiled::call_with), or a parameter or buffer of its
/// [state](Compiled::with_state). Any other tensor or number that the function uses is a constant. It
/// cannot read a tensor.
///
/// A call does not wait for a GPU. So if an index that the GPU has computed is out of range, the
/// device's next read reports it. That call, and all that were made behind it, change no state.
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
    Compiled {
        function,
        cells,
        recordings,
        most_traces: USUAL_TRACES,
        compilations: 0,
        compile_time,
    }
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

    /// Has it keep so many traces, in place of 64, and at least one. Past that, the one that was used
    /// longest ago is dropped.
    #[must_use]
    pub fn keeping(self, traces: usize) -> Self {
        Self { most_traces: traces.max(1), ..self }
    }

    /// Runs the function. No gradient flows through its results, so call `backward` within it.
    pub async fn call(&mut self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        self.call_with(inputs.iter().copied().cloned().collect(), &[]).await
    }

    /// A [`call`](Self::call) with numbers that may change freely. The function gets them after its
    /// inputs, as 0-d tensors.
    ///
    /// It takes the inputs over. One that nothing else holds may be updated in place.
    ///
    /// ```
    /// # use coracle::{DType, Device, Tensor, compile};
    /// # pollster::block_on(async {
    /// let mut write = compile(|it| Ok(vec![it[0].slice_scatter_at(&it[2].reshape(1)?, 0, &it[1])?]));
    /// let mut list = vec![Tensor::zeros(3, DType::F32, &Device::cpu())?];
    /// for at in 0..3 {
    ///     list = write.call_with(list, &[at.into(), (0.5 * f64::from(at)).into()]).await?;
    /// }
    /// assert_eq!((list[0].to_vec::<f32>().await?, write.compilations()), (vec![0., 0.5, 1.], 1));
    /// # Ok::<(), coracle::Error>(()) }).unwrap();
    /// ```
    pub async fn call_with(
        &mut self,
        inputs: Vec<Tensor>,
        scalars: &[Scalar],
    ) -> Result<Vec<Tensor>> {
        self.run(None, inputs, scalars).await
    }

    /// Runs the function and [`Optimizer::step_and_zero_grad`] as one program. The optimizer's
    /// parameters are state too, and its learning rates may change freely. A failure, or dropping the
    /// future, has the effects that it has on [`Optimizer::step`].
    pub async fn step(
        &mut self,
        optimizer: &mut Optimizer,
        inputs: &[&Tensor],
    ) -> Result<Vec<Tensor>> {
        self.step_with(optimizer, inputs.iter().copied().cloned().collect(), &[]).await
    }

    /// A [`step`](Self::step) that takes what [`call_with`](Self::call_with) does.
    pub async fn step_with(
        &mut self,
        optimizer: &mut Optimizer,
        inputs: Vec<Tensor>,
        scalars: &[Scalar],
    ) -> Result<Vec<Tensor>> {
        self.run(Some(optimizer), inputs, scalars).await.map_err(|error| optimizer.explain(error))
    }

    async fn run(
        &mut self,
        optimizer: Option<&mut Optimizer>,
        given: Vec<Tensor>,
        scalars: &[Scalar],
    ) -> Result<Vec<Tensor>> {
        scope::refuse_reading()?;
        let mut state = State::new(&self.cells, optimizer);
        state.device = device_of(&given, &state)?;
        let inputs = prepared(given)?;
        let signature = state.signature(&inputs, scalars);
        let recording = match self.recordings.iter().rposition(|it| it.0 == signature) {
            Some(at) => self.recordings.remove(at).1,
            None => {
                let started = Instant::now();
                let draft = Draft::of(&mut self.function, &inputs, &state, &signature)?;
                let recording = draft.finish(state.device.clone()).await?;
                self.compilations += 1;
                self.compile_time += started.elapsed();
                recording
            }
        };
        self.recordings.drain(..(self.recordings.len() + 1).saturating_sub(self.most_traces));
        self.recordings.push((signature, recording));
        let (_, recording) = &self.recordings[self.recordings.len() - 1];
        let outcome = recording.run(inputs, scalars, &mut state).await;
        self.compile_time += recording.replay.take_compile_time();
        outcome
    }
}

/// That of the inputs and the cells, if there are any.
fn device_of(inputs: &[Tensor], state: &State<'_>) -> Result<Option<Device>> {
    let cells: Vec<_> = state.slots().into_iter().filter_map(|slot| state.get(slot)).collect();
    let mut devices = inputs.iter().chain(&cells).map(Tensor::device);
    let Some(device) = devices.next() else { return Ok(None) };
    match devices.find(|&it| it != device) {
        Some(other) => {
            Err(Error::invalid(OP, format!("it runs on one device, and has {device} and {other}")))
        }
        None => Ok(Some(device.clone())),
    }
}

/// The inputs as a program takes them.
fn prepared(given: Vec<Tensor>) -> Result<Vec<Tensor>> {
    require!(
        !is_recording() || given.iter().all(|it| !it.requires_grad()),
        OP,
        "no gradient flows back to its inputs; detach them, or take the gradient within the function"
    );
    given.into_iter().map(|it| it.with_step(None).contiguous()).collect()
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
