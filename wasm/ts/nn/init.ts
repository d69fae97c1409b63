// Starting values for parameters, from the device's generator. They are PyTorch's.

import * as check from "../check.js";
import type { Device } from "../device.js";
import { rand, randn } from "../generated/functions.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";

type Shape = readonly number[];
type Options = { device?: Device };

/** Uniform between `-bound` and `bound`. */
export function uniform(shape: Shape, bound: number, options?: Options): Tensor {
  return tidy(() =>
    rand(shape, options)
      .mul(2 * check.number("uniform: bound", bound))
      .sub(bound),
  );
}

/** Normal with mean 0. */
export function normal(shape: Shape, std: number, options?: Options): Tensor {
  return tidy(() => randn(shape, options).mul(std));
}

/** The inputs and outputs of one unit, for a weight [outputs, inputs, ...kernel]. */
function fans(shape: Shape): [number, number] {
  const [outputs, inputs, ...kernel] = shape;
  if (outputs === undefined || inputs === undefined)
    check.refuse("a weight's shape", "of two or more dimensions", shape);
  const taps = kernel.reduce((product, size) => product * size, 1);
  return [Math.max(inputs * taps, 1), Math.max(outputs * taps, 1)];
}

/** Uniform with variance `gain² / fanIn`. The usual gain suits ReLU. */
export function kaimingUniform(shape: Shape, gain = Math.SQRT2, options?: Options): Tensor {
  return uniform(shape, gain * Math.sqrt(3 / fans(shape)[0]), options);
}

/** Normal with variance `gain² / fanIn`. */
export function kaimingNormal(shape: Shape, gain = Math.SQRT2, options?: Options): Tensor {
  return normal(shape, gain / Math.sqrt(fans(shape)[0]), options);
}

/** Uniform with variance `2 gain² / (fanIn + fanOut)`. */
export function xavierUniform(shape: Shape, gain = 1, options?: Options): Tensor {
  return uniform(shape, gain * Math.sqrt(6 / (fans(shape)[0] + fans(shape)[1])), options);
}

/** Normal with variance `2 gain² / (fanIn + fanOut)`. */
export function xavierNormal(shape: Shape, gain = 1, options?: Options): Tensor {
  return normal(shape, gain * Math.sqrt(2 / (fans(shape)[0] + fans(shape)[1])), options);
}
