// What `coracle/graphs` and `coracle/onnx` share. They run in one wasm module, so a page can mix them.

import type { Device } from "./device.js";
import { CoracleError } from "./errors.js";
import * as extras from "./generated/extras.js";
import { Resource } from "./resource.js";
import { loader, runtime } from "./runtime.js";
import { track } from "./scope.js";
import { checkTensor, handlesOn, type Tensor } from "./tensor.js";

/** @internal */
export type ExtraWasm = typeof extras;

const loadWasm = loader(extras, "extras", () => new URL("./extras.wasm", import.meta.url));
Object.assign(runtime, { cpu: loadWasm, gpu: loadWasm, hasExtras: true });

/** @internal */
export function wasmOf(name: string, device: Device): ExtraWasm {
  if ("forLoop" in device.wasm) return device.wasm as ExtraWasm;
  throw new CoracleError(
    "invalid",
    `${name}: open its device with init or Device.open, after coracle/graphs or coracle/onnx is imported`,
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
  override get wasm(): ExtraWasm {
    return super.wasm as ExtraWasm;
  }

  override dispose(): void {
    this.device.freeing(() => super.dispose());
  }
}
