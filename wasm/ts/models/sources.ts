// From what a user names to the folders that wasm reads.

import { blobFolder, folderUrl, namedFiles, remoteFolder } from "../folders.js";
import { node } from "../node.js";
import { ggufAmong, ggufAt, isGguf } from "./gguf.js";
import type { LoadOptions, ModelSource } from "./load.js";
import type { ModelWasm } from "./runtime.js";

/** A page in Electron has Node too, but its relative addresses are URLs. */
const isServer = node !== undefined && globalThis.location === undefined;

function filesOf(source: Exclude<ModelSource, string | URL>): [string, Blob][] {
  if (source instanceof Blob) return [["model.safetensors", source]];
  const files = namedFiles(source);
  const weights = files.filter(([name]) => name.includes(".safetensors"));
  if (weights.length === 1 && /^(?!adapter_model).*\.safetensors$/.test(weights[0]?.[0] ?? "") && weights[0])
    weights[0][0] = "model.safetensors";
  return files;
}

function isAddress(source: ModelSource): source is string | URL {
  return typeof source === "string" || source instanceof URL;
}

/**
 * Gives a lone GGUF file a name, and takes files out of an iterator, which can be read only once.
 * @internal
 */
export async function listed(source: ModelSource): Promise<ModelSource> {
  if (!(source instanceof Blob)) return isAddress(source) ? source : Object.fromEntries(filesOf(source));
  const { name = "" } = source as Partial<File>;
  return (await isGguf(source)) ? { [/\.gguf$/i.test(name) ? name : "model.gguf"]: source } : source;
}

/** A folder in wasm, and a way to find the GGUF file in it that is meant, if one is. */
interface Opened {
  handle: number;
  gguf(): Promise<string | undefined>;
  gaps?: (() => string | undefined) | undefined;
}

/**
 * Opens the folders of one load. Each address is opened once, so that its files come from one commit.
 * @internal
 */
export class Folders {
  readonly #opened = new Map<unknown, Opened>();
  /** The headers may hold a token, which is for the origin of the first address alone. */
  #ownOrigin: string | undefined;

  constructor(
    private readonly wasm: ModelWasm,
    private readonly options: LoadOptions,
  ) {}

  async open(source: ModelSource): Promise<Opened> {
    return isAddress(source) ? this.#at(source) : this.#atHand(filesOf(source));
  }

  #atHand(files: [string, Blob][]): Opened {
    const names = files.map(([name]) => name);
    return this.#keep(files, blobFolder(this.wasm, files), async () => ggufAmong(this.wasm, names));
  }

  async #at(address: string | URL): Promise<Opened> {
    const { wasm } = this;
    const disk = isServer ? await import("./disk/index.js") : undefined;
    const local = disk?.pathOf(address);
    const place = local ?? folderUrl(address, disk?.cachedHub(this.options) ?? this.options.hubUrl);
    const known = this.#opened.get(place);
    if (known) return known;
    const options = local ? this.options : this.#optionsFor(place);
    const found = await disk?.findOnDisk(wasm, address, options);
    if (!found)
      return this.#keep(place, remoteFolder(wasm, place, options), () => ggufAt(wasm, address, options));
    const { folder, gguf, gaps } = found;
    const handle = wasm.folderInJs(folder.name, (file: string) => folder.open(file));
    return this.#keep(place, handle, async () => gguf, gaps);
  }

  #optionsFor(url: string): LoadOptions {
    const { origin } = new URL(url);
    this.#ownOrigin ??= origin;
    return origin === this.#ownOrigin ? this.options : { ...this.options, headers: [] };
  }

  #keep(key: unknown, handle: number, gguf: Opened["gguf"], gaps?: Opened["gaps"]): Opened {
    const opened = { handle, gguf, gaps };
    this.#opened.set(key, opened);
    return opened;
  }

  /** The folder that has a source's weights. A GGUF file is one of its own. */
  async openWeights(source: ModelSource): Promise<number> {
    const { handle, gguf } = await this.open(source);
    const file = await gguf();
    return file ? this.#keep(Symbol(), await this.wasm.openGguf(handle, file), gguf).handle : handle;
  }

  gaps(): string[] {
    return [...this.#opened.values()].flatMap((it) => it.gaps?.() ?? []);
  }

  free(): void {
    for (const { handle } of this.#opened.values()) this.wasm.free(handle);
  }
}
