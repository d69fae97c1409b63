/** f64, complex numbers, linear algebra, Fourier transforms and derivatives of functions, with all of `coracle`. */

import type { Ops } from "./generated/science-methods.js";

declare module "./tensor.js" {
  // `science/ops.ts` adds the methods.
  interface Tensor extends Ops {}
}

export * as fft from "./generated/science-fft.js";
export * from "./generated/science-functions.js";
export * as linalg from "./generated/science-linalg.js";
export * from "./index.js";
export { detectAnomaly } from "./science/anomaly.js";
export * as nn from "./science/nn.js";
export * as optim from "./science/optim.js";
export { type GradcheckOptions, gradcheck, hessian, jacobian, jvp, vjp, vmap } from "./science/transforms.js";
