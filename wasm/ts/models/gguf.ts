// Finds the GGUF file that a model's source means, if it means one.

import { CoracleError } from "../errors.js";
import { HUB, hubId } from "../folders.js";
import type { LoadOptions } from "./load.js";
import type { ModelWasm } from "./runtime.js";

/** @internal */
export async function isGguf(file: Blob): Promise<boolean> {
  return (await file.slice(0, 4).text()) === "GGUF";
}

async function filesOnHub(id: string, { hubUrl = HUB, headers, signal }: LoadOptions): Promise<string[]> {
  const url = `${String(hubUrl).replace(/\/+$/, "")}/api/models/${id}`;
  async function get(cache: RequestCache): Promise<Response> {
    const settings = { cache, signal: signal ?? null };
    const response = await fetch(url, { ...settings, headers: headers ?? {}, redirect: "manual" });
    if (response.type !== "opaqueredirect" && !response.headers.has("location")) return response;
    // Of all headers, this alone is dropped by a redirect to another origin.
    const token = [...new Headers(headers)].filter(([name]) => name === "authorization");
    return fetch(url, { ...settings, headers: token });
  }
  try {
    // With no network, the browser may still have the list from the last visit.
    const response = await get("default").catch(() => get("force-cache"));
    if (!response.ok) throw new Error(`the server answered ${response.status}`);
    const { siblings } = (await response.json()) as { siblings: { rfilename: unknown }[] };
    return siblings.map((it) => String(it.rfilename));
  } catch (error) {
    const advice = "check the name and the network, or give the file's URL";
    throw new CoracleError(
      "model",
      `cannot list the files of ${id} (${(error as Error).message}); ${advice}`,
    );
  }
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
  if (id) return tag && wasm.chooseGguf(id, await filesOnHub(id, options), tag);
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
