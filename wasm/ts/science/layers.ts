import * as check from "../check.js";
import type { Device } from "../device.js";
import { ones, randn, zeros } from "../generated/functions.js";
import { BagMode } from "../generated/science-words.js";
import type { Parameter } from "../nn/cells.js";
import { parameter } from "../nn/layers.js";
import { type Layer, Module } from "../nn/module.js";
import type { NormOptions } from "../nn/norms.js";
import type { Tensor } from "../tensor.js";

/** PyTorch's `InstanceNorm1d`, `2d` and `3d` in one, for any [N, C, ...]. It has parameters only if it is `affine`. */
export class InstanceNorm extends Module implements Layer {
  weight: Parameter | undefined;
  bias: Parameter | undefined;
  readonly eps: number | undefined;

  constructor(channels: number, options: NormOptions & { affine?: boolean } = {}) {
    super();
    check.options("InstanceNorm", options, ["eps", "affine", "device"]);
    const { affine = false, eps, device } = options;
    if (check.flag("InstanceNorm: affine", affine)) {
      this.weight = parameter(() => ones(channels, { device }));
      this.bias = parameter(() => zeros(channels, { device }));
    }
    this.eps = eps;
  }

  forward(x: Tensor): Tensor {
    return x.instanceNorm({ weight: this.weight, bias: this.bias, eps: this.eps });
  }
}

interface BagOptions {
  /** `"mean"` by default. */
  mode?: BagMode;
  includeLastOffset?: boolean;
  /** This index counts for nothing. */
  paddingIdx?: number;
}

/** PyTorch's `EmbeddingBag`. */
export class EmbeddingBag extends Module implements Layer {
  weight: Parameter;
  readonly #options: BagOptions;

  constructor(count: number, width: number, options: BagOptions & { device?: Device } = {}) {
    super();
    check.options("EmbeddingBag", options, ["mode", "includeLastOffset", "paddingIdx", "device"]);
    const { device, ...settings } = options;
    check.oneOf("EmbeddingBag: mode", settings.mode ?? "mean", BagMode);
    this.weight = parameter(() => randn([count, width], { device }));
    this.#options = settings;
  }

  /** Each row of a matrix is a bag. A vector needs `offsets`, which say where each bag starts. */
  forward(indices: Tensor, offsets?: Tensor, perSampleWeights?: Tensor): Tensor {
    return indices.embeddingBag(this.weight, { ...this.#options, offsets, perSampleWeights });
  }
}
