import * as check from "./check.js";
import type { DeviceOptions } from "./device.js";
import { type FolderWasm, folderUrl } from "./folders.js";
import { runtime } from "./runtime.js";

export interface CachedModel {
  /** The folder that it came from. */
  url: string;
  /** The space that it takes. Its download may be unfinished. */
  bytes: number;
}

type Options = Pick<DeviceOptions, "wasmFolder">;

/** Both entries that export these functions put a module with the cache in the runtime's place. */
async function loadWasm({ wasmFolder }: Options): Promise<FolderWasm> {
  return (await runtime.cpu(wasmFolder)) as unknown as FolderWasm;
}

/** The models that this site has downloaded. */
export async function listCache(options: Options = {}): Promise<CachedModel[]> {
  check.options("listCache", options, ["wasmFolder"]);
  return (await (await loadWasm(options)).listCache()).map(([url, bytes]) => ({ url, bytes }));
}

/** Removes one model, by its URL or hub id, with all from that folder; or else all. If it is loaded, its next read of a weight fails. */
export async function clearCache(
  model?: string | URL,
  options: Options & { hubUrl?: string | URL } = {},
): Promise<void> {
  check.options("clearCache", options, ["hubUrl", "wasmFolder"]);
  if (model !== undefined && !(model instanceof URL)) check.text("clearCache: model", model);
  const url = model === undefined ? undefined : folderUrl(model, options.hubUrl).split("?")[0];
  await (await loadWasm(options)).clearCache(url);
}
