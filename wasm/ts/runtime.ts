// Loads the wasm modules. A visitor needs just one: for the GPU, for the CPU, or one that has
// both and either the models or the extras, which may come with the science.

import { CoracleError, type ErrorDetails, type ErrorKind, explainTrap } from "./errors.js";
import * as cpu from "./generated/cpu.js";
import * as gpu from "./generated/gpu.js";
import { node } from "./node.js";

type Exports<Module> = Omit<Module, "default" | "initSync">;

/** What those with WebGPU have. */
export type GpuWasm = Exports<typeof gpu>;

/** What all of them have. */
export type Wasm = Omit<Exports<typeof cpu>, "openCpu">;

type Loader<Module> = (folder?: string | URL) => Promise<Module>;

interface Glue {
  default(options: { module_or_path: BufferSource | Response }): Promise<unknown>;
  /** The module for JSON schemas has neither. */
  start?: Wasm["start"];
  failure?: Wasm["failure"];
}

// A module with one function, which makes a 128-bit vector.
const USES_SIMD = [
  0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 123, 3, 2, 1, 0, 10, 8, 1, 6, 0, 65, 0, 253, 15, 11,
];

async function read(source: string | URL): Promise<BufferSource | Response> {
  // Node cannot fetch a file.
  const files = node?.getBuiltinModule("node:fs");
  if (files && String(source).startsWith("file:")) return files.readFileSync(new URL(source));
  const response = await fetch(source);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response;
}

/** A panic ends in a trap, which says only "unreachable". These functions throw the panic in its place. */
function withPanics<Module extends Glue>(glue: Module): Module {
  const guard =
    (call: (...values: unknown[]) => unknown) =>
    (...values: unknown[]) => {
      try {
        return call(...values);
      } catch (error) {
        throw error instanceof WebAssembly.RuntimeError ? (glue.failure?.() ?? explainTrap(error)) : error;
      }
    };
  return Object.fromEntries(
    Object.entries(glue).map(([name, call]) => [name, guard(call)]),
  ) as unknown as Module;
}

async function instantiate<Module extends Glue>(glue: Module, source: string | URL): Promise<Module> {
  if (typeof WebAssembly !== "object" || !WebAssembly.validate(new Uint8Array(USES_SIMD))) {
    throw new CoracleError("no-adapter", "coracle needs WebAssembly with SIMD, which this browser lacks");
  }
  try {
    await glue.default({ module_or_path: await read(source) });
  } catch (error) {
    const advice = "if it is served from elsewhere, name that folder as the option wasmFolder";
    throw new CoracleError("file", `cannot load the wasm file ${source} (${error}); ${advice}`);
  }
  glue.start?.(
    (kind: ErrorKind, message: string, details?: ErrorDetails) => new CoracleError(kind, message, details),
    explainTrap,
  );
  return withPanics(glue);
}

/** A function that loads a module once. After a failure it tries again. */
export function loader<Module extends Glue>(glue: Module, name: string, usual: () => URL): Loader<Module> {
  let loading: Promise<Module> | undefined;
  return (folder) => {
    loading ??= instantiate(
      glue,
      folder ? `${String(folder).replace(/\/$/, "")}/${name}.wasm` : usual(),
    ).catch((error) => {
      loading = undefined;
      throw error;
    });
    return loading;
  };
}

export interface Loaders {
  cpu: Loader<Exports<typeof cpu>>;
  gpu: Loader<GpuWasm>;
}

/** The modules that new devices run in. Importing the extras replaces both, and else the models do. */
export const runtime: Loaders & { hasExtras?: true } = {
  // Bundlers find the files by these literals.
  cpu: loader(cpu, "cpu", () => new URL("./cpu.wasm", import.meta.url)),
  gpu: loader(gpu, "gpu", () => new URL("./gpu.wasm", import.meta.url)),
};
