import * as check from "../check.js";
import { CoracleError } from "../errors.js";
import { handleOn, wasmOf } from "../extras.js";
import { checkTensor, Tensor } from "../tensor.js";

export type Fields = Record<string, Tensor>;

export interface Graph {
  /** Each has a row for every node. */
  nodes: Fields;
  /** `index` is [2, edges], and each other has a row for every edge. */
  edges?: Fields;
  /** Those of the whole graph, such as its label. */
  globals?: Fields;
}

export interface TypedGraph {
  nodes: Record<string, Fields>;
  /** A type is written as "author writes paper": its source's type, its name and its target's type. */
  edges?: Record<string, Fields>;
  globals?: Fields;
}

export interface CollaterOptions {
  graphs: number;
  /** So many of each type, unless `nodesOf` or `edgesOf` says otherwise. */
  nodes: number;
  edges: number;
  nodesOf?: Record<string, number>;
  edgesOf?: Record<string, number>;
  /** Too large a batch then loses its last graphs, nodes and edges, and is no error. */
  trim?: boolean;
}

type Field = [type: string[], name: string, value: unknown];

/** A plain graph's types have no names. */
const PLAIN_EDGES = "  ";

function edgeType(text: string): string[] {
  const names = text.split(" ");
  return names.length === 3 ? names : check.refuse("a type of edge", 'like "author writes paper"', text);
}

function fieldsOf(graph: TypedGraph): Field[] {
  const listed = (type: string[], fields: Fields = {}) =>
    Object.entries(fields).map((it): Field => [type, ...it]);
  return [
    ...Object.entries(graph.nodes ?? {}).flatMap(([type, fields]) => listed([type], fields)),
    ...Object.entries(graph.edges ?? {}).flatMap(([type, fields]) => listed(edgeType(type), fields)),
    ...listed([], graph.globals),
  ];
}

function checkGraphs<Item>(graphs: readonly Item[]): readonly Item[] {
  if (!Array.isArray(graphs)) check.refuse("collate: graphs", "an array", graphs);
  for (const graph of graphs) check.options("collate: a graph", graph, ["nodes", "edges", "globals"]);
  return graphs;
}

/**
 * Pads batches to set counts of graphs, nodes and edges, so that one program serves them all.
 *
 * Nodes, edges and globals gain a `mask` of the real ones, and nodes their `batch` vector. A batch that
 * needs padding must leave room for a dummy graph, and for a node that padding edges can join.
 */
export class Collater {
  readonly #counts: Uint32Array;
  readonly #byType: [string[], number][];
  readonly #trims: boolean;

  constructor(options: CollaterOptions) {
    check.options("Collater", options, ["graphs", "nodes", "edges", "nodesOf", "edgesOf", "trim"]);
    this.#counts = Uint32Array.from(["graphs", "nodes", "edges"] as const, (it) =>
      check.limit(`Collater: ${it}`, options[it]),
    );
    const counted = (counts: Record<string, number> | undefined, names: (type: string) => string[]) =>
      Object.entries(counts ?? {}).map(([type, count]): [string[], number] => [
        names(type),
        check.limit(`Collater: ${type}`, count),
      ]);
    this.#byType = [...counted(options.nodesOf, (type) => [type]), ...counted(options.edgesOf, edgeType)];
    this.#trims = check.flag("Collater: trim", options.trim ?? false);
  }

  /** The graphs must have the same fields. */
  async collate(graphs: readonly Graph[]): Promise<Required<Graph>> {
    const typed = checkGraphs(graphs).map(({ nodes, edges = {}, globals }) => ({
      nodes: { "": nodes },
      edges: { [PLAIN_EDGES]: edges },
      globals,
    }));
    const { nodes, edges, globals } = await this.collateTyped(typed);
    return { nodes: nodes[""] ?? {}, edges: edges[PLAIN_EDGES] ?? {}, globals };
  }

  /** The graphs must have the same types and fields, though they may have no rows in some. */
  async collateTyped(graphs: readonly TypedGraph[]): Promise<Required<TypedGraph>> {
    const all = checkGraphs(graphs).map(fieldsOf);
    const first = all[0]?.[0];
    if (!first) throw new CoracleError("invalid", "collate: it needs a graph, with a field of its nodes");
    const { device } = checkTensor(`collate: ${first[1]}`, first[2]);
    const given = all.map((it) =>
      it.map(([type, name, value]) => [type, name, handleOn(`collate: ${name}`, device, value)]),
    );
    const fields = await wasmOf("collate", device).collate(given, this.#counts, this.#byType, this.#trims);

    const store = (type: string) =>
      Object.fromEntries(
        fields
          .filter(([own]) => JSON.stringify(own) === type)
          .map(([, name, it]) => [name, Tensor.adopt(it, device)]),
      );
    const stores = (length: number) => {
      const types = new Map(
        fields
          .filter(([type]) => type.length === length)
          .map(([type]) => [type.join(" "), JSON.stringify(type)]),
      );
      return Object.fromEntries([...types].map(([name, type]) => [name, store(type)]));
    };
    return { nodes: stores(1), edges: stores(3), globals: store("[]") };
  }
}
