//! The recurrent layers. As a [`Layer`] each starts from zeros, and gives the output alone.

use super::{Layer, Module, RecurrentOptions, recurrent::Recurrent};
use crate::{Device, Result, Tensor};

/// The settings of an [`Lstm`].
pub type LstmOptions = RecurrentOptions;

/// What an [`Lstm`] carries from one step to the next. Both are [layers * directions, batch, width].
#[derive(Clone, Debug)]
pub struct LstmState {
    /// PyTorch's `h`.
    pub hidden: Tensor,
    /// PyTorch's `c`.
    pub cell: Tensor,
}

fn gates<const N: usize>(all: &Tensor) -> Result<[Tensor; N]> {
    Ok(all.chunk(N, -1)?.try_into().expect("the weights have rows for each gate"))
}

/// PyTorch's `LSTM`.
#[derive(Debug, Module)]
pub struct Lstm(#[module(name = "")] Recurrent);

impl Lstm {
    /// From `inputs` features to `width` in each direction.
    pub fn new(
        inputs: usize,
        width: usize,
        options: &LstmOptions,
        device: &Device,
    ) -> Result<Self> {
        Recurrent::new("Lstm", 4, [inputs, width], options, device).map(Self)
    }

    /// The last layer's output at every step, and the state after the last. `None` starts from zeros.
    #[coracle_derive::ops]
    pub fn run(&self, x: &Tensor, state: Option<&LstmState>) -> Result<(Tensor, LstmState)> {
        let state = [state.map(|it| &it.hidden), state.map(|it| &it.cell)];
        let (output, mut end) = self.0.run(x, &state, &|of_input, of_hidden, state| {
            let [input, forget, candidate, output] = gates(&of_hidden.add(of_input)?)?;
            let cell =
                forget.sigmoid()?.mul(&state[1])?.add(input.sigmoid()?.mul(candidate.tanh()?)?)?;
            Ok(vec![output.sigmoid()?.mul(cell.tanh()?)?, cell])
        })?;
        Ok((output, LstmState { cell: end.remove(1), hidden: end.remove(0) }))
    }
}

/// PyTorch's `GRU`.
#[derive(Debug, Module)]
pub struct Gru(#[module(name = "")] Recurrent);

impl Gru {
    /// From `inputs` features to `width` in each direction.
    pub fn new(
        inputs: usize,
        width: usize,
        options: &RecurrentOptions,
        device: &Device,
    ) -> Result<Self> {
        Recurrent::new("Gru", 3, [inputs, width], options, device).map(Self)
    }

    /// The last layer's output at every step, and the state [layers * directions, batch, width] after the last.
    /// `None` starts from zeros.
    #[coracle_derive::ops]
    pub fn run(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let (output, mut end) = self.0.run(x, &[state], &|of_input, of_hidden, state| {
            let ([reset, update, fresh], [own_reset, own_update, own_fresh]) =
                (gates(of_input)?, gates(of_hidden)?);
            let candidate = reset.add(own_reset)?.sigmoid()?.mul(own_fresh)?.add(fresh)?.tanh()?;
            Ok(vec![
                state[0]
                    .sub(&candidate)?
                    .mul(update.add(own_update)?.sigmoid()?)?
                    .add(candidate)?,
            ])
        })?;
        Ok((output, end.remove(0)))
    }
}

/// PyTorch's `RNN`.
#[derive(Debug, Module)]
pub struct Rnn {
    #[module(name = "")]
    layers: Recurrent,
    has_relu: bool,
}

impl Rnn {
    /// From `inputs` features to `width` in each direction, with tanh.
    pub fn new(
        inputs: usize,
        width: usize,
        options: &RecurrentOptions,
        device: &Device,
    ) -> Result<Self> {
        Ok(Self {
            layers: Recurrent::new("Rnn", 1, [inputs, width], options, device)?,
            has_relu: false,
        })
    }

    /// PyTorch's `nonlinearity="relu"`.
    #[must_use]
    pub fn with_relu(self) -> Self {
        Self { has_relu: true, ..self }
    }

    /// As [`Gru::run`].
    #[coracle_derive::ops]
    pub fn run(&self, x: &Tensor, state: Option<&Tensor>) -> Result<(Tensor, Tensor)> {
        let activate = if self.has_relu { Tensor::relu } else { Tensor::tanh };
        let (output, mut end) = self.layers.run(x, &[state], &|of_input, of_hidden, _| {
            Ok(vec![activate(&of_hidden.add(of_input)?)?])
        })?;
        Ok((output, end.remove(0)))
    }
}

macro_rules! layers {
    ($($type:ident),*) => {$(
        #[coracle_derive::ops]
        impl Layer for $type {
            fn forward(&self, x: &Tensor) -> Result<Tensor> {
                Ok(self.run(x, None)?.0)
            }
        }
    )*};
}
layers!(Lstm, Gru, Rnn);
