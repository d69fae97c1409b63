// Searches, sampling and grids, with torch_cluster's semantics.

import * as check from "../check.js";
import type { Device } from "../device.js";
import { handleOn, OnDevice, optionalHandle, wasmOf } from "../extras.js";
import { checkTensor, Tensor } from "../tensor.js";
import { Edges } from "./messages.js";

export interface SearchOptions {
  /** The example of each point of `x`. It must be sorted, and no pair crosses examples. */
  batch?: Tensor;
  /** The same for `y`. */
  batchY?: Tensor;
  /** Makes the distance 1 minus the cosine of the angle. */
  cosine?: boolean;
  /** Lets a point of a graph be its own neighbour. */
  selfLoops?: boolean;
  /** The most that a search by radius gives for one query, by default 32. The nearest are kept. */
  maxNeighbors?: number;
}

export interface FpsOptions {
  batch?: Tensor;
  /** How many there are. It is needed unless the batch vector came from the host, outside `compile`. */
  examples?: number;
  /** Draws each example's first pick, in place of taking its first point. */
  randomStart?: boolean;
}

type Coordinates = number | readonly number[];

export interface GridOptions {
  /** By default the least coordinates, and the greatest. */
  start?: Coordinates;
  end?: Coordinates;
  /** Gives each example a copy of the grid. */
  batch?: Tensor;
}

/** What a search gives. */
export abstract class Found extends OnDevice {
  /** Of a fixed size, with -1 for what is missing. It reads nothing back. */
  padded(): Tensor {
    return Tensor.adopt(this.wasm.paddedForm(this.handle), this.device);
  }

  /** With no -1. It reads back their number. */
  async compact(): Promise<Tensor> {
    return Tensor.adopt(await this.wasm.compactForm(this.handle), this.device);
  }
}

/** Indices of points. */
export class Picks extends Found {
  /** @internal */
  static adopt(handle: number, device: Device): Picks {
    return new Picks(device, handle);
  }

  get [Symbol.toStringTag](): string {
    return "Picks";
  }
}

/** Pairs of points, as [2, count]. */
export class Pairs extends Found {
  /** @internal */
  static adopt(handle: number, device: Device): Pairs {
    return new Pairs(device, handle);
  }

  /** From each neighbour to its query, with padding. Neither this nor its use reads anything back. */
  edges(): Edges {
    return Edges.adopt(this.wasm.edgesOfPairs(this.handle), this.device);
  }

  get [Symbol.toStringTag](): string {
    return "Pairs";
  }
}

const SEARCHES = {
  knn: ["batchY"],
  knnGraph: ["selfLoops"],
  radius: ["batchY", "maxNeighbors"],
  radiusGraph: ["selfLoops", "maxNeighbors"],
  nearest: ["batchY"],
};

function search(
  name: keyof typeof SEARCHES,
  x: Tensor,
  y: Tensor,
  reach: number,
  options: SearchOptions,
): [number, Device] {
  check.options(name, options, ["batch", "cosine", ...SEARCHES[name]]);
  const { device, handle } = checkTensor(`${name}: x`, x);
  const [wasm, queries] = [wasmOf(name, device), handleOn(`${name}: y`, device, y)];
  const settings = wasm.searchOptions(
    optionalHandle(`${name}: batch`, device, options.batch),
    optionalHandle(`${name}: batchY`, device, options.batchY),
    check.flag(`${name}: cosine`, options.cosine ?? false),
    check.flag(`${name}: selfLoops`, options.selfLoops ?? false),
    options.maxNeighbors === undefined
      ? undefined
      : check.limit(`${name}: maxNeighbors`, options.maxNeighbors),
  );
  try {
    return [wasm.search(Object.keys(SEARCHES).indexOf(name), handle, queries, reach, settings), device];
  } finally {
    wasm.free(settings);
  }
}

/** For each of the points `y`, the `k` nearest of `x`, nearest first. Row 0 indexes `y`, and row 1 `x`. */
export function knn(x: Tensor, y: Tensor, k: number, options: SearchOptions = {}): Pairs {
  return Pairs.adopt(...search("knn", x, y, check.limit("knn: k", k), options));
}

/** The `k` nearest of each point. The rows are the neighbours and the centres. */
export function knnGraph(x: Tensor, k: number, options: SearchOptions = {}): Pairs {
  return Pairs.adopt(...search("knnGraph", x, x, check.limit("knnGraph: k", k), options));
}

/** Like `knn`, for the points that are less than `r` away. */
export function radius(x: Tensor, y: Tensor, r: number, options: SearchOptions = {}): Pairs {
  return Pairs.adopt(...search("radius", x, y, check.number("radius: r", r), options));
}

/** Like `knnGraph`, for the points that are less than `r` away. */
export function radiusGraph(x: Tensor, r: number, options: SearchOptions = {}): Pairs {
  return Pairs.adopt(...search("radiusGraph", x, x, check.number("radiusGraph: r", r), options));
}

/** For each of the points `x`, the nearest of `y`. If one has none, the compact form is an error. */
export function nearest(x: Tensor, y: Tensor, options: SearchOptions = {}): Picks {
  return Picks.adopt(...search("nearest", x, y, 1, options));
}

/** Picks `ceil(n * ratio)` of each example's `n` points, each the farthest from those before it. */
export function fps(x: Tensor, ratio: number, options: FpsOptions = {}): Picks {
  check.options("fps", options, ["batch", "examples", "randomStart"]);
  const { device, handle } = checkTensor("fps: x", x);
  const found = wasmOf("fps", device).fps(
    handle,
    check.number("fps: ratio", ratio),
    optionalHandle("fps: batch", device, options.batch),
    options.examples === undefined ? undefined : check.limit("fps: examples", options.examples),
    check.flag("fps: randomStart", options.randomStart ?? false),
  );
  return Picks.adopt(found, device);
}

/** The id of each point's cell. The first axis varies fastest, and ids are not compacted. */
export function gridCluster(pos: Tensor, size: Coordinates, options: GridOptions = {}): Tensor {
  check.options("gridCluster", options, ["start", "end", "batch"]);
  const { device, handle } = checkTensor("gridCluster: pos", pos);
  const list = (name: string, value: Coordinates) =>
    Float32Array.from([value].flat(), (it) => check.number(`gridCluster: ${name}`, it));
  const [start, end] = (["start", "end"] as const).map((it) =>
    options[it] === undefined ? undefined : list(it, options[it]),
  );
  const batch = optionalHandle("gridCluster: batch", device, options.batch);
  return Tensor.adopt(
    wasmOf("gridCluster", device).gridCluster(handle, list("size", size), start, end, batch),
    device,
  );
}
