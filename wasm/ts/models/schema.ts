// JSON schemas for replies. Their wasm module is fetched when the first one is used.

import { CoracleError } from "../errors.js";
import * as glue from "../generated/schema.js";
import { loader } from "../runtime.js";

const loadWasm = loader(glue, "schema", () => new URL("./schema.wasm", import.meta.url));

export type Schemas = glue.Schemas;

/** That module throws its messages as strings. */
export function explained<Result>(work: () => Result): Result {
  try {
    return work();
  } catch (error) {
    throw typeof error === "string" ? new CoracleError("invalid", error) : error;
  }
}

/** From the bytes of each token of a model, and its end tokens. */
export async function loadSchemas(
  folder: string | URL | undefined,
  [tokens, ends]: [Uint8Array[], number[]],
): Promise<Schemas> {
  await loadWasm(folder);
  return explained(() => new glue.Schemas(tokens, new Uint32Array(ends)));
}
