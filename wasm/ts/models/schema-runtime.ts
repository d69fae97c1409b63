import * as glue from "../generated/schema.js";
import { loader } from "../runtime.js";

export const { Schemas } = glue;
export const loadWasm = loader(glue, "schema", () => new URL("./schema.wasm", import.meta.url));
