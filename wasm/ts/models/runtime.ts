import * as models from "../generated/models.js";
import { loader, runtime } from "../runtime.js";

export type ModelWasm = typeof models;

export const loadWasm = loader(models, "models", () => new URL("./models.wasm", import.meta.url));
export const loaders = { cpu: loadWasm, gpu: loadWasm };
if (!runtime.hasExtras) Object.assign(runtime, loaders);
