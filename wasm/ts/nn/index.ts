export { MultiheadAttention } from "./attention.js";
export { Buffer, Parameter } from "./cells.js";
export * as init from "./init.js";
export {
  Conv1d,
  Conv2d,
  Conv3d,
  type ConvOptions,
  ConvTranspose1d,
  ConvTranspose2d,
  ConvTranspose3d,
  type ConvTransposeOptions,
  Dropout,
  Embedding,
  Linear,
  type LinearOptions,
} from "./layers.js";
export { LSTM, type LSTMOptions, type LSTMState } from "./lstm.js";
export { type Layer, Module, Sequential } from "./module.js";
export { BatchNorm, GroupNorm, LayerNorm, type NormOptions, RMSNorm } from "./norms.js";
