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

/** The folder under which a model is cached, from its URL or hub id. */
function cachedUrl(name: string, model: unknown, hubUrl: string | URL | undefined): string | undefined {
  if (model === undefined) return undefined;
  return folderUrl(model instanceof URL ? model : check.text(`${name}: model`, model), hubUrl).split("?")[0];
}

/** The models that this site has downloaded. With `model`, a URL or hub id, the list has that one or none. */
export async function listCache(
  options: Options & { model?: string | URL; hubUrl?: string | URL } = {},
): Promise<CachedModel[]> {
  check.options("listCache", options, ["model", "hubUrl", "wasmFolder"]);
  const wanted = cachedUrl("listCache", options.model, options.hubUrl);
  const all = (await (await loadWasm(options)).listCache()).map(([url, bytes]) => ({ url, bytes }));
  return all.filter(({ url }) => wanted === undefined || url === wanted);
}

/** Removes one model, by its URL or hub id, with all from that folder; or else all. If it is loaded, its next read of a weight fails. */
export async function clearCache(
  model?: string | URL,
  options: Options & { hubUrl?: string | URL } = {},
): Promise<void> {
  check.options("clearCache", options, ["hubUrl", "wasmFolder"]);
  const url = cachedUrl("clearCache", model, options.hubUrl);
  await (await loadWasm(options)).clearCache(url);
}
