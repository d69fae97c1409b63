/** ONNX models, with all of `coracle` beside them. */

export { type CachedModel, clearCache, listCache } from "./cache.js";
export type { Progress } from "./folders.js";
export * from "./index.js";
export { loadOnnx, type OnnxOptions, type OnnxSource } from "./onnx/load.js";
export { OnnxModel, type Port } from "./onnx/model.js";
