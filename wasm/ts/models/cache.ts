import * as check from "../check.js";
import { folderUrl, type LoadOptions } from "./load.js";
import { loadWasm } from "./runtime.js";

export interface CachedModel {
  /** The folder that it came from. */
  url: string;
  /** The space that it takes. Its download may be unfinished. */
  bytes: number;
}

/** The models that this site has downloaded. */
export async function listCache(options: Pick<LoadOptions, "wasmFolder"> = {}): Promise<CachedModel[]> {
  check.options("listCache", options, ["wasmFolder"]);
  return (await (await loadWasm(options.wasmFolder)).listCache()).map(([url, bytes]) => ({ url, bytes }));
}

/** Removes one model, by its URL or hub id, or else all. If it is loaded, its next read of a weight fails. */
export async function clearCache(
  model?: string | URL,
  options: Pick<LoadOptions, "hubUrl" | "wasmFolder"> = {},
): Promise<void> {
  check.options("clearCache", options, ["hubUrl", "wasmFolder"]);
  if (model !== undefined && !(model instanceof URL)) check.text("clearCache: model", model);
  const url = model === undefined ? undefined : folderUrl(model, options.hubUrl).split("?")[0];
  await (await loadWasm(options.wasmFolder)).clearCache(url);
}
