// Works around faults in the WebGPU of Node, Deno and Bun. No browser loads this.

type Method = (...given: unknown[]) => unknown;

/** @internal */
export interface Adapter {
  info?: { isFallbackAdapter?: boolean; description?: string };
  features: object;
  requestDevice(): Promise<{ queue: object; destroy(): void }>;
}

const mended = new WeakSet<object>();

/**
 * Has a method get copies of its typed arrays, for a runtime that reads one from the start of its buffer,
 * wherever it really starts. wgpu's arrays lie within wasm memory, so every result would be wrong.
 */
function copyArraysFor(prototype: Record<string, Method>, name: string): void {
  const method = prototype[name];
  if (!method || mended.has(prototype)) return;
  mended.add(prototype);
  const copy = (it: unknown) => (it instanceof Uint8Array || it instanceof Uint32Array ? it.slice() : it);
  prototype[name] = function (this: object, ...given) {
    return method.apply(this, given.map(copy));
  };
}

/**
 * It uses the adapter up.
 * @internal
 */
export async function mendWebGpu(adapter: Adapter): Promise<void> {
  // Dawn's sets of features lack `values`, which for a set is the same as its iterator.
  const sets = Object.getPrototypeOf(adapter.features);
  sets.values ??= sets[Symbol.iterator];

  const { Deno, Bun, GPUComputePassEncoder } = globalThis as unknown as Record<string, { prototype: never }>;
  if (Deno && GPUComputePassEncoder) copyArraysFor(GPUComputePassEncoder.prototype, "setBindGroup");
  if (Bun) {
    // Dawn's classes are no globals, so only a device leads to that of queues.
    const device = await adapter.requestDevice();
    copyArraysFor(Object.getPrototypeOf(device.queue), "writeBuffer");
    device.destroy();
  }
}
