// The files of a model, on a server or at hand, for `coracle/models` and `coracle/onnx`.

import * as check from "./check.js";
import type * as extras from "./generated/extras.js";

/** @internal */
export type FolderWasm = Pick<typeof extras, "remoteFolder" | "blobFolder" | "listCache" | "clearCache">;

export interface Progress {
  file: string;
  /** The bytes that are here, with those of an earlier visit. */
  done: number;
  /** The file's size, if the server tells it. */
  total: number | undefined;
  /** Why the file will not be there at the next visit, if so. */
  cacheError: string | undefined;
}

export interface DownloadOptions {
  onProgress?: (progress: Progress) => void;
  /** Stops the download. What has come so far stays cached; in Node, only whole files do. */
  signal?: AbortSignal;
  /** With `false`, nothing is kept for the next visit. */
  cache?: boolean;
  /** Sent with each request to the model's origin, and to no other. `Authorization` is one. */
  headers?: HeadersInit;
}

/** @internal */
export const DOWNLOAD_OPTIONS = ["onProgress", "signal", "cache", "headers"];

const HUB = "https://huggingface.co";

/**
 * An id such as `owner/name`, with its tag if it has one.
 * @internal
 */
export function hubId(model: string | URL): [id: string, tag: string | undefined] | undefined {
  const [, id, tag] = /^(\w[\w.-]*(?:\/\w[\w.-]*)?)(?::([\w.-]+))?$/.exec(String(model)) ?? [];
  return id && typeof model === "string" && !/\.(gguf|onnx)$/i.test(id) ? [id, tag] : undefined;
}

/** @internal */
export function folderUrl(model: string | URL, hubUrl: string | URL = HUB): string {
  const [id] = hubId(model) ?? [];
  let url: URL;
  try {
    const address = id ? `${String(hubUrl).replace(/\/+$/, "")}/${id}/resolve/main` : model;
    url = new URL(address, globalThis.document?.baseURI ?? globalThis.location?.href);
  } catch {
    return check.refuse("a model", 'a hub id such as "owner/name", or a URL', model);
  }
  url.hash = "";
  url.pathname = url.pathname.replace(
    /\/(config\.json|model\.safetensors(\.index\.json)?|[^/]+\.(gguf|onnx))?$/i,
    "",
  );
  url.pathname += url.pathname.endsWith("/") ? "" : "/";
  return url.href;
}

/** @internal */
export function checkSignal(name: string, signal: unknown): void {
  if (signal !== undefined && !(signal instanceof AbortSignal))
    check.refuse(`${name}: signal`, "an AbortSignal", signal);
}

/** @internal */
export function checkDownload(name: string, { signal, onProgress }: DownloadOptions): void {
  if (onProgress !== undefined && typeof onProgress !== "function")
    check.refuse(`${name}: onProgress`, "a function", onProgress);
  checkSignal(name, signal);
  signal?.throwIfAborted();
}

/**
 * How wasm is to make its requests: the headers, whether to use the cache, and the signal.
 * @internal
 */
export function requestSettings(options: DownloadOptions): [string[], boolean, AbortSignal | undefined] {
  return [
    [...new Headers(options.headers)].flat(),
    check.flag("cache", options.cache ?? true),
    options.signal,
  ];
}

/** @internal */
export function remoteFolder(wasm: FolderWasm, url: string, options: DownloadOptions): number {
  let isQuiet = options.cache === false;
  const report = ([file, done, total, cacheError]: [string, number, number?, string?]) => {
    if (cacheError && !isQuiet)
      console.warn(`coracle: the model will not be kept for the next visit: ${cacheError}`);
    isQuiet ||= Boolean(cacheError);
    // Out of the download's way, so that an exception in it shows as one.
    queueMicrotask(() => options.onProgress?.({ file, done, total, cacheError }));
  };
  return wasm.remoteFolder(url, ...requestSettings(options), report);
}

/**
 * Each file with its path.
 * @internal
 */
export function namedFiles(source: Iterable<File> | Record<string, Blob>): [string, Blob][] {
  if (typeof source !== "object" || source === null) check.refuse("a model", "an address or files", source);
  // A picked folder's paths start with its own name.
  const pathOf = (file: File) => file?.webkitRelativePath?.replace(/^[^/]*\//, "") || file?.name;
  const files =
    Symbol.iterator in source
      ? Array.from(source as Iterable<File>, (file): [string, Blob] => [pathOf(file), file])
      : Object.entries(source);
  for (const [name, file] of files)
    if (!name || !(file instanceof Blob)) check.refuse("each of a model's files", "a File", file);
  return files;
}

/** @internal */
export function blobFolder(wasm: FolderWasm, files: [string, Blob][]): number {
  return wasm.blobFolder(
    files.map(([name]) => name),
    files.map(([, file]) => file),
  );
}
