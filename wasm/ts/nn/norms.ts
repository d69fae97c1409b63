// Normalisation layers. Each starts with a weight of ones, and a bias of zeros.

import * as check from "../check.js";
import type { Device } from "../device.js";
import type { Ints } from "../encode.js";
import { ones, zeros } from "../generated/functions.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";
import { Buffer, type Parameter } from "./cells.js";
import { checkDivides, parameter } from "./layers.js";
import { type Layer, Module } from "./module.js";

export interface NormOptions {
  /** What is added to the variance. */
  eps?: number;
  device?: Device;
}

export abstract class Norm extends Module {
  weight: Parameter;
  bias: Parameter | undefined;
  readonly eps: number | undefined;

  protected constructor(shape: Ints, hasBias: boolean, { eps, device }: NormOptions) {
    super();
    this.weight = parameter(() => ones(shape, { device }));
    this.bias = check.flag("bias", hasBias) ? parameter(() => zeros(shape, { device })) : undefined;
    this.eps = eps;
  }

  protected get settings(): { weight: Tensor; bias?: Tensor; eps?: number } {
    return { weight: this.weight, bias: this.bias, eps: this.eps };
  }
}

export class LayerNorm extends Norm implements Layer {
  /** For last dimensions of this shape. */
  constructor(shape: Ints, options: NormOptions & { bias?: boolean } = {}) {
    check.options("LayerNorm", options, ["eps", "bias", "device"]);
    super(shape, options.bias ?? true, options);
  }

  forward(x: Tensor): Tensor {
    return x.layerNorm(this.weight.shape, this.settings);
  }
}

export class RMSNorm extends Norm implements Layer {
  /** For last dimensions of this shape. */
  constructor(shape: Ints, options: NormOptions = {}) {
    check.options("RMSNorm", options, ["eps", "device"]);
    super(shape, false, options);
  }

  forward(x: Tensor): Tensor {
    return x.rmsNorm(this.weight.shape, { weight: this.weight, eps: this.eps });
  }
}

export class GroupNorm extends Norm implements Layer {
  readonly groups: number;

  constructor(groups: number, channels: number, options: NormOptions = {}) {
    check.options("GroupNorm", options, ["eps", "device"]);
    checkDivides("GroupNorm", groups, channels);
    super(channels, true, options);
    this.groups = groups;
  }

  forward(x: Tensor): Tensor {
    return x.groupNorm(this.groups, this.settings);
  }
}

/** PyTorch's `BatchNorm1d`, `2d` and `3d` in one. Its fields have the names of PyTorch's state dict. */
export class BatchNorm extends Norm implements Layer {
  readonly running_mean: Buffer;
  readonly running_var: Buffer;
  readonly num_batches_tracked: Buffer;
  /** The share of each batch in the running statistics. */
  readonly momentum: number;

  constructor(channels: number, options: NormOptions & { momentum?: number } = {}) {
    check.options("BatchNorm", options, ["eps", "momentum", "device"]);
    super(channels, true, options);
    const { momentum = 0.1, device } = options;
    this.running_mean = tidy(() => new Buffer(zeros(channels, { device })));
    this.running_var = tidy(() => new Buffer(ones(channels, { device })));
    this.num_batches_tracked = tidy(() => new Buffer(zeros([], { dtype: "i32", device })));
    this.momentum = check.number("BatchNorm: momentum", momentum);
  }

  forward(x: Tensor): Tensor {
    if (!this.training) return x.batchNorm(this.running_mean, this.running_var, this.settings);
    return tidy(() => {
      const [result, mean, variance] = x.batchNormTrain(this.settings);
      const blend = (running: Buffer, batch: Tensor) =>
        running.set(running.mul(1 - this.momentum).add(batch.mul(this.momentum)));
      if (x.numel > 0) {
        blend(this.running_mean, mean);
        blend(this.running_var, variance);
      }
      this.num_batches_tracked.set(this.num_batches_tracked.add(1));
      return result;
    });
  }
}
