// From what a user names to folders and a device.

import * as check from "../check.js";
import { DEVICE_OPTIONS, Device, type DeviceOptions, HOST_MEMORY } from "../device.js";
import { CoracleError } from "../errors.js";
import { checkDownload, DOWNLOAD_OPTIONS, type DownloadOptions } from "../folders.js";
import { node } from "../node.js";
import { Resource } from "../resource.js";
import { loaders, loadWasm, type ModelWasm } from "./runtime.js";
import { Folders, listed } from "./sources.js";

/**
 * A hub id such as `"owner/name"`, the URL of a folder in the Hugging Face layout (a relative one
 * starts with `/` or `.`, and in Node is a path), or the files of such a folder.
 * One safetensors file alone needs `settingsFrom`.
 *
 * A GGUF file is named as `"owner/name:Q4_K_M"`, by its URL, or given as a file or as all its parts.
 */
export type ModelSource = string | URL | Blob | Iterable<File> | Record<string, Blob>;

export interface LoadOptions extends Omit<DeviceOptions, "device">, DownloadOptions {
  /** A choice, for a device of the model's own, or a device to share, whose budget then holds. */
  device?: DeviceOptions["device"] | Device;
  /** Where hub ids lead, in place of `https://huggingface.co`. */
  hubUrl?: string | URL;
  /** Where the configuration and tokenizer are, if the source has only the weights. */
  settingsFrom?: ModelSource;
}

/** wasm memory ends at 4 GiB, and the tokenizer and the files that are being read lie outside the budget. */
const MOST_CPU_MEMORY = 3 * 2 ** 30;

const OPTIONS = [...DEVICE_OPTIONS, ...DOWNLOAD_OPTIONS, "hubUrl", "settingsFrom"];

/** Half of the machine's memory, as far as wasm memory reaches. Firefox and Safari do not tell how much that is. */
function cpuMemory(): number {
  const gibibytes = (globalThis.navigator as { deviceMemory?: number } | undefined)?.deviceMemory;
  // A container may have less than its machine.
  const limit = node?.constrainedMemory?.() || Infinity;
  const bytes = node
    ? Math.min(node.getBuiltinModule("node:os").totalmem(), limit)
    : gibibytes && gibibytes * 2 ** 30;
  return bytes ? Math.min(Math.floor(bytes / 2), MOST_CPU_MEMORY) : HOST_MEMORY;
}

async function openDevice(wasm: ModelWasm, options: LoadOptions): Promise<Device> {
  const { device, gpu, gpuMemory, hostMemory, autotune } = options;
  if (!(device instanceof Device)) {
    const own = { device, gpu, gpuMemory, autotune, hostMemory: hostMemory ?? gpuMemory };
    return Device.openIn(loaders, own, cpuMemory());
  }
  if (device.wasm !== wasm)
    throw new CoracleError(
      "invalid",
      "that device was opened before coracle/models was imported, or with coracle/graphs or coracle/onnx; let the model open its own",
    );
  if (gpuMemory !== undefined || hostMemory !== undefined) {
    throw new CoracleError(
      "invalid",
      "a device that is passed in has a budget already; give the budget where it is opened",
    );
  }
  return device;
}

/** What `load` hands to a model. */
export interface Loaded {
  /** @internal */
  wasm: ModelWasm;
  /** @internal */
  handle: number;
  /** @internal */
  device: Device;
  /** @internal */
  ownsDevice: boolean;
  /** @internal */
  wasmFolder: string | URL | undefined;
}

/** @internal */
export async function load<Rest extends unknown[]>(
  name: string,
  given: ModelSource,
  options: LoadOptions & { adapter?: ModelSource },
  extraOptions: string[],
  read: (
    wasm: ModelWasm,
    settings: number,
    weights: number,
    device: number,
    adapter?: number,
  ) => Promise<[number, ...Rest]>,
): Promise<[Loaded, ...Rest]> {
  check.options(name, options, [...OPTIONS, ...extraOptions]);
  const { signal, settingsFrom } = options;
  const source = await listed(given);
  if (source instanceof Blob && settingsFrom === undefined) {
    const advice = "pass all of the model's files, or name its hub id or URL as settingsFrom";
    throw new CoracleError("model", `${name}: one file lacks the configuration and the tokenizer; ${advice}`);
  }
  checkDownload(name, options);
  const wasm = await loadWasm(options.wasmFolder);
  const device = await openDevice(wasm, options);
  const ownsDevice = device !== options.device;
  const folders = new Folders(wasm, options);
  try {
    const weights = await folders.openWeights(source);
    const settings = settingsFrom === undefined ? weights : (await folders.open(settingsFrom)).handle;
    const adapter = options.adapter === undefined ? undefined : (await folders.open(options.adapter)).handle;
    const [handle, ...rest] = await read(wasm, settings, weights, device.handle, adapter);
    for (const gap of folders.gaps()) console.warn(`coracle: ${gap}`);
    return [{ wasm, handle, device, ownsDevice, wasmFolder: options.wasmFolder }, ...rest];
  } catch (error) {
    if (ownsDevice) device.dispose();
    signal?.throwIfAborted();
    if (error instanceof CoracleError) error.message = [error.message, ...folders.gaps()].join("; ");
    throw error;
  } finally {
    folders.free();
  }
}

export abstract class Model extends Resource {
  /** Where it runs. */
  readonly device: Device;
  readonly #ownsDevice: boolean;

  protected constructor(loaded: Loaded) {
    super({ wasm: loaded.wasm, handle: loaded.handle });
    this.device = loaded.device;
    this.#ownsDevice = loaded.ownsDevice;
  }

  /** @internal */
  protected get ownsDevice(): boolean {
    return this.#ownsDevice;
  }

  /** @internal */
  override get wasm(): ModelWasm {
    return super.wasm as ModelWasm;
  }

  /** Frees its memory, and its device unless that was passed in. */
  override dispose(): void {
    this.device.freeing(() => super.dispose());
    if (this.#ownsDevice) this.device.dispose();
  }

  get [Symbol.toStringTag](): string {
    return "Model";
  }
}
