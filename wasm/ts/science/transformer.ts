// The layers of the original transformer. Their inputs are [batch, length, width], as with PyTorch's `batch_first=True`.

import * as check from "../check.js";
import type { Device } from "../device.js";
import { MultiheadAttention } from "../nn/attention.js";
import { Linear } from "../nn/layers.js";
import { type Layer, Module } from "../nn/module.js";
import { LayerNorm } from "../nn/norms.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";

/** The defaults are PyTorch's. */
export interface TransformerOptions {
  dimFeedforward?: number;
  dropout?: number;
  activation?: "relu" | "gelu";
  layerNormEps?: number;
  /** Each part normalises its input, and not its sum with that. */
  normFirst?: boolean;
  device?: Device;
}

/** In a bool mask true means attend, unlike in PyTorch's modules. */
interface Masking {
  attnMask?: Tensor;
  isCausal?: boolean;
}

/** What both kinds of layer have. */
export abstract class Trunk extends Module {
  self_attn: MultiheadAttention;
  linear1: Linear;
  linear2: Linear;
  norm1: LayerNorm;
  norm2: LayerNorm;
  readonly #activation: "relu" | "gelu";
  readonly #normFirst: boolean;

  /** The heads must divide the width. */
  constructor(width: number, heads: number, options: TransformerOptions = {}) {
    super();
    check.options("a transformer's layer", options, [
      "dimFeedforward",
      "dropout",
      "activation",
      "layerNormEps",
      "normFirst",
      "device",
    ]);
    const { dimFeedforward = 2048, dropout = 0.1, activation = "relu", layerNormEps: eps, device } = options;
    check.oneOf("activation", activation, ["relu", "gelu"]);
    this.#activation = activation;
    this.#normFirst = check.flag("normFirst", options.normFirst ?? false);
    this.self_attn = new MultiheadAttention(width, heads, { dropout, device });
    this.linear1 = new Linear(width, dimFeedforward, { device });
    this.linear2 = new Linear(dimFeedforward, width, { device });
    this.norm1 = new LayerNorm(width, { eps, device });
    this.norm2 = new LayerNorm(width, { eps, device });
  }

  #dropped(x: Tensor): Tensor {
    return x.dropout(this.training ? this.self_attn.dropout : 0);
  }

  protected residual(x: Tensor, norm: LayerNorm, part: (x: Tensor) => Tensor): Tensor {
    if (this.#normFirst) return x.add(this.#dropped(part(norm.forward(x))));
    return norm.forward(x.add(this.#dropped(part(x))));
  }

  protected attendToItself(x: Tensor, masking: Masking): Tensor {
    return this.residual(x, this.norm1, (it) => this.self_attn.forward(it, it, it, masking));
  }

  protected feedForward(x: Tensor, norm: LayerNorm): Tensor {
    return this.residual(x, norm, (it) =>
      this.linear2.forward(this.#dropped(this.linear1.forward(it)[this.#activation]())),
    );
  }
}

/** PyTorch's `TransformerEncoderLayer`. */
export class TransformerEncoderLayer extends Trunk implements Layer {
  forward(x: Tensor, masking: Masking = {}): Tensor {
    return tidy(() => this.feedForward(this.attendToItself(x, masking), this.norm2));
  }
}

/** PyTorch's `TransformerDecoderLayer`. */
export class TransformerDecoderLayer extends Trunk {
  multihead_attn: MultiheadAttention;
  norm3: LayerNorm;

  constructor(width: number, heads: number, options: TransformerOptions = {}) {
    super(width, heads, options);
    const { layerNormEps: eps, device } = options;
    this.multihead_attn = new MultiheadAttention(width, heads, { dropout: this.self_attn.dropout, device });
    this.norm3 = new LayerNorm(width, { eps, device });
  }

  /** `x` attends to itself as `own` says, which is mostly `{ isCausal: true }`, and then to the encoder's `memory`. */
  forward(x: Tensor, memory: Tensor, own: Masking = {}, toMemory: Masking = {}): Tensor {
    return tidy(() => {
      const recall = (it: Tensor) => this.multihead_attn.forward(it, memory, memory, toMemory);
      return this.feedForward(this.residual(this.attendToItself(x, own), this.norm2, recall), this.norm3);
    });
  }
}
