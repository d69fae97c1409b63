import * as check from "../check.js";
import type { Device } from "../device.js";
import { CoracleError } from "../errors.js";
import { cat, stack, zeros } from "../generated/functions.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";
import type { Parameter } from "./cells.js";
import { uniform } from "./init.js";
import { parameter } from "./layers.js";
import { type Layer, Module } from "./module.js";

export interface LSTMOptions {
  numLayers?: number;
  bidirectional?: boolean;
  /** Inputs and outputs are [batch, time, width], and not [time, batch, width]. */
  batchFirst?: boolean;
  /** Between layers. */
  dropout?: number;
  device?: Device;
}

/** PyTorch's `h` and `c`. Both are [layers * directions, batch, width]. */
export type LSTMState = [hidden: Tensor, cell: Tensor];

type Four<Item> = [Item, Item, Item, Item];

const NAMES = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/** One layer in one direction, over all of `x` [time, batch, inputs]. */
function sweep(
  [fromInput, fromHidden, inputBias, hiddenBias]: Four<Parameter>,
  x: Tensor,
  start: LSTMState,
): [Tensor, LSTMState] {
  let [hidden, cell] = start;
  const outputs = x
    .linear(fromInput, inputBias.add(hiddenBias))
    .unbind()
    .map((gates) => {
      const [input, forget, candidate, output] = hidden
        .linear(fromHidden)
        .add(gates)
        .chunk(4, -1) as Four<Tensor>;
      cell = forget.sigmoid().mul(cell).add(input.sigmoid().mul(candidate.tanh()));
      hidden = output.sigmoid().mul(cell.tanh());
      return hidden;
    });
  return [stack(outputs), [hidden, cell]];
}

/** PyTorch's `LSTM`. */
export class LSTM extends Module implements Layer {
  /** By layer, and then direction. */
  readonly #cells: Four<Parameter>[];
  readonly #width: number;
  readonly #directions: number;
  readonly #time: number;
  readonly #dropout: number;

  constructor(inputs: number, width: number, options: LSTMOptions = {}) {
    super();
    check.options("LSTM", options, ["numLayers", "bidirectional", "batchFirst", "dropout", "device"]);
    const { numLayers = 1, bidirectional = false, batchFirst = false, dropout = 0, device } = options;
    if (!check.count("LSTM: width", width) || !check.count("LSTM: numLayers", numLayers)) {
      throw new CoracleError("invalid", "LSTM: it needs a width and a layer");
    }
    this.#width = width;
    this.#directions = check.flag("LSTM: bidirectional", bidirectional) ? 2 : 1;
    this.#time = Number(check.flag("LSTM: batchFirst", batchFirst));
    this.#dropout = dropout;
    const gates = (...rest: number[]) =>
      parameter(() => uniform([4 * width, ...rest], width ** -0.5, { device }));
    this.#cells = Array.from({ length: numLayers * this.#directions }, (_, at) => [
      gates(at < this.#directions ? inputs : this.#directions * width),
      gates(width),
      gates(),
      gates(),
    ]);
  }

  /** @internal */
  override children(): [string, unknown][] {
    const suffix = (at: number) =>
      `_l${Math.floor(at / this.#directions)}${at % this.#directions ? "_reverse" : ""}`;
    const own = this.#cells.flatMap((cell, at) =>
      cell.map((it, kind): [string, unknown] => [NAMES[kind] + suffix(at), it]),
    );
    return [...own, ...super.children()];
  }

  /** The last layer's output at every step, and the state after the last. */
  run(input: Tensor, state?: LSTMState): [Tensor, LSTMState] {
    if (input.ndim !== 3 || !input.size(this.#time)) {
      throw new CoracleError("invalid", `LSTM: ${input} needs three dimensions, and a step of time`);
    }
    return tidy(() => {
      let x = input.transpose(0, this.#time);
      const empty = zeros([this.#cells.length, x.size(1), this.#width], { dtype: x.dtype, device: x.device });
      const [hidden, cell] = state ?? [empty, empty];
      if (`${hidden.shape}` !== `${empty.shape}` || `${cell.shape}` !== `${empty.shape}`) {
        throw new CoracleError(
          "invalid",
          `LSTM: the state is ${hidden} and ${cell}, and must be like ${empty}`,
        );
      }
      const ends: LSTMState[] = [];
      while (ends.length < this.#cells.length) {
        const below = x.dropout(ends.length > 0 && this.training ? this.#dropout : 0);
        const outputs = this.#cells
          .slice(ends.length, ends.length + this.#directions)
          .map((weights, isReversed) => {
            const inOrder = (steps: Tensor) => (isReversed ? steps.flip(0) : steps);
            const [output, end] = sweep(weights, inOrder(below), [
              hidden.select(0, ends.length),
              cell.select(0, ends.length),
            ]);
            ends.push(end);
            return inOrder(output);
          });
        x = cat(outputs, -1);
      }
      return [
        x.transpose(0, this.#time),
        [stack(ends.map((end) => end[0])), stack(ends.map((end) => end[1]))],
      ];
    });
  }

  /** The output alone, from a state of zeros. */
  forward(x: Tensor): Tensor {
    return tidy(() => this.run(x)[0]);
  }
}
