// The module for science has the extras too, so it takes their place, whichever entry is imported first.

import "../extras.js";
import { CoracleError } from "../errors.js";
import * as science from "../generated/science.js";
import { loader, runtime, type Wasm } from "../runtime.js";

/** @internal */
export type ScienceWasm = typeof science;

const loadWasm = loader(science, "science", () => new URL("./science.wasm", import.meta.url));
Object.assign(runtime, { cpu: loadWasm, gpu: loadWasm });

/** @internal */
export function scienceOf(name: string, { wasm }: { wasm: Wasm }): ScienceWasm {
  if ("callScienceOp" in wasm) return wasm as ScienceWasm;
  throw new CoracleError(
    "invalid",
    `${name}: open its device with init or Device.open, after coracle/science is imported`,
  );
}
