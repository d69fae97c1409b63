// Finds WebGPU in any runtime, and shows it to wgpu as a browser would.

import { CoracleError } from "./errors.js";
import { node } from "./node.js";
import type { Adapter } from "./quirks.js";

/** `navigator.gpu`, or an object like it. */
export interface WebGpu {
  requestAdapter(options?: object): Promise<object | null>;
  readonly wgslLanguageFeatures?: object;
}

/** One of WebGPU's classes, where TypeScript knows them. */
export type WebGpuType<Name extends string> = typeof globalThis extends {
  [Key in Name]: { prototype: infer Instance };
}
  ? Instance
  : unknown;

const globals = globalThis as { navigator?: { gpu?: WebGpu } };

/**
 * Fails if there is no adapter. It finds out before the wasm file is fetched, since that depends on the device.
 * @internal
 */
export async function findWebGpu(given: WebGpu | undefined, mayBeSoftware: boolean): Promise<WebGpu> {
  const webGpu = given ?? globals.navigator?.gpu;
  if (!webGpu) {
    const absence =
      globalThis.isSecureContext === false ? "WebGPU needs https or localhost" : "there is no WebGPU here";
    throw new CoracleError("no-adapter", absence);
  }
  const adapter = (await webGpu.requestAdapter({ powerPreference: "high-performance" })) as Adapter | null;
  // Deno does not mark lavapipe as a software adapter.
  const isSoftware = adapter?.info?.isFallbackAdapter || adapter?.info?.description?.startsWith("llvmpipe");
  if (!adapter || (isSoftware && !mayBeSoftware))
    throw new CoracleError("no-adapter", `WebGPU has ${adapter ? "only a software" : "no"} adapter here`);
  if (node) await (await import("./quirks.js")).mendWebGpu(adapter);
  return webGpu;
}

/**
 * wgpu takes `navigator.gpu`, and only where there is a `Window`. So both are there for the length of one
 * synchronous call, in which no other code runs.
 * @internal
 */
export function withWebGpu<Result>(webGpu: WebGpu, call: () => Result): Result {
  const gpu: WebGpu = {
    requestAdapter: (options) => webGpu.requestAdapter(options),
    // Deno has none, and Dawn's is no real set.
    wgslLanguageFeatures: new Set(webGpu.wgslLanguageFeatures as Iterable<string> | undefined),
  };
  const standIns = Object.entries({ Window: Object, navigator: { gpu } });
  const before = standIns.map(([name]) => [name, Object.getOwnPropertyDescriptor(globalThis, name)] as const);
  for (const [name, value] of standIns)
    Reflect.defineProperty(globalThis, name, { value, configurable: true });
  try {
    return call();
  } finally {
    for (const [name, property] of before) {
      if (property) Reflect.defineProperty(globalThis, name, property);
      else Reflect.deleteProperty(globalThis, name);
    }
  }
}

function classNamed(name: string): object {
  return { [Symbol.hasInstance]: (value: object) => value?.constructor?.name === name };
}

/**
 * wgpu tells errors apart by these classes, which in Node are no globals. Its glue imports them from here.
 * @internal
 */
export const GPUValidationError = classNamed("GPUValidationError");
/** @internal */
export const GPUInternalError = classNamed("GPUInternalError");
/** @internal */
export const GPUOutOfMemoryError = classNamed("GPUOutOfMemoryError");
