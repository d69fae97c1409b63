/** Graphs, point clouds and compiled functions, with all of `coracle` beside them. */

export {
  Collater,
  type CollaterOptions,
  type Fields,
  type Graph,
  type TypedGraph,
} from "./graphs/collate.js";
export { Compiled, type CompileOptions, compile } from "./graphs/compile.js";
export { cond, forLoop } from "./graphs/flow.js";
export { GCNConv, PointConv } from "./graphs/layers.js";
export { type Aggregation, Edges, globalPool, Segments } from "./graphs/messages.js";
export {
  type FpsOptions,
  fps,
  type GridOptions,
  gridCluster,
  knn,
  knnGraph,
  nearest,
  Pairs,
  Picks,
  radius,
  radiusGraph,
  type SearchOptions,
} from "./graphs/points.js";
export * from "./index.js";
