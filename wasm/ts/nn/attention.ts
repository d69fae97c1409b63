import * as check from "../check.js";
import { scaledDotProductAttention, zeros } from "../generated/functions.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";
import type { Parameter } from "./cells.js";
import { xavierUniform } from "./init.js";
import { checkDivides, Linear, type LinearOptions, parameter } from "./layers.js";
import { type Layer, Module } from "./module.js";

/** PyTorch's `MultiheadAttention` with `batch_first=True`, and with the names of its state dict. */
export class MultiheadAttention extends Module implements Layer {
  in_proj_weight: Parameter;
  in_proj_bias: Parameter | undefined;
  out_proj: Linear;
  readonly heads: number;
  readonly dropout: number;

  constructor(width: number, heads: number, options: LinearOptions & { dropout?: number } = {}) {
    super();
    check.options("MultiheadAttention", options, ["dropout", "bias", "device"]);
    checkDivides("MultiheadAttention", heads, width);
    const { dropout = 0, bias = true, device } = options;
    this.out_proj = new Linear(width, width, { bias, device });
    tidy(() => this.out_proj.bias?.set(zeros(width, { device })));
    this.in_proj_weight = parameter(() => xavierUniform([3 * width, width], 1, { device }));
    this.in_proj_bias = bias ? parameter(() => zeros(3 * width, { device })) : undefined;
    this.heads = heads;
    this.dropout = dropout;
  }

  /**
   * From queries [batch, T, width] and keys and values [batch, S, width] to [batch, T, width]. In a
   * bool mask true means attend, unlike in PyTorch's module.
   */
  forward(
    query: Tensor,
    key = query,
    value = key,
    options: { attnMask?: Tensor; isCausal?: boolean } = {},
  ): Tensor {
    return tidy(() => {
      const [weights, biases] = [this.in_proj_weight.chunk(3), this.in_proj_bias?.chunk(3)];
      const heads = (x: Tensor, part: number) =>
        x
          .linear(weights[part] as Tensor, biases?.[part])
          .unflatten(-1, [this.heads, -1])
          .transpose(-3, -2);
      const settings = { ...options, dropoutP: this.training ? this.dropout : 0 };
      const mixed = scaledDotProductAttention(heads(query, 0), heads(key, 1), heads(value, 2), settings);
      return this.out_proj.forward(mixed.transpose(-3, -2).flatten(-2));
    });
  }
}
