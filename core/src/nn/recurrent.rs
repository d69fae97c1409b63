//! What the recurrent layers share: their parameters, and the walk over layers, directions and time.

use super::{Dropout, Layer, Module, Parameter, Visitor, init};
use crate::{Device, Result, Tensor, base::require};

/// The settings of a recurrent layer. By default it has one layer and one direction, and time comes first.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RecurrentOptions {
    layers: usize,
    directions: usize,
    batch_first: bool,
    dropout: f64,
}

impl Default for RecurrentOptions {
    fn default() -> Self {
        Self { layers: 1, directions: 1, batch_first: false, dropout: 0.0 }
    }
}

impl RecurrentOptions {
    /// How many layers are stacked.
    pub fn num_layers(self, layers: usize) -> Self {
        Self { layers, ..self }
    }

    /// Each layer also runs backwards, which doubles the width of its output.
    pub fn bidirectional(self, bidirectional: bool) -> Self {
        Self { directions: 1 + usize::from(bidirectional), ..self }
    }

    /// Inputs and outputs are [batch, time, width], and not [time, batch, width].
    pub fn batch_first(self, batch_first: bool) -> Self {
        Self { batch_first, ..self }
    }

    /// The probability of dropout between layers.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }
}

const NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/// One step: from the gates' shares of the input and of the hidden state, and the state, to the next state.
/// A state's first tensor is the hidden one.
type Advance<'a> = &'a dyn Fn(&Tensor, &Tensor, &[Tensor]) -> Result<Vec<Tensor>>;

#[derive(Debug)]
pub(super) struct Recurrent {
    name: &'static str,
    /// By layer, and then direction. Each has the parameters that [`NAMES`] lists.
    cells: Vec<[Parameter; 4]>,
    width: usize,
    options: RecurrentOptions,
    dropout: Dropout,
}

impl Recurrent {
    pub fn new(
        name: &'static str,
        gates: usize,
        [inputs, width]: [usize; 2],
        options: &RecurrentOptions,
        device: &Device,
    ) -> Result<Self> {
        require!(width > 0 && options.layers > 0, name, "it needs a width and a layer");
        let start = |shape: &[usize]| {
            Parameter::new(init::uniform(shape, (width as f64).powf(-0.5), device)?)
        };
        let cell = |at: usize| {
            let (inputs, rows) = (
                if at < options.directions { inputs } else { options.directions * width },
                gates * width,
            );
            Ok([start(&[rows, inputs])?, start(&[rows, width])?, start(&[rows])?, start(&[rows])?])
        };
        let cells = (0..options.layers * options.directions).map(cell).collect::<Result<_>>()?;
        Ok(Self { name, cells, width, options: *options, dropout: Dropout::new(options.dropout) })
    }

    /// The last layer's output at every step, and the state after the last. A part of the state that is `None` starts as zeros.
    pub fn run(
        &self,
        x: &Tensor,
        state: &[Option<&Tensor>],
        advance: Advance<'_>,
    ) -> Result<(Tensor, Vec<Tensor>)> {
        let time = isize::from(self.options.batch_first);
        require!(
            x.ndim() == 3 && x.size(time)? > 0,
            self.name,
            "shape {:?} needs three dimensions, and a step of time",
            x.shape()
        );
        let mut x = x.transpose(0, time)?;
        let zeros =
            Tensor::zeros([self.cells.len(), x.size(1)?, self.width], x.dtype(), x.device())?;
        let state: Vec<_> = state.iter().map(|it| it.unwrap_or(&zeros)).collect();
        for part in &state {
            require!(
                part.shape() == zeros.shape(),
                self.name,
                "the state is {:?}, and must be {:?}",
                part.shape(),
                zeros.shape()
            );
        }

        let mut ends = Vec::new();
        for (layer, directions) in self.cells.chunks(self.options.directions).enumerate() {
            let input = if layer > 0 { self.dropout.forward(&x)? } else { x };
            let mut outputs = Vec::new();
            for (direction, cell) in directions.iter().enumerate() {
                let in_order = |x: &Tensor| if direction == 0 { Ok(x.clone()) } else { x.flip(0) };
                let start = state
                    .iter()
                    .map(|it| it.select(0, ends.len() as isize))
                    .collect::<Result<_>>()?;
                let (output, end) = over_time(cell, &in_order(&input)?, start, advance)?;
                outputs.push(in_order(&output)?);
                ends.push(end);
            }
            x = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, -1)? };
        }
        let stacked =
            |part: usize| Tensor::stack(&ends.iter().map(|it| &it[part]).collect::<Vec<_>>(), 0);
        Ok((x.transpose(0, time)?, (0..state.len()).map(stacked).collect::<Result<_>>()?))
    }
}

/// The output for all of `x` [time, batch, inputs], and the last state.
fn over_time(
    cell: &[Parameter; 4],
    x: &Tensor,
    mut state: Vec<Tensor>,
    advance: Advance<'_>,
) -> Result<(Tensor, Vec<Tensor>)> {
    let [from_input, from_hidden, input_bias, hidden_bias] = cell.each_ref().map(Parameter::tensor);
    let mut outputs = Vec::new();
    for of_input in x.linear(&from_input, Some(&input_bias))?.unbind(0)? {
        state = advance(&of_input, &state[0].linear(&from_hidden, Some(&hidden_bias))?, &state)?;
        outputs.push(state[0].clone());
    }
    Ok((Tensor::stack(&outputs, 0)?, state))
}

impl Module for Recurrent {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let directions = self.options.directions;
        for (at, parameters) in self.cells.iter().enumerate() {
            let suffix = format!("_l{}{}", at / directions, ["", "_reverse"][at % directions]);
            NAMES
                .iter()
                .zip(parameters)
                .for_each(|(name, it)| visitor.child(&format!("{name}{suffix}"), it));
        }
        visitor.child("dropout", &self.dropout);
    }
}
