import * as models from "../generated/models.js";
import { loader, runtime } from "../runtime.js";

export type ModelWasm = typeof models;

export const loadWasm = loader(models, "models", () => new URL("./models.wasm", import.meta.url));
runtime.cpu = loadWasm;
runtime.gpu = loadWasm;
