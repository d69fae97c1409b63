import { Resource, type Slot } from "./resource.js";
import type { GpuWasm } from "./runtime.js";
import type { Tensor } from "./tensor.js";
import type { WebGpuType } from "./webgpu.js";

/**
 * The loan of the buffer that a tensor lies in. Dispose of it once your commands are submitted: until
 * then the buffer is not paged out, and afterwards it may hold another tensor.
 */
export class TensorBuffer extends Resource {
  /** Read it as a storage, vertex or index buffer, or copy from it. It may be longer than the tensor. */
  readonly buffer: WebGpuType<"GPUBuffer">;

  private constructor(slot: Slot, buffer: unknown) {
    super(slot);
    this.buffer = buffer as WebGpuType<"GPUBuffer">;
  }

  /** @internal */
  static async lend({ wasm, handle: tensor }: Tensor): Promise<TensorBuffer> {
    const [handle, buffer] = await (wasm as GpuWasm).toGpuBuffer(tensor);
    return new TensorBuffer({ wasm, handle }, buffer);
  }

  get [Symbol.toStringTag](): string {
    return "TensorBuffer";
  }
}
