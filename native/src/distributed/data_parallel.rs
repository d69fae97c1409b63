//! An optimizer whose gradients are averaged over the ranks.

use coracle::{
    ByteSize, Checkpoint, Compiled, DType, Error, ErrorKind, Result, Scalar, Tensor,
    nn::{Buffer, Module, Parameter},
    optim::{Optimizer, ParameterState},
};

use super::{World, buckets, state};
use crate::Wait;

const OP: &str = "DataParallel";

/// The settings of [`DataParallel`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ParallelOptions {
    bucket_size: ByteSize,
    gradient_dtype: DType,
    shards_state: bool,
}

impl Default for ParallelOptions {
    fn default() -> Self {
        Self { bucket_size: buckets::USUAL_SIZE, gradient_dtype: DType::F32, shards_state: false }
    }
}

impl ParallelOptions {
    /// How many bytes of gradients travel together; 16 MiB by default. A larger one travels alone.
    pub fn bucket_size(self, bucket_size: ByteSize) -> Self {
        Self { bucket_size, ..self }
    }

    /// With f16 or bf16, gradients travel in half the bytes. They are still summed in f32.
    pub fn gradient_dtype(self, gradient_dtype: DType) -> Self {
        Self { gradient_dtype, ..self }
    }

    /// Each parameter's optimizer state is kept by one rank, which updates it and sends it to the others.
    pub fn shard_state(self, shards_state: bool) -> Self {
        Self { shards_state, ..self }
    }
}

/// What the last step exchanged.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Traffic {
    /// The messages that the gradients took.
    pub buckets: usize,
    /// The bytes of gradients that were all-reduced.
    pub reduced: u64,
    /// The bytes of buffers, and with sharded state of parameters, that were broadcast.
    pub broadcast: u64,
}

/// Makes any [`Optimizer`] data-parallel. Each rank computes gradients on its share of a batch, and
/// all take the same step. To accumulate, call `backward` several times before it: nothing travels
/// until then.
#[derive(Debug)]
pub struct DataParallel<'a> {
    world: &'a World,
    optimizer: Optimizer,
    options: ParallelOptions,
    parameters: Vec<Parameter>,
    buffers: Vec<Buffer>,
    /// With sharded state, the places of each rank's parameters.
    shards: Vec<Vec<usize>>,
    traffic: Traffic,
}

fn no_state() -> ParameterState {
    ParameterState { steps: 0, tensors: Vec::new() }
}

impl<'a> DataParallel<'a> {
    /// Refuses ranks whose models, optimizers or options differ, and gives all the parameters, buffers and
    /// optimizer state of rank 0. So resume from a checkpoint first. Each rank's device then gets a
    /// random stream of its own.
    pub fn new(
        world: &'a World,
        model: &dyn Module,
        optimizer: Optimizer,
        options: ParallelOptions,
    ) -> Result<Self> {
        let dtype = options.gradient_dtype;
        if !matches!(dtype, DType::F32 | DType::F16 | DType::BF16) {
            return Err(Error::invalid(
                OP,
                format!("gradients travel in f32, f16 or bf16, not {dtype}"),
            ));
        }
        world.agree("their models or optimizers", &state::describe(model, &optimizer))?;
        world.agree("their options", &format!("{options:?}"))?;
        let parameters = optimizer.parameters();
        let buffers = model.named_buffers().into_iter().map(|(_, buffer)| buffer).collect();
        let mut shards = Vec::new();
        if options.shards_state && world.size() > 1 {
            let owners = state::owners(&parameters, world.size());
            let own = |rank| (0..owners.len()).filter(|&at| owners[at] == rank).collect();
            shards = (0..world.size()).map(own).collect();
        }
        let traffic = Traffic::default();
        let mut parallel = Self { world, optimizer, options, parameters, buffers, shards, traffic };
        if world.size() > 1 {
            parallel.start_alike(model)?;
        }
        Ok(parallel)
    }

    fn start_alike(&mut self, model: &dyn Module) -> Result<()> {
        let (world, mut all) = (self.world, model.parameters());
        // An optimizer may train more than the model has, such as a loss's own weights.
        let others = self.parameters.iter().filter(|&it| !all.contains(it));
        all.extend(others.cloned().collect::<Vec<_>>());
        state::share_parameters(world, &all, 0)?;
        state::share_buffers(world, &self.buffers)?;

        let mut state = self.optimizer.state();
        state::share_counters(world, &mut state, &self.parameters)?;
        let everything = [(0..self.parameters.len()).collect()];
        let shards = if self.shards.is_empty() { &everything[..] } else { &self.shards };
        for (owner, places) in shards.iter().enumerate() {
            let shared = state::share_states(world, (&state, &self.parameters), places, 0)?;
            let keeps = self.shards.is_empty() || owner == world.rank();
            for (&at, shared) in places.iter().zip(shared) {
                state.parameters[at] = if keeps { shared } else { no_state() };
            }
        }
        self.optimizer.set_state(&state)
    }

    /// The optimizer inside. With sharded state it has only this rank's part of that.
    pub fn optimizer(&self) -> &Optimizer {
        &self.optimizer
    }

    /// The same, to change its rules or its state. Every rank must make the same change.
    pub fn optimizer_mut(&mut self) -> &mut Optimizer {
        &mut self.optimizer
    }

    /// Sets a group's learning rate. Every rank must set the same.
    pub fn set_lr(&mut self, group: usize, lr: f64) -> Result<()> {
        self.optimizer.set_lr(group, lr)
    }

    /// What the last step exchanged.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }

    /// Averages the gradients, takes a step, clears them, and takes the buffers of rank 0.
    ///
    /// `count` is the number of examples that this rank's loss is the mean of. So the step is that of
    /// one process on the whole batch, however that was cut. With 0, this rank's gradients are ignored.
    ///
    /// The backward pass runs here, bucket by bucket, while earlier buckets travel. Reading the loss
    /// first would run all of it then, so read that afterwards.
    pub fn step(&mut self, count: usize) -> Result<()> {
        self.average(count)?;
        self.update()
    }

    /// Calls a compiled function that ends in `backward`, takes a [`step`](Self::step), and returns the
    /// function's results. On one rank the two are one program, as in [`Compiled::step_with`]. On several
    /// the gradients travel once all are computed.
    pub fn step_with<F: FnMut(&[Tensor]) -> Result<Vec<Tensor>>>(
        &mut self,
        function: &mut Compiled<F>,
        inputs: Vec<Tensor>,
        scalars: &[Scalar],
        count: usize,
    ) -> Result<Vec<Tensor>> {
        if self.world.size() == 1 && count > 0 {
            return function.step_with(&mut self.optimizer, inputs, scalars).wait();
        }
        let results = function.call_with(inputs, scalars).wait()?;
        self.step(count).map(|()| results)
    }

    /// A [`step`](Self::step) that first shows `decide` the averaged gradients, to clip them or to
    /// ask a [`GradScaler`](coracle::optim::GradScaler). It returns whether the step is taken, and must
    /// do the same on every rank. The gradients are cleared either way.
    pub fn step_if(
        &mut self,
        count: usize,
        decide: impl FnOnce(&Optimizer) -> Result<bool>,
    ) -> Result<bool> {
        self.average(count)?;
        let is_taken = decide(&self.optimizer)?;
        self.world.agree("whether to take a step", if is_taken { "yes" } else { "no" })?;
        if is_taken {
            self.update()?;
        } else {
            self.optimizer.zero_grad();
            self.share_buffers()?;
        }
        Ok(is_taken)
    }

    fn average(&mut self, count: usize) -> Result<()> {
        if count == 0 {
            self.optimizer.zero_grad();
        }
        if self.world.size() == 1 {
            return Ok(());
        }
        // Which gradients there are is known before any is computed.
        let flags = self.parameters.iter().flat_map(|it| [it.grad().is_some(), it.requires_grad()]);
        let numbers: Vec<_> =
            flags.map(|it| f64::from(u8::from(it))).chain([count as f64]).collect();
        let sums = self.world.sum(&numbers);
        // 16-bit gradients are divided by the number of ranks only once they are summed, or they would underflow.
        let ranks = if self.options.gradient_dtype == DType::F32 { 1 } else { self.world.size() };
        let share = (ranks * count) as f64 / sums[sums.len() - 1];

        let (mut used, mut shares) = (Vec::new(), Vec::new());
        for (parameter, &[users, trainers]) in self.parameters.iter().zip(sums.as_chunks().0).rev()
        {
            if trainers > 0.0 && trainers < self.world.size() as f64 {
                let message = format!("a {:?} is frozen on some ranks alone", parameter.tensor());
                return Err(Error::invalid(OP, message));
            }
            if users > 0.0 {
                let grad = parameter.grad().unwrap_or_else(|| parameter.tensor().zeros_like());
                shares.push(match grad.dtype().widened() {
                    DType::F32 => grad
                        .to_dtype(DType::F32)?
                        .mul(share)?
                        .to_dtype(self.options.gradient_dtype)?,
                    // A wider one travels as it is.
                    _ => grad.mul(share / ranks as f64)?,
                });
                used.push(parameter);
            }
        }
        // While parameters hold their gradients, the first eval would take all of them along.
        self.optimizer.zero_grad();
        let reduced = shares.iter().map(|it| it.dtype().bytes(it.numel())).sum();
        let (means, buckets) = buckets::reduce(self.world, shares, self.options.bucket_size)?;
        self.traffic = Traffic { buckets, reduced, broadcast: 0 };
        used.into_iter()
            .zip(means)
            .try_for_each(|(parameter, mean)| parameter.set_grad(Some(&mean)))
    }

    fn update(&mut self) -> Result<()> {
        let mut changed: Vec<Vec<Parameter>> = Vec::new();
        for (owner, places) in self.shards.iter().enumerate() {
            let own = places.iter().map(|&at| self.parameters[at].clone());
            changed.push(own.filter(|it| it.grad().is_some()).collect());
            if owner != self.world.rank() {
                changed[owner].iter().for_each(Parameter::zero_grad);
            }
        }
        self.optimizer.step_and_zero_grad().wait()?;
        self.share_changes(&changed).map_err(|cause| {
            let advice =
                "the step failed before all ranks had its parameters, so resume from a checkpoint";
            ErrorKind::Lost(format!("{advice} ({cause})")).into()
        })
    }

    /// `changed` has the parameters that each rank has updated for all.
    fn share_changes(&mut self, changed: &[Vec<Parameter>]) -> Result<()> {
        for (owner, parameters) in changed.iter().enumerate() {
            state::share_parameters(self.world, parameters, owner)?;
            let values = parameters.iter().map(Parameter::tensor);
            self.traffic.broadcast += values.map(|it| it.dtype().bytes(it.numel())).sum::<u64>();
        }
        self.share_buffers()
    }

    fn share_buffers(&mut self) -> Result<()> {
        let values = self.buffers.iter().filter(|_| self.world.size() > 1).map(Buffer::tensor);
        self.traffic.broadcast += values.map(|it| it.dtype().bytes(it.numel())).sum::<u64>();
        state::share_buffers(self.world, &self.buffers)
    }

    /// On rank 0 a whole checkpoint, which any number of ranks can resume. Every rank must call it.
    pub fn checkpoint(&mut self, model: &dyn Module) -> Result<Option<Checkpoint>> {
        let (own, is_first) = (self.optimizer.state(), self.world.rank() == 0);
        let mut whole = own.clone();
        for (owner, places) in self.shards.iter().enumerate().skip(1) {
            let shared = state::share_states(self.world, (&own, &self.parameters), places, owner)?;
            for (&at, shared) in places.iter().zip(shared).filter(|_| is_first) {
                whole.parameters[at] = shared;
            }
        }
        if !is_first {
            return Ok(None);
        }
        self.optimizer.set_state(&whole)?;
        let checkpoint = Checkpoint::of_training(model, &self.optimizer);
        self.optimizer.set_state(&own)?;
        checkpoint.map(Some)
    }
}
