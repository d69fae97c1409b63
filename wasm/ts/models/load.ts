// From what a user names to folders and a device.

import * as check from "../check.js";
import { DEVICE_OPTIONS, Device, type DeviceOptions, HOST_MEMORY } from "../device.js";
import { CoracleError } from "../errors.js";
import {
  blobFolder,
  checkDownload,
  DOWNLOAD_OPTIONS,
  type DownloadOptions,
  folderUrl,
  namedFiles,
  remoteFolder,
} from "../folders.js";
import { Resource } from "../resource.js";
import { ggufAmong, ggufAt, isGguf } from "./gguf.js";
import { loaders, loadWasm, type ModelWasm } from "./runtime.js";

/**
 * A hub id such as `"owner/name"`, the URL of a folder in the Hugging Face layout (a relative one
 * starts with `/` or `.`), or the files of such a folder. One safetensors file alone needs `settingsFrom`.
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

const OPTIONS = [...DEVICE_OPTIONS, ...DOWNLOAD_OPTIONS, "hubUrl", "settingsFrom"];

function filesOf(source: Exclude<ModelSource, string | URL>): [string, Blob][] {
  if (source instanceof Blob) return [["model.safetensors", source]];
  const files = namedFiles(source);
  const weights = files.filter(([name]) => name.includes(".safetensors"));
  if (weights.length === 1 && /^(?!adapter_model).*\.safetensors$/.test(weights[0]?.[0] ?? "") && weights[0])
    weights[0][0] = "model.safetensors";
  return files;
}

function isAddress(source: ModelSource): source is string | URL {
  return typeof source === "string" || source instanceof URL;
}

/** Gives a lone GGUF file a name, and takes files out of an iterator, which can be read only once. */
async function listed(source: ModelSource): Promise<ModelSource> {
  if (!(source instanceof Blob)) return isAddress(source) ? source : Object.fromEntries(filesOf(source));
  const { name = "" } = source as Partial<File>;
  return (await isGguf(source)) ? { [/\.gguf$/i.test(name) ? name : "model.gguf"]: source } : source;
}

/** Opens the folders of one load. Each address is opened once, so that its files come from one commit. */
function folderOpener(wasm: ModelWasm, options: LoadOptions, handles: number[]) {
  const remote = new Map<string, number>();
  // The headers may hold a token, which is for the origin of the first address alone.
  let ownOrigin: string | undefined;
  const keep = (handle: number) => handles[handles.push(handle) - 1] as number;
  return (source: ModelSource): number => {
    if (!isAddress(source)) return keep(blobFolder(wasm, filesOf(source)));
    const url = folderUrl(source, options.hubUrl);
    const { origin } = new URL(url);
    ownOrigin ??= origin;
    const allowed = origin === ownOrigin ? options : { ...options, headers: [] };
    const handle = remote.get(url) ?? keep(remoteFolder(wasm, url, allowed));
    remote.set(url, handle);
    return handle;
  };
}

async function openDevice(wasm: ModelWasm, options: LoadOptions): Promise<Device> {
  const { device, gpuMemory, hostMemory, autotune } = options;
  if (!(device instanceof Device))
    return Device.openIn(loaders, {
      device,
      gpuMemory,
      autotune,
      hostMemory: hostMemory ?? gpuMemory ?? HOST_MEMORY,
    });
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
  const folders: number[] = [];
  try {
    const open = folderOpener(wasm, options, folders);
    let weights = open(source);
    const gguf = isAddress(source)
      ? await ggufAt(wasm, source, options)
      : ggufAmong(
          wasm,
          filesOf(source).map(([file]) => file),
        );
    if (gguf) {
      weights = await wasm.openGguf(weights, gguf);
      folders.push(weights);
    }
    const settings = settingsFrom === undefined ? weights : open(settingsFrom);
    const adapter = options.adapter === undefined ? undefined : open(options.adapter);
    const [handle, ...rest] = await read(wasm, settings, weights, device.handle, adapter);
    return [{ wasm, handle, device, ownsDevice, wasmFolder: options.wasmFolder }, ...rest];
  } catch (error) {
    if (ownsDevice) device.dispose();
    signal?.throwIfAborted();
    throw error;
  } finally {
    for (const folder of folders) wasm.free(folder);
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
