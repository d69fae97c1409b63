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
      list.map(([name, type, shape]) => ({ name, type, shape })),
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
    const [named, { wasm, handle, device }] = [namedTensors("run", inputs), this.#graph];
    const names = named.map(([name]) => name);
    const tensors = named.map(([, tensor]) => tensor);
    const results = await wasm.runOnnx(handle, names, handlesOn("run", device, tensors), recording.isOn);
    return Object.fromEntries(results.map((it, at) => [this.outputs[at]?.name, Tensor.adopt(it, device)]));
  }

  override dispose(): void {
    // The graph holds the weights too, so their memory goes back at once.
    super.dispose();
    this.#graph.dispose();
  }
}
