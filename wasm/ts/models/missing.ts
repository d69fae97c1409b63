// Tells a model that does not exist from one that lacks a file, or is gated.

import { CoracleError } from "../errors.js";
import { folderUrl, hubId, requestSettings } from "../folders.js";
import type { LoadOptions, ModelSource } from "./load.js";
import { loadWasm } from "./runtime.js";

/** How a load fails at its first request. A hub answers 401 to strangers, to keep private names secret. */
const NOTHING_FOUND = /config\.json: the server refuses access \(401\)|it has no config\.json/;
/** A hub lists the files of every model that it shows, even of a gated one. */
const NOT_LISTED = /^cannot list the files .*\(the server answered 40[14]\)/;

/**
 * The error of a failed load, or a plainer one if the hub does not know the model.
 * @internal
 */
export async function explainMissing(
  error: unknown,
  source: ModelSource,
  options: LoadOptions,
): Promise<unknown> {
  const [id] = (typeof source === "string" && hubId(source)) || [];
  if (!id || !(error instanceof CoracleError)) return error;
  const url = folderUrl(id, options.hubUrl);
  if (!error.message.includes(url)) return error;
  let listing = error.message;
  if (NOTHING_FOUND.test(error.message)) {
    const wasm = await loadWasm(options.wasmFolder);
    listing = await wasm.filesOnHub(url, ...requestSettings(options)).then(
      () => "",
      (failure: Error) => failure.message,
    );
  }
  if (!NOT_LISTED.test(listing)) return error;
  const advice = "check the spelling, or if it is private, send a token in an Authorization header";
  return new CoracleError(error.kind, `there is no such model as ${id} on ${new URL(url).host}; ${advice}`);
}
