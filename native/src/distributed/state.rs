//! Makes ranks start alike, and moves an optimizer's state between them.

use coracle::{
    Error, Result, RngState, Tensor,
    nn::{Buffer, Module, Parameter},
    optim::{Optimizer, OptimizerState, ParameterState},
};
use serde_json::{Value, from_value, json};

use super::{World, buckets};

/// A line for each thing in which ranks must not differ.
pub(super) fn describe(model: &dyn Module, optimizer: &Optimizer) -> String {
    let of = |it: &Tensor| format!("{} {:?}", it.dtype(), it.shape());
    let parameters = model.named_parameters().into_iter().map(|(name, it)| {
        let frozen = if it.requires_grad() { "" } else { ", frozen" };
        format!("{name} ({}{frozen})", of(&it.tensor()))
    });
    let buffers = model
        .named_buffers()
        .into_iter()
        .map(|(name, it)| format!("{name} ({})", of(&it.tensor())));
    let (rules, schedule) = optimizer.settings();
    let trained = optimizer.parameters().into_iter().zip(rules);
    let trained = trained.map(|(it, rule)| format!("{rule:?} for {}", of(&it.tensor())));
    let lines = parameters.chain(buffers).chain(trained).chain([format!("{schedule:?}")]);
    lines.collect::<Vec<_>>().join("\n")
}

/// For each parameter, the rank that holds its state. The largest go first, each to the rank that has least.
pub(super) fn owners(parameters: &[Parameter], ranks: usize) -> Vec<usize> {
    let len = |at: usize| parameters[at].tensor().numel();
    let mut order: Vec<_> = (0..parameters.len()).collect();
    order.sort_by_key(|&at| (!parameters[at].requires_grad(), std::cmp::Reverse(len(at))));
    let (mut owners, mut loads) = (vec![0; parameters.len()], vec![0; ranks]);
    for at in order {
        owners[at] = (0..ranks).min_by_key(|&rank| loads[rank]).unwrap_or(0);
        loads[owners[at]] += len(at);
    }
    owners
}

pub(super) fn share_parameters(world: &World, parameters: &[Parameter], root: usize) -> Result<()> {
    let values = parameters.iter().map(|it| it.tensor().detach()).collect();
    let values = buckets::broadcast(world, values, root)?;
    parameters.iter().zip(values).try_for_each(|(parameter, value)| parameter.set(&value))
}

pub(super) fn share_buffers(world: &World, buffers: &[Buffer]) -> Result<()> {
    let values = buckets::broadcast(world, buffers.iter().map(Buffer::tensor).collect(), 0)?;
    buffers
        .iter()
        .zip(values)
        .filter(|_| world.rank() > 0)
        .try_for_each(|(buffer, value)| buffer.set(&value))
}

fn share_json(world: &World, json: &Value, root: usize) -> Result<Value> {
    serde_json::from_str(&world.broadcast_text(&json.to_string(), root)).map_err(garbled)
}

fn garbled(error: serde_json::Error) -> Error {
    Error::invalid("distributed", format!("the ranks run different versions of coracle ({error})"))
}

/// Gives every rank the step count and learning rates of rank 0, and a random stream of its own, so
/// that dropout differs between them.
pub(super) fn share_counters(
    world: &World,
    state: &mut OptimizerState,
    parameters: &[Parameter],
) -> Result<()> {
    let rates: Vec<_> = state.learning_rates.iter().map(|it| it.to_bits()).collect();
    let RngState { seed, draws } = parameters[0].tensor().device().rng_state();
    let shared = share_json(world, &json!((state.steps, rates, seed, draws)), 0)?;
    let (steps, rates, seed, draws): (u64, Vec<u64>, u64, u64) =
        from_value(shared).map_err(garbled)?;
    (state.steps, state.learning_rates) = (steps, rates.into_iter().map(f64::from_bits).collect());
    let mut devices = Vec::new();
    for device in parameters.iter().map(|it| it.tensor().device().clone()) {
        if !devices.contains(&device) {
            let stream = (world.rank() + devices.len() * world.size()) as u64;
            device.set_rng_state(RngState {
                seed: seed ^ stream.wrapping_mul(0xd1b5_4a32_d192_ed03),
                draws,
            });
            devices.push(device);
        }
    }
    Ok(())
}

/// What rank `root` remembers of the parameters at some places.
pub(super) fn share_states(
    world: &World,
    (state, parameters): (&OptimizerState, &[Parameter]),
    places: &[usize],
    root: usize,
) -> Result<Vec<ParameterState>> {
    let own = || places.iter().map(|&at| &state.parameters[at]);
    let header = own().map(|it| (it.steps, it.tensors.iter().map(|it| &it.0).collect::<Vec<_>>()));
    let header = share_json(world, &json!(header.collect::<Vec<_>>()), root)?;
    let header: Vec<(u64, Vec<String>)> = from_value(header).map_err(garbled)?;

    let mut tensors = Vec::new();
    for ((own, &at), (_, names)) in own().zip(places).zip(&header) {
        let value = parameters[at].tensor();
        match world.rank() == root {
            true => tensors.extend(own.tensors.iter().map(|it| it.1.clone())),
            false => tensors.extend(vec![
                Tensor::zeros(
                    value.shape(),
                    value.dtype().widened(),
                    value.device()
                )?;
                names.len()
            ]),
        }
    }
    let mut tensors = buckets::broadcast(world, tensors, root)?.into_iter();
    let of = |(steps, names): (u64, Vec<String>)| ParameterState {
        steps,
        tensors: names.into_iter().zip(tensors.by_ref()).collect(),
    };
    Ok(header.into_iter().map(of).collect())
}
