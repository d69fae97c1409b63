// Checkpoints, which Rust reads and writes.

import { refuse } from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import { Module } from "./nn/module.js";
import { Optimizer } from "./optim.js";
import { type FileSource, openFile } from "./safetensors.js";
import { handlesOn } from "./tensor.js";

/** The model's device, and what wasm takes: the names of its cells, those cells, and the optimizer. */
function stateOf(
  name: string,
  model: Module,
  optimizer: Optimizer | undefined,
): [Device, string[], Uint32Array, number | undefined] {
  if (!(model instanceof Module)) refuse(`${name}: model`, "a Module", model);
  if (optimizer !== undefined && !(optimizer instanceof Optimizer))
    refuse(`${name}: optimizer`, "an Optimizer", optimizer);
  const named = model.namedCells();
  const cells = named.map(([, cell]) => cell);
  const device = deviceOr(name, cells[0]?.device);
  if (optimizer && optimizer.device !== device)
    throw new CoracleError("invalid", `${name}: the optimizer has a parameter that the model lacks`);
  return [device, named.map(([key]) => key), handlesOn(name, device, cells), optimizer?.handle];
}

/**
 * A model's weights, and with an optimizer the state of its training, as one safetensors file.
 * The Rust crate reads and writes the same format.
 */
export async function saveCheckpoint(model: Module, optimizer?: Optimizer): Promise<Blob> {
  const [device, ...state] = stateOf("saveCheckpoint", model, optimizer);
  return device.wasm.saveCheckpoint(...state);
}

/**
 * Puts a model back as it was saved, and with an optimizer the training too. It also takes any
 * safetensors file with a state dict. On an error nothing is changed. Weights are read from the
 * file as they are needed, so it must not change.
 */
export async function loadCheckpoint(
  source: FileSource,
  model: Module,
  optimizer?: Optimizer,
): Promise<void> {
  const file = await openFile(source);
  const [device, ...state] = stateOf("loadCheckpoint", model, optimizer);
  await device.wasm.loadCheckpoint(...file, device.handle, ...state);
}
