/** Language models and sentence embeddings, with all of `coracle` beside them. */

export * from "./index.js";
export { type CachedModel, clearCache, listCache } from "./models/cache.js";
export { EmbeddingModel, loadEmbeddingModel } from "./models/embedding.js";
export {
  type GenerateOptions,
  LanguageModel,
  type LayerResidency,
  loadModel,
  type Message,
  type Piece,
} from "./models/language.js";
export type { LoadOptions, ModelSource, Progress } from "./models/load.js";
