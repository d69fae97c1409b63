//! `RNN`, `GRU` and `LSTM`. The steps are unrolled.

use super::{Call, Op, Rule::Several, indexing::reversed, op};
use crate::{
    Result, Tensor,
    onnx::{graph::Attribute, value::Value},
};

const MAX_STEPS: usize = 1 << 16;

macro_rules! recurrent {
    ($more:literal) => {
        concat!(
            "activations:S=Sigmoid|Tanh|Relu clip:f direction:s=forward|reverse|bidirectional hidden_size:i layout:i=0|1",
            $more
        )
    };
}

pub(super) const OPS: &[Op] = &[
    op("RNN", 7, "TTTttt", recurrent!(""), Several(|call| run(call, 1, &["Tanh"]))),
    op(
        "GRU",
        7,
        "TTTttt",
        recurrent!(" linear_before_reset:i"),
        Several(|call| run(call, 3, &["Sigmoid", "Tanh"])),
    ),
    op(
        "LSTM",
        7,
        "TTTttttt",
        recurrent!(" input_forget:i=0"),
        Several(|call| run(call, 4, &["Sigmoid", "Tanh", "Tanh"])),
    ),
];

/// One direction of a layer.
struct Cell<'a> {
    call: &'a Call<'a>,
    gates: usize,
    activations: &'a [&'a str],
    recurrence: Tensor,
    bias: Tensor,
    peepholes: Option<Tensor>,
}

impl Cell<'_> {
    fn activate(&self, which: usize, x: Tensor) -> Result<Tensor> {
        // An LSTM's cell state is not clipped.
        let limit = self.call.given_float("clip").filter(|_| which < 2);
        let x = limit.map_or(Ok(x.clone()), |it| x.clamp(-it, it))?;
        match self.activations[which] {
            "Sigmoid" => x.sigmoid(),
            "Relu" => x.relu(),
            _ => x.tanh(),
        }
    }

    /// `input` is [batch, gates * hidden]. The state is the output, and an LSTM's cell.
    fn step(&self, input: &Tensor, [hidden, cell]: &[Tensor; 2]) -> Result<[Tensor; 2]> {
        let size = hidden.shape()[1];
        let gate = |of: &Tensor, dim, at: usize| of.narrow(dim, (at * size) as isize, size);
        let recurrent = hidden.linear(&self.recurrence, Some(&self.bias))?;
        let sum = |at| gate(input, 1, at)?.add(gate(&recurrent, 1, at)?);
        match self.gates {
            1 => Ok([self.activate(0, sum(0)?)?, cell.clone()]),
            3 => {
                let (update, reset) = (self.activate(0, sum(0)?)?, self.activate(0, sum(1)?)?);
                let recalled = match self.call.flag("linear_before_reset") {
                    true => reset.mul(gate(&recurrent, 1, 2)?)?,
                    false => reset
                        .mul(hidden)?
                        .linear(&gate(&self.recurrence, 0, 2)?, Some(&gate(&self.bias, 0, 2)?))?,
                };
                Ok([
                    self.activate(1, gate(input, 1, 2)?.add(recalled)?)?.lerp(hidden, update)?,
                    cell.clone(),
                ])
            }
            _ => {
                let opened = |at, cell: &Tensor| match &self.peepholes {
                    Some(it) => self.activate(0, sum(at)?.add(gate(it, 0, at)?.mul(cell)?)?),
                    None => self.activate(0, sum(at)?),
                };
                let cell = opened(2, cell)?
                    .mul(cell)?
                    .add(opened(0, cell)?.mul(self.activate(1, sum(3)?)?)?)?;
                Ok([opened(1, &cell)?.mul(self.activate(2, cell.clone())?)?, cell])
            }
        }
    }

    /// The outputs of all steps, and the last state. An example that has ended gives zeros.
    fn scan(
        &self,
        inputs: &Tensor,
        mut state: [Tensor; 2],
        lengths: Option<&Tensor>,
    ) -> Result<[Tensor; 3]> {
        let mut outputs = Vec::new();
        for (time, input) in (0i64..).zip(inputs.unbind(0)?) {
            let [hidden, cell] = self.step(&input, &state)?;
            let goes_on = lengths.map(|it| it.gt(time)?.unsqueeze(1)).transpose()?;
            let or = |new: &Tensor, old: &Tensor| {
                goes_on.as_ref().map_or(Ok(new.clone()), |it| it.where_cond(new, old))
            };
            outputs.push(or(&hidden, &hidden.zeros_like())?);
            state = [or(&hidden, &state[0])?, or(&cell, &state[1])?];
        }
        let [hidden, cell] = state;
        Ok([Tensor::stack(&outputs, 0)?, hidden, cell])
    }
}

fn run(call: &Call<'_>, gates: usize, usual: &[&str]) -> Result<Vec<Value>> {
    let time_first = |it: Tensor| if call.flag("layout") { it.transpose(0, 1) } else { Ok(it) };
    let (x, weights, recurrence) = (time_first(call.tensor(0)?)?, call.tensor(1)?, call.tensor(2)?);
    let (direction, size, lengths) =
        (call.text("direction", ""), recurrence.size(-1)?, call.optional(4)?);
    let count = 1 + usize::from(direction == "bidirectional");
    let names: Vec<_> = match call.attribute("activations") {
        Some(Attribute::Texts(names)) => names.iter().map(String::as_str).collect(),
        _ => usual.repeat(count),
    };
    let zeros = |shape: &[usize]| {
        Tensor::zeros(shape, call.value(0).element.dtype().widened(), call.device)
    };
    let biases = call.optional(3)?.map_or_else(|| zeros(&[count, 2 * gates * size]), Ok)?;
    ensure!(
        x.ndim() == 3
            && weights.shape() == [count, gates * size, x.shape()[2]]
            && recurrence.shape() == [count, gates * size, size]
            && biases.shape() == [count, 2 * gates * size]
            && call.int("hidden_size", size as i64) == size as i64
            && names.len() >= usual.len() * count,
        "{x:?}, its weights and its attributes do not fit together"
    );
    ensure!(x.shape()[0] <= MAX_STEPS, "it takes at most {MAX_STEPS} steps");

    let mut results = [Vec::new(), Vec::new(), Vec::new()];
    for side in 0..count {
        let own = |it: &Tensor| it.select(0, side as isize);
        let turned = |it: Tensor| match &lengths {
            _ if side == 0 && direction != "reverse" => Ok(it),
            Some(lengths) => reversed(&it, lengths, [1, 0]),
            None => it.flip(0),
        };
        let biases = own(&biases)?.unflatten(0, [2, gates * size])?;
        let (bias, peepholes) =
            (biases.select(0, 1)?, call.optional(7)?.as_ref().map(own).transpose()?);
        let activations = &names[side * usual.len()..];
        let cell =
            Cell { call, gates, activations, recurrence: own(&recurrence)?, bias, peepholes };
        let shape = [x.shape()[1], size];
        let [hidden, memory] = [5, 6].map(|at| match call.optional(at)? {
            Some(given) => own(&time_first(given)?)?.expand(shape),
            None => zeros(&shape),
        });
        let inputs = turned(x.linear(&own(&weights)?, Some(&biases.select(0, 0)?))?)?;
        let [outputs, hidden, memory] = cell.scan(&inputs, [hidden?, memory?], lengths.as_ref())?;
        results
            .iter_mut()
            .zip([turned(outputs)?, hidden, memory])
            .for_each(|(all, it)| all.push(it));
    }
    let outputs = Tensor::stack(&results[0], 1)?;
    let mut all = vec![call.like_first(&if call.flag("layout") {
        outputs.permute([2, 0, 1, 3])?
    } else {
        outputs
    })?];
    for states in &results[1..if gates == 4 { 3 } else { 2 }] {
        all.push(call.like_first(&time_first(Tensor::stack(states, 0)?)?)?);
    }
    Ok(all)
}
