//! Long short-term memory.

use super::{Dropout, Layer, Module, Parameter, Visitor, init};
use crate::{Device, Result, Tensor, base::require};

/// The settings of an [`Lstm`]. By default it has one layer and one direction, and time comes first.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct LstmOptions {
    layers: usize,
    directions: usize,
    batch_first: bool,
    dropout: f64,
}

impl Default for LstmOptions {
    fn default() -> Self {
        Self { layers: 1, directions: 1, batch_first: false, dropout: 0.0 }
    }
}

impl LstmOptions {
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

/// What an [`Lstm`] carries from one step to the next. Both are [layers * directions, batch, width].
#[derive(Clone, Debug)]
pub struct LstmState {
    /// PyTorch's `h`.
    pub hidden: Tensor,
    /// PyTorch's `c`.
    pub cell: Tensor,
}

/// One layer in one direction: the parameters that [`NAMES`] lists.
#[derive(Debug)]
struct Cell([Parameter; 4]);

const NAMES: [&str; 4] = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

impl Cell {
    /// The output for all of `x` [time, batch, inputs], and the last state.
    fn run(&self, x: &Tensor, mut state: LstmState) -> Result<(Tensor, LstmState)> {
        let [from_input, from_hidden, input_bias, hidden_bias] =
            self.0.each_ref().map(Parameter::tensor);
        let mut outputs = Vec::new();
        for gates in x.linear(&from_input, Some(&input_bias.add(hidden_bias)?))?.unbind(0)? {
            let gates = state.hidden.linear(&from_hidden, None)?.add(gates)?.chunk(4, -1)?;
            let [input, forget, candidate, output] = &gates[..] else {
                unreachable!("there are four gates")
            };
            let cell = forget
                .sigmoid()?
                .mul(&state.cell)?
                .add(input.sigmoid()?.mul(candidate.tanh()?)?)?;
            state = LstmState { hidden: output.sigmoid()?.mul(cell.tanh()?)?, cell };
            outputs.push(state.hidden.clone());
        }
        Ok((Tensor::stack(&outputs, 0)?, state))
    }
}

/// PyTorch's `LSTM`. As a [`Layer`] it starts from zeros, and gives the output alone.
#[derive(Debug)]
pub struct Lstm {
    /// By layer, and then direction.
    cells: Vec<Cell>,
    width: usize,
    options: LstmOptions,
    dropout: Dropout,
}

impl Lstm {
    /// From `inputs` features to `width` in each direction.
    pub fn new(
        inputs: usize,
        width: usize,
        options: &LstmOptions,
        device: &Device,
    ) -> Result<Self> {
        require!(width > 0 && options.layers > 0, "Lstm", "it needs a width and a layer");
        let start = |shape: &[usize]| {
            Parameter::new(init::uniform(shape, (width as f64).powf(-0.5), device)?)
        };
        let cell = |at: usize| {
            let (inputs, gates) = (
                if at < options.directions { inputs } else { options.directions * width },
                4 * width,
            );
            Ok(Cell([
                start(&[gates, inputs])?,
                start(&[gates, width])?,
                start(&[gates])?,
                start(&[gates])?,
            ]))
        };
        let cells = (0..options.layers * options.directions).map(cell).collect::<Result<_>>()?;
        Ok(Self { cells, width, options: *options, dropout: Dropout::new(options.dropout) })
    }

    /// The last layer's output at every step, and the state after the last. `None` starts from zeros.
    pub fn run(&self, x: &Tensor, state: Option<&LstmState>) -> Result<(Tensor, LstmState)> {
        let time = isize::from(self.options.batch_first);
        require!(
            x.ndim() == 3 && x.size(time)? > 0,
            "Lstm",
            "shape {:?} needs three dimensions, and a step of time",
            x.shape()
        );
        let mut x = x.transpose(0, time)?;
        let zeros =
            Tensor::zeros([self.cells.len(), x.size(1)?, self.width], x.dtype(), x.device())?;
        let [hidden, cell] = state.map_or([&zeros; 2], |state| [&state.hidden, &state.cell]);
        let fits = hidden.shape() == zeros.shape() && cell.shape() == zeros.shape();
        require!(
            fits,
            "Lstm",
            "the state is {:?} and {:?}, and must be {:?}",
            hidden.shape(),
            cell.shape(),
            zeros.shape()
        );

        let (mut hiddens, mut cells) = (hidden.unbind(0)?, cell.unbind(0)?);
        for (layer, directions) in self.cells.chunks(self.options.directions).enumerate() {
            let input = if layer > 0 { self.dropout.forward(&x)? } else { x };
            let mut outputs = Vec::new();
            for (direction, cell) in directions.iter().enumerate() {
                let at = layer * directions.len() + direction;
                let in_order = |x: &Tensor| if direction == 0 { Ok(x.clone()) } else { x.flip(0) };
                let start = LstmState { hidden: hiddens[at].clone(), cell: cells[at].clone() };
                let (output, last) = cell.run(&in_order(&input)?, start)?;
                (hiddens[at], cells[at]) = (last.hidden, last.cell);
                outputs.push(in_order(&output)?);
            }
            x = if outputs.len() == 1 { outputs.remove(0) } else { Tensor::cat(&outputs, -1)? };
        }
        let state =
            LstmState { hidden: Tensor::stack(&hiddens, 0)?, cell: Tensor::stack(&cells, 0)? };
        Ok((x.transpose(0, time)?, state))
    }
}

impl Module for Lstm {
    fn visit(&self, visitor: &mut Visitor<'_>) {
        let directions = self.options.directions;
        for (at, Cell(parameters)) in self.cells.iter().enumerate() {
            let suffix = format!("_l{}{}", at / directions, ["", "_reverse"][at % directions]);
            NAMES
                .iter()
                .zip(parameters)
                .for_each(|(name, it)| visitor.child(&format!("{name}{suffix}"), it));
        }
        visitor.child("dropout", &self.dropout);
    }
}

impl Layer for Lstm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.run(x, None)?.0)
    }
}
