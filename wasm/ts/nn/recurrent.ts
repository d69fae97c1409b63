// What the recurrent layers share: their parameters, and the walk over layers, directions and time.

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

export interface RecurrentOptions {
  numLayers?: number;
  bidirectional?: boolean;
  /** Inputs and outputs are [batch, time, width], and not [time, batch, width]. */
  batchFirst?: boolean;
  /** Between layers. */
  dropout?: number;
  device?: Device;
}

export type Four<Item> = [Item, Item, Item, Item];

const NAMES = ["weight_ih", "weight_hh", "bias_ih", "bias_hh"];

/** Each tensor of a state is [layers * directions, batch, width]. The first is the hidden one. */
export abstract class Recurrent<State extends [Tensor, ...Tensor[]]> extends Module implements Layer {
  readonly #name: string;
  /** By layer, and then direction. */
  readonly #cells: Four<Parameter>[];
  readonly #width: number;
  readonly #directions: number;
  readonly #time: number;
  readonly #dropout: number;

  protected constructor(
    name: string,
    gates: number,
    inputs: number,
    width: number,
    options: RecurrentOptions,
  ) {
    super();
    check.options(name, options, ["numLayers", "bidirectional", "batchFirst", "dropout", "device"]);
    const { numLayers = 1, bidirectional = false, batchFirst = false, dropout = 0, device } = options;
    if (!check.count(`${name}: width`, width) || !check.count(`${name}: numLayers`, numLayers)) {
      throw new CoracleError("invalid", `${name}: it needs a width and a layer`);
    }
    this.#name = name;
    this.#width = width;
    this.#directions = check.flag(`${name}: bidirectional`, bidirectional) ? 2 : 1;
    this.#time = Number(check.flag(`${name}: batchFirst`, batchFirst));
    this.#dropout = dropout;
    const start = (...rest: number[]) =>
      parameter(() => uniform([gates * width, ...rest], width ** -0.5, { device }));
    this.#cells = Array.from({ length: numLayers * this.#directions }, (_, at) => [
      start(at < this.#directions ? inputs : this.#directions * width),
      start(width),
      start(),
      start(),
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

  /** The next state, from the gates' shares of the input and of the hidden state. */
  protected abstract advance(ofInput: Tensor, ofHidden: Tensor, state: State): State;

  abstract run(input: Tensor): [Tensor, unknown];

  /** The output alone, from a state of zeros. */
  forward(x: Tensor): Tensor {
    return tidy(() => this.run(x)[0]);
  }

  /** One layer in one direction, over all of `x` [time, batch, inputs]. */
  #sweep(
    [fromInput, fromHidden, inputBias, hiddenBias]: Four<Parameter>,
    x: Tensor,
    start: State,
  ): [Tensor, State] {
    let state = start;
    const outputs = x
      .linear(fromInput, inputBias)
      .unbind()
      .map((ofInput) => {
        state = this.advance(ofInput, state[0].linear(fromHidden, hiddenBias), state);
        return state[0];
      });
    return [stack(outputs), state];
  }

  /** A part of the state that is missing starts as zeros. */
  protected walk(input: Tensor, given: (Tensor | undefined)[]): [Tensor, State] {
    if (input.ndim !== 3 || !input.size(this.#time)) {
      throw new CoracleError("invalid", `${this.#name}: ${input} needs three dimensions, and a step of time`);
    }
    return tidy(() => {
      let x = input.transpose(0, this.#time);
      const empty = zeros([this.#cells.length, x.size(1), this.#width], { dtype: x.dtype, device: x.device });
      const state = given.map((it) => it ?? empty);
      if (state.some((it) => `${it.shape}` !== `${empty.shape}`)) {
        throw new CoracleError(
          "invalid",
          `${this.#name}: the state is ${state.join(" and ")}, and must be like ${empty}`,
        );
      }
      const ends: State[] = [];
      while (ends.length < this.#cells.length) {
        const below = x.dropout(ends.length > 0 && this.training ? this.#dropout : 0);
        const outputs = this.#cells
          .slice(ends.length, ends.length + this.#directions)
          .map((weights, isReversed) => {
            const inOrder = (steps: Tensor) => (isReversed ? steps.flip(0) : steps);
            const start = state.map((it) => it.select(0, ends.length)) as State;
            const [output, end] = this.#sweep(weights, inOrder(below), start);
            ends.push(end);
            return inOrder(output);
          });
        x = cat(outputs, -1);
      }
      return [
        x.transpose(0, this.#time),
        state.map((_, part) => stack(ends.map((end) => end[part] as Tensor))) as State,
      ];
    });
  }
}
