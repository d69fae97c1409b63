// Finds the GGUF file that a model's source means, if it means one.

import { folderUrl, hubId, requestSettings } from "../folders.js";
import type { LoadOptions } from "./load.js";
import type { ModelWasm } from "./runtime.js";

/** @internal */
export async function isGguf(file: Blob): Promise<boolean> {
  return (await file.slice(0, 4).text()) === "GGUF";
}

/**
 * Its name within the folder at an address.
 * @internal
 */
export async function ggufAt(
  wasm: ModelWasm,
  address: string | URL,
  options: LoadOptions,
): Promise<string | undefined> {
  const [id, tag] = hubId(address) ?? [];
  if (id && !tag) return undefined;
  if (id) {
    const files = await wasm.filesOnHub(folderUrl(address, options.hubUrl), ...requestSettings(options));
    return wasm.chooseGguf(id, files, tag);
  }
  const file = /^[^?#]*?([^/?#]+\.gguf)([?#]|$)/i.exec(String(address))?.[1];
  return file && decodeURIComponent(file);
}

/**
 * Its name among some files.
 * @internal
 */
export function ggufAmong(wasm: ModelWasm, names: string[]): string | undefined {
  const isMeant = !names.includes("config.json") && names.some((it) => /\.gguf$/i.test(it));
  return isMeant ? wasm.chooseGguf("the given folder", names) : undefined;
}
