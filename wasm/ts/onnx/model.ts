import type { Device } from "../device.js";
import { type ExtraWasm, OnDevice } from "../extras.js";
import { Parameter } from "../nn/cells.js";
import { Module } from "../nn/module.js";
import { keep, recording } from "../scope.js";
import { handlesOn, namedTensors, Tensor } from "../tensor.js";

/** An input or an output, as the model declares it. */
export interface Port {
  readonly name: string;
  /** ONNX's name for the type of its elements, such as `"int64"`. */
  readonly type: string;
  /** A name stands for any size. It is missing if even the number of sizes is open. */
  readonly shape: readonly (number | string)[] | undefined;
  /** It is there, and true, for a list of such tensors. */
  readonly isSequence?: true;
}

class Graph extends OnDevice {
  constructor(device: Device, handle: number) {
    super(device, handle);
  }

  get [Symbol.toStringTag](): string {
    return "OnnxModel";
  }
}

/**
 * Its float initializers are its parameters, under their own names. They start frozen, and
 * `setRequiresGrad(true)` makes them trainable.
 */
export class OnnxModel extends Module {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly #graph: Graph;
  readonly #parameters: [string, Parameter][];

  /**
   * Use `loadOnnx`.
   * @internal
   */
  constructor(device: Device, [handle, ports, parameters]: Awaited<ReturnType<ExtraWasm["loadOnnx"]>>) {
    super();
    this.#graph = keep(new Graph(device, handle));
    const [inputs = [], outputs = []] = ports.map((list) =>
      list.map(([name, type, [shape, isSequence]]) => ({
        name,
        type,
        shape,
        ...(isSequence && { isSequence }),
      })),
    );
    [this.inputs, this.outputs] = [inputs, outputs];
    // A parameter's own constructor would make a new cell, which the graph does not read.
    this.#parameters = parameters.map(([name, handle]) => [
      name,
      Reflect.construct(Tensor, [{ wasm: device.wasm, handle }, device], Parameter),
    ]);
  }

  /** Where it runs. */
  get device(): Device {
    return this.#graph.device;
  }

  /** @internal */
  override children(): [string, unknown][] {
    return this.#parameters;
  }

  /** New tensors by their names. They are lazy like the result of any op, and gradients flow through them. */
  async run(inputs: Record<string, Tensor>): Promise<Record<string, Tensor>> {
    const sequence = [...this.inputs, ...this.outputs].find((it) => it.isSequence);
    if (sequence)
      throw new TypeError(`run: the model has the sequence ${sequence.name}, so it needs runLists`);
    const lists = namedTensors("run", inputs).map(([name, tensor]) => [name, [tensor]]);
    const outputs = Object.entries(await this.runLists(Object.fromEntries(lists)));
    return Object.fromEntries(outputs.flatMap(([name, list]) => list.map((it) => [name, it])));
  }

  /** Like `run`, for a model with sequences. Each input and output is a list, of one tensor unless it is a sequence. */
  async runLists(inputs: Record<string, readonly Tensor[]>): Promise<Record<string, Tensor[]>> {
    const [lists, { wasm, handle, device }] = [Object.values(inputs), this.#graph];
    if (!lists.every(Array.isArray)) throw new TypeError("runLists: each input must be a list of tensors");
    const counts = Uint32Array.from(lists, (it) => it.length);
    const handles = handlesOn("run", device, lists.flat());
    const results = await wasm.runOnnx(handle, Object.keys(inputs), counts, handles, recording.isOn);
    const adopted = results.map((list) => list.map((it) => Tensor.adopt(it, device)));
    return Object.fromEntries(adopted.map((list, at) => [this.outputs[at]?.name, list]));
  }

  override dispose(): void {
    // The graph holds the weights too, so their memory goes back at once.
    super.dispose();
    this.#graph.dispose();
  }
}
