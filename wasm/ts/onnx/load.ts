import * as check from "../check.js";
import { type Device, deviceOr } from "../device.js";
import { CoracleError } from "../errors.js";
import { type ExtraWasm, wasmOf } from "../extras.js";
import type { Progress } from "../models/load.js";
import { OnnxModel } from "./model.js";

/** An .onnx file, its bytes or its URL; or that file among those with its external data. */
export type OnnxSource = string | URL | Blob | BufferSource | Iterable<File> | Record<string, Blob>;

export interface OnnxOptions {
  device?: Device;
  onProgress?: (progress: Progress) => void;
  /** Stops the download. What has come so far stays cached. */
  signal?: AbortSignal;
  /** With `false`, nothing is kept for the next visit. */
  cache?: boolean;
  /** Sent with each request, such as `Authorization`. */
  headers?: HeadersInit;
}

/** The folder, and the model's file in it. */
type Opened = [number, string];

function onServer(wasm: ExtraWasm, address: string | URL, options: OnnxOptions): Opened {
  let [url, file]: [URL | undefined, string] = [undefined, ""];
  try {
    url = new URL(address, globalThis.document?.baseURI ?? globalThis.location?.href);
    file = decodeURIComponent(url.pathname.slice(url.pathname.lastIndexOf("/") + 1));
  } catch {}
  if (!url || !file) return check.refuse("loadOnnx: the model", "the URL of a file", address);
  const report = ([file, done, total, cacheError]: [string, number, number?, string?]) =>
    queueMicrotask(() => options.onProgress?.({ file, done, total, cacheError }));
  const [headers, cache] = [
    [...new Headers(options.headers)].flat(),
    check.flag("cache", options.cache ?? true),
  ];
  return [
    wasm.remoteFolder(new URL(`.${url.search}`, url).href, headers, cache, options.signal, report),
    file,
  ];
}

function atHand(wasm: ExtraWasm, source: Exclude<OnnxSource, string | URL>): Opened {
  if (source instanceof Blob || source instanceof ArrayBuffer || ArrayBuffer.isView(source))
    return [wasm.blobFolder(["model.onnx"], [new Blob([source])]), "model.onnx"];
  if (typeof source !== "object" || source === null)
    check.refuse("loadOnnx: the model", "a URL or files", source);
  const files: [string, unknown][] =
    Symbol.iterator in source
      ? Array.from(source as Iterable<File>, (file) => [file?.webkitRelativePath || file?.name, file])
      : Object.entries(source);
  const blobs = files.map(([name, file]) =>
    name && file instanceof Blob ? file : check.refuse("each of a model's files", "a File", file),
  );
  const names = files.map(([name]) => name);
  const [model, other] = names.filter((name) => /\.onnx$/i.test(name));
  if (!model || other)
    throw new CoracleError("model", `loadOnnx: one of [${names.join(", ")}] must end in .onnx`);
  return [wasm.blobFolder(names, blobs), model];
}

/**
 * Opens a model. Its weights stay in the file or the download cache, and are paged from there. If any
 * op, attribute or type is not supported, the error lists all of them.
 */
export async function loadOnnx(source: OnnxSource, options: OnnxOptions = {}): Promise<OnnxModel> {
  check.options("loadOnnx", options, ["device", "onProgress", "signal", "cache", "headers"]);
  const { signal, onProgress } = options;
  if (signal !== undefined && !(signal instanceof AbortSignal))
    check.refuse("loadOnnx: signal", "an AbortSignal", signal);
  if (onProgress !== undefined && typeof onProgress !== "function")
    check.refuse("loadOnnx: onProgress", "a function", onProgress);
  signal?.throwIfAborted();
  const device = deviceOr("loadOnnx: device", options.device);
  const wasm = wasmOf("loadOnnx", device);
  const [folder, file] =
    typeof source === "string" || source instanceof URL
      ? onServer(wasm, source, options)
      : atHand(wasm, source);
  try {
    return new OnnxModel(device, await wasm.loadOnnx(folder, file, device.handle));
  } catch (error) {
    signal?.throwIfAborted();
    throw error;
  } finally {
    wasm.free(folder);
  }
}
