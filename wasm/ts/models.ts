/** Language models and sentence embeddings, with all of `coracle` beside them. */

export { type CachedModel, clearCache, listCache } from "./cache.js";
export type { Progress } from "./folders.js";
export * from "./index.js";
export { CrossEncoder, loadCrossEncoder } from "./models/cross.js";
export { EmbeddingModel, type EmbedOptions, loadEmbeddingModel } from "./models/embedding.js";
export {
  type GenerateOptions,
  LanguageModel,
  type LayerResidency,
  loadModel,
  type Message,
  type Piece,
} from "./models/language.js";
export type { LoadOptions, ModelSource } from "./models/load.js";
