// Models outside a browser: in a folder on the disk, or in the cache of the Hugging Face hub.

import { CoracleError } from "../../errors.js";
import { hubId, requestSettings } from "../../folders.js";
import { ggufAmong } from "../gguf.js";
import type { LoadOptions } from "../load.js";
import type { ModelWasm } from "../runtime.js";
import { CachedModel } from "./cache.js";
import { checkName, type DiskFolder, ifMissing, openFile } from "./file.js";
import { Hub, hubEndpoint } from "./hub.js";
import { fs, path, url } from "./node.js";

/**
 * A model's folder, and the GGUF file in it that is meant, if one is.
 * @internal
 */
export interface OnDisk {
  folder: DiskFolder;
  gguf: string | undefined;
  /** Once the model has been read: a sentence on the files that it may lack. */
  gaps?(): string | undefined;
}

/**
 * The absolute path, if an address is one on the disk.
 * @internal
 */
export function pathOf(address: string | URL): string | undefined {
  const text = String(address);
  if (text.startsWith("file:")) return url.fileURLToPath(text);
  return text.startsWith(".") || path.isAbsolute(text) ? path.resolve(text) : undefined;
}

async function inFolder(wasm: ModelWasm, given: string): Promise<OnDisk> {
  const found = await fs.stat(given).catch(ifMissing);
  if (!found) throw new CoracleError("model", `there is no such model: ${given} does not exist`);
  const name = found.isDirectory() ? given : path.dirname(given);
  const open = async (file: string) => {
    checkName(file);
    return openFile(path.join(name, file));
  };
  const folder = { name, open, names: () => fs.readdir(name) };
  if (/\.gguf$/i.test(given) && found.isFile()) return { folder, gguf: path.basename(given) };
  if (!found.isDirectory())
    throw new CoracleError("model", `${given} is a file; name the model's folder, or a .gguf file`);
  return { folder, gguf: ggufAmong(wasm, await folder.names()) };
}

async function chooseGguf(wasm: ModelWasm, model: CachedModel, tag: string, options: LoadOptions) {
  const { hub, name } = model;
  try {
    return wasm.chooseGguf(name, await model.names(), tag);
  } catch (error) {
    if (hub.isOffline) throw error;
  }
  const settings = requestSettings({ ...options, headers: hub.headers, cache: false });
  return wasm.chooseGguf(
    name,
    await wasm.filesOnHub(`${hub.endpoint}/${name}/resolve/main/`, ...settings),
    tag,
  );
}

/**
 * The hub that ids lead to, if their files go to the cache on the disk.
 * @internal
 */
export function cachedHub(options: LoadOptions): string | undefined {
  return options.hubUrl === undefined && options.cache !== false ? hubEndpoint() : undefined;
}

/**
 * It gives `undefined` for what is fetched as in a browser: a URL, and a hub id with `hubUrl` or without the cache.
 * @internal
 */
export async function findOnDisk(
  wasm: ModelWasm,
  address: string | URL,
  options: LoadOptions,
): Promise<OnDisk | undefined> {
  const local = pathOf(address);
  if (local) return inFolder(wasm, local);
  const [id, tag] = hubId(address) ?? [];
  if (!id || !cachedHub(options)) return undefined;
  const folder = new CachedModel(id, await Hub.fromEnvironment(options), options);
  return { folder, gguf: tag && (await chooseGguf(wasm, folder, tag, options)), gaps: () => folder.gaps() };
}
