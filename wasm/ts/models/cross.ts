import * as check from "../check.js";
import { CoracleError } from "../errors.js";
import { type Loaded, type LoadOptions, load, Model, type ModelSource } from "./load.js";

/** A model that reads two texts together, such as a query and a passage, and scores them. */
export class CrossEncoder extends Model {
  /** The name of each value in a score. A reranker has one. */
  readonly labels: readonly string[];
  /** How much of a pair it reads. */
  readonly maxTokens: number;

  /** Use `loadCrossEncoder`. */
  constructor(loaded: Loaded, labels: string[], maxTokens: number) {
    super(loaded);
    this.labels = labels;
    this.maxTokens = maxTokens;
  }

  /** For each pair, the value of each label, as sentence-transformers gives it. */
  async score(pairs: readonly (readonly [string, string])[]): Promise<Float32Array[]> {
    if (!Array.isArray(pairs) || !Array.from(pairs).every((pair) => Array.isArray(pair) && pair.length === 2))
      throw new CoracleError("invalid", "score: it takes a list of pairs, such as [[query, passage]]");
    const texts = pairs.flat();
    const scores = await this.wasm.scorePairs(
      this.handle,
      texts.map((text) => check.text("score: a text", text)),
    );
    const cut = scores.filter(([, isTruncated]) => isTruncated).length;
    if (cut > 0)
      console.warn(`coracle: ${cut} of the pairs had to be cut to the model's ${this.maxTokens} tokens`);
    return scores.map(([values]) => values);
  }
}

/** Loads a cross-encoder, such as `cross-encoder/ms-marco-MiniLM-L6-v2`. */
export async function loadCrossEncoder(
  source: ModelSource,
  options: LoadOptions = {},
): Promise<CrossEncoder> {
  const [loaded, labels, maxTokens] = await load(
    "loadCrossEncoder",
    source,
    options,
    [],
    (wasm, settings, weights, device) => wasm.loadCrossEncoder(settings, weights, device),
  );
  return new CrossEncoder(loaded, labels, maxTokens);
}
