import * as check from "../check.js";
import { type Loaded, type LoadOptions, load, Model, type ModelSource } from "./load.js";

export interface EmbedOptions {
  /** Which of the model's prompts goes before each text, such as `"query"`. Its files name the default. */
  promptName?: string;
  /** Scales each vector to length 1, even if the model's files do not. */
  normalize?: boolean;
}

/** A model that turns texts into vectors. */
export class EmbeddingModel extends Model {
  /** The number of elements in a vector. */
  readonly width: number;
  /** How much of a text it reads. */
  readonly maxTokens: number;

  /** Use `loadEmbeddingModel`. */
  constructor(loaded: Loaded, width: number, maxTokens: number) {
    super(loaded);
    this.width = width;
    this.maxTokens = maxTokens;
  }

  /** The vectors that sentence-transformers gives. */
  embed(text: string, options?: EmbedOptions): Promise<Float32Array>;
  embed(texts: readonly string[], options?: EmbedOptions): Promise<Float32Array[]>;
  async embed(
    texts: string | readonly string[],
    options: EmbedOptions = {},
  ): Promise<Float32Array | Float32Array[] | undefined> {
    check.options("embed", options, ["promptName", "normalize"]);
    const { promptName, normalize = false } = options;
    const list = (Array.isArray(texts) ? Array.from(texts) : [texts]).map((text) =>
      check.text("embed: a text", text),
    );
    const embeddings = await this.wasm.embed(
      this.handle,
      list,
      promptName === undefined ? undefined : check.text("embed: promptName", promptName),
      check.flag("embed: normalize", normalize),
    );
    const cut = embeddings.filter(([, isTruncated]) => isTruncated).length;
    if (cut > 0)
      console.warn(`coracle: ${cut} of the texts had to be cut to the model's ${this.maxTokens} tokens`);
    const vectors = embeddings.map(([vector]) => vector);
    return Array.isArray(texts) ? vectors : vectors[0];
  }
}

/** Loads a model for sentence embeddings, such as `sentence-transformers/all-MiniLM-L6-v2`. */
export async function loadEmbeddingModel(
  source: ModelSource,
  options: LoadOptions = {},
): Promise<EmbeddingModel> {
  const [loaded, width, maxTokens] = await load(
    "loadEmbeddingModel",
    source,
    options,
    [],
    (wasm, settings, weights, device) => wasm.loadEmbeddingModel(settings, weights, device),
  );
  return new EmbeddingModel(loaded, width, maxTokens);
}
