/** Tensors, autograd, layers and optimizers, on the visitor's GPU. Start with `await init()`. */

export type { TensorBuffer } from "./buffer.js";
export { loadCheckpoint, saveCheckpoint } from "./checkpoint.js";
export { type TensorOptions, tensor } from "./create.js";
export { type CustomGradient, CustomOp, type CustomOpDefinition } from "./custom.js";
export { Device, type DeviceOptions, init, type Stats, type TierStats } from "./device.js";
export type { Index, Ints } from "./encode.js";
export { CoracleError, type ErrorKind } from "./errors.js";
export * from "./generated/functions.js";
export type { DType, Reduction } from "./generated/words.js";
export { drawImage, fromImage, type ImageOptions, toImageData } from "./image.js";
export { autocast, GradScaler } from "./mixed.js";
export * as nn from "./nn/index.js";
export { logPlacement } from "./ops.js";
export * as optim from "./optim.js";
export { checkpoint } from "./recompute.js";
export { type FileSource, loadSafetensors, saveSafetensors } from "./safetensors.js";
export { keep, noGrad, tidy } from "./scope.js";
export { type Nested, Tensor, type TensorData } from "./tensor.js";
export type { WebGpu } from "./webgpu.js";
