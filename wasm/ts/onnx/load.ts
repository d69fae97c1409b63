import * as check from "../check.js";
import { type Device, deviceOr } from "../device.js";
import { CoracleError } from "../errors.js";
import { type ExtraWasm, wasmOf } from "../extras.js";
import {
  blobFolder,
  checkDownload,
  DOWNLOAD_OPTIONS,
  type DownloadOptions,
  namedFiles,
  remoteFolder,
} from "../folders.js";
import { OnnxModel } from "./model.js";

/** An .onnx file, its bytes or its URL; or that file among those with its external data. */
export type OnnxSource = string | URL | Blob | BufferSource | Iterable<File> | Record<string, Blob>;

export interface OnnxOptions extends DownloadOptions {
  device?: Device;
}

/** The folder, and the model's file in it. */
type Opened = [number, string];

function onServer(wasm: ExtraWasm, address: string | URL, options: OnnxOptions): Opened {
  let [folder, file] = ["", ""];
  try {
    const url = new URL(address, globalThis.document?.baseURI ?? globalThis.location?.href);
    folder = new URL(`.${url.search}`, url).href;
    file = decodeURIComponent(url.pathname.slice(url.pathname.lastIndexOf("/") + 1));
  } catch {}
  if (!file)
    check.refuse("loadOnnx: the model", "the URL of a file on a server, or the file itself", address);
  return [remoteFolder(wasm, folder, options), file];
}

function atHand(wasm: ExtraWasm, source: Exclude<OnnxSource, string | URL>): Opened {
  const isAlone = source instanceof Blob || source instanceof ArrayBuffer || ArrayBuffer.isView(source);
  const files = namedFiles(isAlone ? { "model.onnx": new Blob([source]) } : source);
  const names = files.map(([name]) => name);
  const [model, other] = names.filter((name) => /\.onnx$/i.test(name));
  if (!model || other)
    throw new CoracleError("model", `loadOnnx: one of [${names.join(", ")}] must end in .onnx`);
  return [blobFolder(wasm, files), model];
}

/**
 * Opens a model. Its weights stay in the file or the download cache, and are paged from there. If any
 * op, attribute or type is not supported, the error lists all of them.
 */
export async function loadOnnx(source: OnnxSource, options: OnnxOptions = {}): Promise<OnnxModel> {
  check.options("loadOnnx", options, ["device", ...DOWNLOAD_OPTIONS]);
  checkDownload("loadOnnx", options);
  const device = deviceOr("loadOnnx: device", options.device);
  const wasm = wasmOf("loadOnnx", device);
  const [folder, file] =
    typeof source === "string" || source instanceof URL
      ? onServer(wasm, source, options)
      : atHand(wasm, source);
  try {
    return new OnnxModel(device, await wasm.loadOnnx(folder, file, device.handle));
  } catch (error) {
    options.signal?.throwIfAborted();
    throw error;
  } finally {
    wasm.free(folder);
  }
}
