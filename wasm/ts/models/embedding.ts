import * as check from "../check.js";
import { type Loaded, type LoadOptions, load, Model, type ModelSource } from "./load.js";

/** A BERT model that turns texts into vectors. */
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

  /** Vectors of length 1, so that the dot product of two is their cosine similarity. */
  embed(text: string): Promise<Float32Array>;
  embed(texts: readonly string[]): Promise<Float32Array[]>;
  async embed(texts: string | readonly string[]): Promise<Float32Array | Float32Array[] | undefined> {
    const list = (Array.isArray(texts) ? Array.from(texts) : [texts]).map((text) =>
      check.text("embed: a text", text),
    );
    const embeddings = await this.wasm.embed(this.handle, list);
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
  return new EmbeddingModel(
    ...(await load("loadEmbeddingModel", source, options, [], (wasm, settings, weights, device) =>
      wasm.loadEmbeddingModel(settings, weights, device),
    )),
  );
}
