// Safetensors files, which Rust reads and writes.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import { runtime } from "./runtime.js";
import { tidy } from "./scope.js";
import { handlesOn, namedTensors, Tensor } from "./tensor.js";

/** A file, its bytes, or its address. */
export type FileSource = Blob | BufferSource | string | URL;

/**
 * Its name for messages, and its data.
 * @internal
 */
export async function openFile(source: FileSource): Promise<[string, Blob]> {
  const unnamed = "the safetensors file";
  if (source instanceof Blob) return [(source as File).name ?? unnamed, source];
  if (source instanceof ArrayBuffer || ArrayBuffer.isView(source)) return [unnamed, new Blob([source])];
  if (typeof source !== "string" && !(source instanceof URL))
    check.refuse("a file", "a Blob, bytes or a URL", source);
  try {
    const response = await fetch(source);
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    return [String(source), await response.blob()];
  } catch (error) {
    throw new CoracleError("file", `${source}: ${(error as Error).message}`);
  }
}

/**
 * Opens a safetensors file. Each tensor stays in it until an op needs it, so the file may be larger
 * than wasm memory, and must not change. f64 is read at once as f32, with a warning, u64 as i64, and
 * short integers as i32. A tensor that cannot be loaded throws only when it is asked for.
 */
export async function loadSafetensors(
  source: FileSource,
  options: { device?: Device } = {},
): Promise<{ tensors: Record<string, Tensor>; metadata: Record<string, string> }> {
  check.options("loadSafetensors", options, ["device"]);
  const device = deviceOr("loadSafetensors: device", options.device);
  const [entries, metadata] = await device.wasm.loadSafetensors(...(await openFile(source)), device.handle);
  const tensors = {};
  for (const [name, loaded] of entries) {
    const refuse = () => {
      throw loaded;
    };
    const property =
      typeof loaded === "number" ? { value: Tensor.adopt(loaded, device), writable: true } : { get: refuse };
    Object.defineProperty(tensors, name, { ...property, enumerable: true, configurable: true });
  }
  return { tensors, metadata: Object.fromEntries(metadata) };
}

/** A safetensors file with these tensors, as they are at the call. */
export async function saveSafetensors(
  tensors: Record<string, Tensor>,
  metadata: Record<string, string> = {},
): Promise<Blob> {
  if (typeof metadata !== "object" || metadata === null || Array.isArray(metadata))
    check.refuse("saveSafetensors: the metadata", "an object", metadata);
  const texts = Object.entries(metadata).flatMap(([key, text]) => [
    key,
    check.text(`saveSafetensors: the metadata ${key}`, text),
  ]);
  const named = namedTensors("saveSafetensors", tensors);
  const device = named[0]?.[1].device;
  // Devices may run in different wasm modules, and one module writes the file.
  const gathered = await Promise.all(
    named.map(([, tensor]) => tidy(() => tensor.detach().toDevice(device as Device))),
  );
  try {
    const wasm = device?.wasm ?? (await runtime.cpu());
    const names = named.map(([name]) => name);
    return await wasm.saveSafetensors(names, handlesOn("saveSafetensors", device, gathered), texts);
  } finally {
    for (const tensor of gathered) tensor.dispose();
  }
}
