// All layers.

export * from "../nn/index.js";
export type { RecurrentOptions } from "../nn/recurrent.js";
export { EmbeddingBag, InstanceNorm } from "./layers.js";
export { GRU, RNN } from "./recurrent.js";
export { TransformerDecoderLayer, TransformerEncoderLayer, type TransformerOptions } from "./transformer.js";
