import * as check from "../check.js";
import { folderUrl } from "./load.js";
import { loadWasm } from "./runtime.js";

export interface CachedModel {
  /** The folder that it came from. */
  url: string;
  /** The space that it takes. Its download may be unfinished. */
  bytes: number;
}

/** The models that this site has downloaded. */
export async function listCache(): Promise<CachedModel[]> {
  return (await (await loadWasm()).listCache()).map(([url, bytes]) => ({ url, bytes }));
}

/** Removes one model, by its URL or hub id, or else all. If it is loaded, its next read of a weight fails. */
export async function clearCache(model?: string | URL): Promise<void> {
  if (model !== undefined && !(model instanceof URL)) check.text("clearCache: model", model);
  await (await loadWasm()).clearCache(model === undefined ? undefined : folderUrl(model).split("?")[0]);
}
