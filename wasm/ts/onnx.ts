/** ONNX models, with all of `coracle` beside them. */

export * from "./index.js";
export { loadOnnx, type OnnxOptions, type OnnxSource } from "./onnx/load.js";
export { OnnxModel, type Port } from "./onnx/model.js";
