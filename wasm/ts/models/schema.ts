// JSON schemas for replies. Their wasm module and its glue are fetched when the first one is used.

import { CoracleError, explainTrap } from "../errors.js";
import type * as glue from "../generated/schema.js";

export type Schemas = glue.Schemas;

/** That module throws its messages as strings. */
export function explained<Result>(work: () => Result): Result {
  try {
    return work();
  } catch (error) {
    throw typeof error === "string" ? new CoracleError("invalid", error) : explainTrap(error);
  }
}

/** From the bytes of each token of a model, and its end tokens. */
export async function loadSchemas(
  folder: string | URL | undefined,
  [tokens, ends]: [Uint8Array[], number[]],
): Promise<Schemas> {
  const { loadWasm, Schemas } = await import("./schema-runtime.js");
  await loadWasm(folder);
  return explained(() => new Schemas(tokens, new Uint32Array(ends)));
}
