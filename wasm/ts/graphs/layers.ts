// Layers. Their state-dict names and initialisers are PyTorch Geometric's.

import * as check from "../check.js";
import { cat, zeros } from "../generated/functions.js";
import type { Parameter } from "../nn/cells.js";
import { xavierUniform } from "../nn/init.js";
import { Linear, type LinearOptions, parameter } from "../nn/layers.js";
import { type Layer, Module } from "../nn/module.js";
import { tidy } from "../scope.js";
import type { Tensor } from "../tensor.js";
import { Edges } from "./messages.js";

function checkEdges(layer: string, edges: unknown): void {
  if (!(edges instanceof Edges)) check.refuse(`${layer}: edges`, "an Edges", edges);
}

/** The graph convolution of Kipf and Welling. */
export class GCNConv extends Module {
  lin: Linear;
  bias: Parameter | undefined;

  constructor(inputs: number, outputs: number, options: LinearOptions = {}) {
    super();
    check.options("GCNConv", options, ["bias", "device"]);
    const { bias = true, device } = options;
    this.lin = new Linear(inputs, outputs, { bias: false, device });
    tidy(() => this.lin.weight.set(xavierUniform([outputs, inputs], 1, { device })));
    this.bias = check.flag("bias", bias) ? parameter(() => zeros([outputs], { device })) : undefined;
  }

  /** From [nodes, inputs] to [nodes, outputs], with a weight for each edge if they are given. */
  forward(x: Tensor, edges: Edges, weights?: Tensor): Tensor {
    checkEdges("GCNConv", edges);
    return tidy(() => {
      const mixed = edges.propagateNormalized(this.lin.forward(x), weights);
      return this.bias ? mixed.add(this.bias) : mixed;
    });
  }
}

/**
 * The set abstraction of PointNet++: a centre takes the maximum of what a network makes of each
 * neighbour's features and offset.
 */
export class PointConv extends Module {
  local_nn: Layer;
  global_nn: Layer | undefined;

  /** `local` takes a neighbour's features and then its offset. `global` takes the maximum. */
  constructor(local: Layer, global?: Layer) {
    super();
    for (const layer of global === undefined ? [local] : [local, global])
      if (typeof layer?.forward !== "function") check.refuse("PointConv: each argument", "a layer", layer);
    this.local_nn = local;
    this.global_nn = global;
  }

  /** `x` are the features of the points, if they have any. The edges lead from points to centres. */
  forward(x: Tensor | null, points: Tensor, centres: Tensor, edges: Edges): Tensor {
    checkEdges("PointConv", edges);
    return tidy(() => {
      const offsets = edges.atSources(points).sub(edges.atTargets(centres));
      const messages = this.local_nn.forward(x ? cat([edges.atSources(x), offsets], 1) : offsets);
      const largest = edges.aggregate(messages, "max");
      return this.global_nn?.forward(largest) ?? largest;
    });
  }
}
