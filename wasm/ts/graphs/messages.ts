// Segments and message passing.

import * as check from "../check.js";
import type { Device } from "../device.js";
import { handleOn, OnDevice, optionalHandle, wasmOf } from "../extras.js";
import { recording } from "../scope.js";
import { checkTensor, Tensor } from "../tensor.js";

/** How rows are combined. Where there are none, each gives 0. */
export type Aggregation = "sum" | "mean" | "max";

function aggregation(name: string, how: Aggregation): number {
  return check.oneOf(`${name}: the aggregation`, how, ["sum", "mean", "max"]);
}

/** Says which segment each row of a tensor belongs to. It sorts once, so keep it while the index stays. */
export class Segments extends OnDevice {
  /** `index` is 1-d, in any order, and below `count`. */
  constructor(index: Tensor, count: number) {
    const { device, handle } = checkTensor("Segments: index", index);
    super(device, wasmOf("Segments", device).newSegments(handle, check.limit("Segments: count", count)));
  }

  #over(name: string, x: Tensor, how?: number): Tensor {
    const rows = handleOn(`${name}: x`, this.device, x);
    return Tensor.adopt(this.wasm.overSegments(this.handle, rows, how, recording.isOn), this.device);
  }

  /** From [rows, ...] to [count, ...]. */
  reduce(x: Tensor, how: Aggregation = "sum"): Tensor {
    return this.#over("reduce", x, aggregation("reduce", how));
  }

  /** The softmax over the rows of each segment. */
  softmax(x: Tensor): Tensor {
    return this.#over("softmax", x);
  }

  get [Symbol.toStringTag](): string {
    return "Segments";
  }
}

/** Combines the nodes of each graph in a batch: from [nodes, ...] to [graphs, ...]. */
export function globalPool(x: Tensor, batch: Tensor, graphs: number, how: Aggregation = "sum"): Tensor {
  const { device, handle } = checkTensor("globalPool: x", x);
  const pooled = wasmOf("globalPool", device).globalPool(
    handle,
    handleOn("globalPool: batch", device, batch),
    check.limit("globalPool: graphs", graphs),
    aggregation("globalPool", how),
    recording.isOn,
  );
  return Tensor.adopt(pooled, device);
}

const METHODS = [
  "propagate",
  "propagateNormalized",
  "atSources",
  "atTargets",
  "aggregate",
  "softmax",
] as const;

/** Edges that wasm has already. A class has only one constructor, so they come in place of an index. */
class Made {
  constructor(readonly parts: [Device, number]) {}
}

function sorted(edgeIndex: Tensor, sources: number, targets: number): [Device, number] {
  const { device, handle } = checkTensor("Edges: edgeIndex", edgeIndex);
  const counts = [check.limit("Edges: sources", sources), check.limit("Edges: targets", targets)] as const;
  return [device, wasmOf("Edges", device).newEdges(handle, ...counts)];
}

/**
 * The edges of a graph, along which messages go from sources to targets. It sorts them once, so keep it
 * while the graph stays the same. An edge with -1 at both ends is padding, and carries no message.
 */
export class Edges extends OnDevice {
  /** `edgeIndex` is [2, edges]: the sources, and then the targets. The numbers count their nodes. */
  constructor(edgeIndex: Tensor, sources: number, targets = sources) {
    super(
      ...((edgeIndex as unknown) instanceof Made
        ? (edgeIndex as unknown as Made).parts
        : sorted(edgeIndex, sources, targets)),
    );
  }

  /** @internal */
  static adopt(handle: number, device: Device): Edges {
    return new Edges(new Made([device, handle]) as unknown as Tensor, 0);
  }

  #along(
    name: (typeof METHODS)[number],
    x: Tensor,
    weights?: Tensor | null,
    how: Aggregation = "sum",
  ): Tensor {
    const result = this.wasm.alongEdges(
      METHODS.indexOf(name),
      this.handle,
      handleOn(`${name}: its tensor`, this.device, x),
      optionalHandle(`${name}: weights`, this.device, weights),
      aggregation(name, how),
      recording.isOn,
    );
    return Tensor.adopt(result, this.device);
  }

  /**
   * For each target, combines the rows of its sources, each times the weight of its edge. A sum or a
   * mean builds no tensor with a row for each edge.
   */
  propagate(x: Tensor, weights?: Tensor | null, how: Aggregation = "sum"): Tensor {
    return this.#along("propagate", x, weights, how);
  }

  /** The sum of a GCN: with a loop at each node, and divided by the roots of the degrees at both ends. */
  propagateNormalized(x: Tensor, weights?: Tensor | null): Tensor {
    return this.#along("propagateNormalized", x, weights);
  }

  /** For each edge, the row of its source. */
  atSources(x: Tensor): Tensor {
    return this.#along("atSources", x);
  }

  /** For each edge, the row of its target. */
  atTargets(x: Tensor): Tensor {
    return this.#along("atTargets", x);
  }

  /** Combines the messages that reach each target: from [edges, ...] to [targets, ...]. */
  aggregate(messages: Tensor, how: Aggregation = "sum"): Tensor {
    return this.#along("aggregate", messages, null, how);
  }

  /** The softmax over the edges that reach each target. */
  softmax(scores: Tensor): Tensor {
    return this.#along("softmax", scores);
  }

  get [Symbol.toStringTag](): string {
    return "Edges";
  }
}
