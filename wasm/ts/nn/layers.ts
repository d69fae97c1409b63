import * as check from "../check.js";
import type { Device } from "../device.js";
import type { Ints } from "../encode.js";
import { CoracleError } from "../errors.js";
import { arange, randn, where } from "../generated/functions.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";
import { Parameter } from "./cells.js";
import { uniform } from "./init.js";
import { type Layer, Module } from "./module.js";

export interface LinearOptions {
  /** True by default. */
  bias?: boolean;
  device?: Device;
}

export interface ConvOptions extends LinearOptions {
  stride?: Ints;
  padding?: Ints | "same" | "valid";
  dilation?: Ints;
  groups?: number;
}

export interface ConvTransposeOptions extends ConvOptions {
  padding?: Ints;
  outputPadding?: Ints;
}

/** @internal */
export function parameter(make: () => Tensor): Parameter {
  return tidy(() => new Parameter(make()));
}

/** @internal */
export function checkDivides(layer: string, parts: number, whole: number): void {
  if (
    !(
      check.count(`${layer}: the number of groups`, parts) > 0 &&
      check.count(`${layer}: a width`, whole) % parts === 0
    )
  ) {
    throw new CoracleError("invalid", `${layer}: ${parts} does not divide ${whole}`);
  }
}

/** A weight [outputs, inputs, ...kernel], and perhaps a bias. */
export abstract class Weighted extends Module {
  weight: Parameter;
  bias: Parameter | undefined;

  protected constructor(shape: readonly number[], outputs: number, { bias = true, device }: LinearOptions) {
    super();
    const bound =
      Math.max(
        shape.slice(1).reduce((product, size) => product * size),
        1,
      ) ** -0.5;
    this.weight = parameter(() => uniform(shape, bound, { device }));
    this.bias = check.flag("bias", bias) ? parameter(() => uniform([outputs], bound, { device })) : undefined;
  }
}

/** `x * weightᵀ + bias` */
export class Linear extends Weighted implements Layer {
  constructor(inputs: number, outputs: number, options: LinearOptions = {}) {
    check.options("Linear", options, ["bias", "device"]);
    super([check.count("Linear: outputs", outputs), check.count("Linear: inputs", inputs)], outputs, options);
  }

  forward(x: Tensor): Tensor {
    return x.linear(this.weight, this.bias);
  }
}

export abstract class Conv extends Weighted implements Layer {
  readonly #apply: (x: Tensor) => Tensor;

  protected constructor(
    dims: 1 | 2 | 3,
    isTransposed: boolean,
    inputs: number,
    outputs: number,
    kernelSize: Ints,
    options: ConvOptions = {},
  ) {
    const op = `conv${isTransposed ? "Transpose" : ""}${dims}d` as "conv1d";
    check.options(op, options, [
      "stride",
      "padding",
      "dilation",
      "groups",
      "bias",
      "device",
      ...(isTransposed ? ["outputPadding"] : []),
    ]);
    const { bias, device, ...settings } = options;
    const groups = settings.groups ?? 1;
    for (const channels of [inputs, outputs]) checkDivides(op, groups, channels);
    const kernel = typeof kernelSize === "number" ? Array<number>(dims).fill(kernelSize) : kernelSize;
    if (kernel?.length !== dims) check.refuse(`${op}: kernelSize`, `one size or ${dims}`, kernelSize);
    super([...(isTransposed ? [inputs, outputs / groups] : [outputs, inputs / groups]), ...kernel], outputs, {
      bias,
      device,
    });
    this.#apply = (x) => x[op](this.weight, this.bias, settings);
  }

  forward(x: Tensor): Tensor {
    return this.#apply(x);
  }
}

export class Conv1d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvOptions) {
    super(1, false, inputs, outputs, kernelSize, options);
  }
}

export class Conv2d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvOptions) {
    super(2, false, inputs, outputs, kernelSize, options);
  }
}

export class Conv3d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvOptions) {
    super(3, false, inputs, outputs, kernelSize, options);
  }
}

export class ConvTranspose1d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvTransposeOptions) {
    super(1, true, inputs, outputs, kernelSize, options);
  }
}

export class ConvTranspose2d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvTransposeOptions) {
    super(2, true, inputs, outputs, kernelSize, options);
  }
}

export class ConvTranspose3d extends Conv {
  constructor(inputs: number, outputs: number, kernelSize: Ints, options?: ConvTransposeOptions) {
    super(3, true, inputs, outputs, kernelSize, options);
  }
}

/** Looks up a vector for each index. */
export class Embedding extends Module implements Layer {
  weight: Parameter;
  readonly #paddingIdx: number | undefined;

  /** The vector at `paddingIdx` is zero, and gets no gradient. */
  constructor(count: number, width: number, options: { paddingIdx?: number; device?: Device } = {}) {
    super();
    check.options("Embedding", options, ["paddingIdx", "device"]);
    const { paddingIdx, device } = options;
    if (paddingIdx !== undefined && check.count("Embedding: paddingIdx", paddingIdx) >= count) {
      check.refuse("Embedding: paddingIdx", `below ${count}`, paddingIdx);
    }
    this.#paddingIdx = paddingIdx;
    this.weight = parameter(() => {
      const vectors = randn([count, width], { device });
      return paddingIdx === undefined
        ? vectors
        : vectors.maskedFill(arange(0, count, 1, { device }).unsqueeze(1).eq(paddingIdx), 0);
    });
  }

  forward(indices: Tensor): Tensor {
    return tidy(() => {
      const vectors = indices.embedding(this.weight);
      return this.#paddingIdx === undefined
        ? vectors
        : where(indices.unsqueeze(-1).eq(this.#paddingIdx), vectors.detach(), vectors);
    });
  }
}

/** In evaluation it does nothing. */
export class Dropout extends Module implements Layer {
  readonly p: number;

  constructor(p = 0.5) {
    super();
    this.p = check.number("Dropout: p", p);
  }

  forward(x: Tensor): Tensor {
    return x.dropout(this.training ? this.p : 0);
  }
}
