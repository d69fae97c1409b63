import type { Device } from "../device.js";
import { CoracleError } from "../errors.js";
import * as graphs from "../generated/graphs.js";
import { Resource } from "../resource.js";
import { loader, runtime } from "../runtime.js";
import { track } from "../scope.js";
import { checkTensor, handlesOn, type Tensor } from "../tensor.js";

/** @internal */
export type GraphWasm = typeof graphs;

const loadWasm = loader(graphs, "graphs", () => new URL("./graphs.wasm", import.meta.url));
Object.assign(runtime, { cpu: loadWasm, gpu: loadWasm, hasGraphs: true });

/** @internal */
export function wasmOf(name: string, device: Device): GraphWasm {
  if ("forLoop" in device.wasm) return device.wasm as GraphWasm;
  throw new CoracleError(
    "invalid",
    `${name}: open its device with init or Device.open, after coracle/graphs is imported`,
  );
}

/** @internal */
export function handleOn(name: string, device: Device, value: unknown): number {
  return handlesOn(name, device, [checkTensor(name, value)])[0] as number;
}

/** @internal */
export function optionalHandle(
  name: string,
  device: Device,
  value: Tensor | null | undefined,
): number | undefined {
  return value === undefined || value === null ? undefined : handleOn(name, device, value);
}

/** Something that holds tensors of one device. Like a tensor, it is freed by `tidy`. */
export abstract class OnDevice extends Resource {
  readonly device: Device;

  protected constructor(device: Device, handle: number) {
    super({ wasm: device.wasm, handle });
    this.device = device;
    track(this);
  }

  /** @internal */
  override get wasm(): GraphWasm {
    return super.wasm as GraphWasm;
  }

  override dispose(): void {
    this.device.freeing(() => super.dispose());
  }
}
