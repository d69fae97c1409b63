// The checkpoints that `core/src/checkpoint.rs` describes.

import { refuse } from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import { Module } from "./nn/module.js";
import { Optimizer } from "./optim.js";
import { type FileSource, loadSafetensors, saveSafetensors } from "./safetensors.js";
import { tidy } from "./scope.js";
import { handlesOn, Tensor } from "./tensor.js";

const VERSION = 1;
const OPTIMIZER = "optimizer/";

/** Each number has 64 bits, and so is held as its digits. */
interface Training {
  steps: string;
  learning_rate_bits: string[];
  parameter_steps: Record<string, string>;
  seed: string;
  draws: string;
}

/** The device, and the model's name for each of the optimizer's parameters. */
function namesIn(name: string, model: Module, optimizer: Optimizer | undefined): [Device, string[]] {
  if (!(model instanceof Module)) refuse(`${name}: model`, "a Module", model);
  if (optimizer !== undefined && !(optimizer instanceof Optimizer))
    refuse(`${name}: optimizer`, "an Optimizer", optimizer);
  const named = model.namedParameters();
  const known = new Map(named.map(([key, parameter]) => [parameter, key]));
  const names = optimizer?.parameters().map((parameter) => known.get(parameter)) ?? [];
  if (names.includes(undefined))
    throw new CoracleError("invalid", `${name}: the optimizer has a parameter that the model lacks`);
  return [deviceOr(name, (named[0] ?? model.namedBuffers()[0])?.[1].device), names as string[]];
}

/**
 * A model's weights, and with an optimizer the state of its training, as one safetensors file.
 * The Rust crate reads and writes the same format.
 */
export async function saveCheckpoint(model: Module, optimizer?: Optimizer): Promise<Blob> {
  const [device, names] = namesIn("saveCheckpoint", model, optimizer);
  return tidy(() => {
    const tensors = model.stateDict();
    let training = "null";
    if (optimizer) {
      const [rates, states] = device.wasm.optimizerState(optimizer.handle);
      const steps = states.map(([count, kinds], at) => {
        for (const [kind, handle] of kinds)
          tensors[`${OPTIMIZER}${names[at]}/${kind}`] = Tensor.adopt(handle, device);
        return [names[at], count];
      });
      const [bits, [seed, draws]] = [
        new BigUint64Array(new Float64Array(rates).buffer),
        device.wasm.rngState(device.handle),
      ];
      const numbers = `"steps":${optimizer.steps},"learning_rate_bits":[${bits}],"seed":${seed},"draws":${draws}`;
      training = `{${numbers},"parameter_steps":${JSON.stringify(Object.fromEntries(steps))}}`;
    }
    return saveSafetensors(tensors, {
      format: "pt",
      coracle: `{"version":${VERSION},"training":${training},"notes":{}}`,
    });
  });
}

function readTraining(text = `{"version":${VERSION}}`): Training | undefined {
  let header: { version: string; training?: Training };
  try {
    header = JSON.parse(
      text.replace(/"(?:[^"\\]|\\.)*"|\d+/g, (token) => (token[0] === '"' ? token : `"${token}"`)),
    );
    const {
      steps,
      seed,
      draws,
      learning_rate_bits: bits = [],
      parameter_steps: counts = {},
    } = header.training ?? ({} as Training);
    const numbers =
      header.training && header.version === `${VERSION}`
        ? [steps, seed, draws, ...bits, ...Object.values(counts)]
        : [];
    for (const digits of [header.version, ...numbers]) if (!/^\d+$/.test(digits)) throw digits;
  } catch {
    throw new CoracleError("file", "the checkpoint's header is damaged");
  }
  if (header.version === `${VERSION}`) return header.training;
  throw new CoracleError(
    "file",
    `it is a checkpoint of version ${header.version}, which needs a newer coracle`,
  );
}

function resume(
  optimizer: Optimizer,
  names: string[],
  training: Training | undefined,
  tensors: [string, Tensor][],
): void {
  if (!training)
    throw new CoracleError("invalid", "loadCheckpoint: the checkpoint has only weights; pass no optimizer");
  const { steps, learning_rate_bits: bits = [], parameter_steps: counts = {}, seed, draws } = training;
  if (Object.keys(counts).length !== names.length || !names.every((name) => Object.hasOwn(counts, name))) {
    throw new CoracleError(
      "invalid",
      "loadCheckpoint: the checkpoint is that of another optimizer: it trained other parameters",
    );
  }
  const states = names.map((name) => tensors.filter(([key]) => key.startsWith(`${OPTIMIZER}${name}/`)));
  const { wasm, device } = optimizer;
  wasm.setOptimizerState(
    optimizer.handle,
    Number(steps),
    new Float64Array(BigUint64Array.from(bits, BigInt).buffer),
    new Float64Array(names.flatMap((name, at) => [Number(counts[name]), states[at]?.length ?? 0])),
    states.flat().map(([key]) => key.split("/").pop()),
    handlesOn(
      "loadCheckpoint",
      device,
      states.flat().map(([, tensor]) => tensor),
    ),
  );
  wasm.setRngState(device.handle, BigInt(seed), BigInt(draws));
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
  const [device, names] = namesIn("loadCheckpoint", model, optimizer);
  const { tensors, metadata } = await loadSafetensors(source, { device });
  const all = Object.entries(tensors);
  try {
    const training = readTraining(metadata.coracle);
    const load = model.prepareToLoad(Object.fromEntries(all.filter(([name]) => !name.startsWith(OPTIMIZER))));
    if (optimizer) resume(optimizer, names, training, all);
    load();
  } finally {
    for (const [, tensor] of all) tensor.dispose();
  }
}
