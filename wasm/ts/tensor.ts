import { TensorBuffer } from "./buffer.js";
import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import type { Ops } from "./generated/methods.js";
import { DType } from "./generated/words.js";
import { Resource, type Slot } from "./resource.js";
import { keep, tidy, track } from "./scope.js";

/**
 * What a tensor is read as, but for `i64` and `f64`, which give a `BigInt64Array` and a `Float64Array`.
 * 16-bit floats become 32-bit ones, a complex number two of those, and bools bytes.
 */
export type TensorData =
  Float32Array<ArrayBuffer> | Int32Array<ArrayBuffer> | Uint32Array<ArrayBuffer> | Uint8Array<ArrayBuffer>;

export type Nested<T = number> = T | boolean | Nested<T>[];

/** @internal */
export const ARRAYS = {
  f32: Float32Array,
  f16: Float32Array,
  bf16: Float32Array,
  f64: Float64Array,
  c64: Float32Array,
  i32: Int32Array,
  i64: BigInt64Array,
  u32: Uint32Array,
  u8: Uint8Array,
  bool: Uint8Array,
};

function exactly<T>(element: unknown): T {
  return (Number.isSafeInteger(Number(element)) ? Number(element) : element) as T;
}

// `ops.ts` adds the methods.
export interface Tensor extends Ops {}

/**
 * An immutable n-dimensional array on a device. Ops have PyTorch's names, in camel case, and its
 * semantics. They borrow their arguments, check them at once, and run when a result is read.
 */
// biome-ignore lint/suspicious/noUnsafeDeclarationMerging: the interface comes from the same table as the methods
export class Tensor extends Resource {
  readonly device: Device;
  #shape: readonly number[] | undefined;

  protected constructor(slot: Slot, device: Device) {
    super(slot);
    this.device = device;
  }

  /** @internal */
  static adopt(handle: number, device: Device): Tensor {
    const tensor = new Tensor({ wasm: device.wasm, handle }, device);
    track(tensor);
    return tensor;
  }

  /** @internal */
  static fromBytes(data: ArrayBufferView, shape: readonly number[], dtype: DType, device: Device): Tensor {
    const bytes = new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
    const handle = device.wasm.tensorFromBytes(
      bytes,
      new Float64Array(shape),
      DType.indexOf(dtype),
      device.handle,
    );
    return Tensor.adopt(handle, device);
  }

  get shape(): readonly number[] {
    this.#shape ??= Object.freeze([...this.wasm.tensorShape(this.handle)]);
    return this.#shape;
  }

  get dtype(): DType {
    return this.wasm.tensorDType(this.handle) as DType;
  }

  get ndim(): number {
    return this.shape.length;
  }

  /** The number of elements. */
  get numel(): number {
    return this.shape.reduce((product, size) => product * size, 1);
  }

  /** Whether gradients flow to it or through it. */
  get requiresGrad(): boolean {
    return this.wasm.requiresGrad(this.handle);
  }

  /** The size of one dimension, which counts from the end if it is negative. */
  size(dim: number): number {
    return (
      this.shape.at(check.integer("size: dim", dim)) ??
      check.refuse("size: dim", `a dimension of ${this}`, dim)
    );
  }

  /** The elements in row-major order. For `i64`, write `data<BigInt64Array>()` in TypeScript, and likewise for `f64`. */
  async data<T extends TensorData | BigInt64Array | Float64Array = TensorData>(): Promise<NoInfer<T>> {
    const type = ARRAYS[this.dtype];
    const bytes = await tidy(() =>
      this.wasm.readTensor((this.dtype.endsWith("16") ? this.to("f32") : this).handle),
    );
    return new type(bytes.buffer) as T;
  }

  /** The elements as nested arrays. An integer that a number cannot hold is a bigint, and a complex number a pair. */
  async toArray<T extends number | bigint = number>(): Promise<Nested<NoInfer<T>>> {
    const { dtype } = this;
    const shape = dtype === "c64" ? [...this.shape, 2] : this.shape;
    const data = await this.data();
    let next = 0;
    const element = () => (dtype === "bool" ? data[next++] !== 0 : exactly<T>(data[next++]));
    const nest = (dim: number): Nested<T> =>
      dim === shape.length ? element() : Array.from({ length: shape[dim] as number }, () => nest(dim + 1));
    return nest(0);
  }

  /** The only element. A bool is 0 or 1, and an integer that a number cannot hold is a bigint. */
  async item<T extends number | bigint = number>(): Promise<NoInfer<T>> {
    if (this.numel !== 1 || this.dtype === "c64")
      throw new CoracleError(
        "invalid",
        `item: ${this} does not have exactly one element that is a real number`,
      );
    return exactly<T>((await this.data())[0]);
  }

  /**
   * Evaluates it, and lends out the `GPUBuffer` that holds its elements in row-major order, with no copy.
   * Commands that are submitted to `device.gpuDevice` from then on see them.
   */
  async toGpuBuffer(): Promise<TensorBuffer> {
    if (this.device.backend === "cpu")
      throw new CoracleError("invalid", "toGpuBuffer: the tensor is on the CPU; read it with data()");
    return TensorBuffer.lend(this);
  }

  /** A copy on a device. No gradient crosses devices, so detach a tensor that has one. */
  async toDevice(device: Device): Promise<Tensor> {
    if (deviceOr("toDevice: device", device ?? null) === this.device) return keep(this.clone());
    if (this.requiresGrad)
      throw new CoracleError("invalid", "toDevice: no gradient crosses devices; call detach first");
    const { shape, dtype } = this;
    return Tensor.fromBytes(await this.wasm.readTensor(this.handle), shape, dtype, device);
  }

  /** Frees it. Its memory goes once no other tensor, gradient or running read needs it. */
  override dispose(): void {
    this.device.freeing(() => super.dispose());
  }

  get [Symbol.toStringTag](): string {
    return "Tensor";
  }

  /** Shows the dtype and shape. It never reads the data. */
  override toString(): string {
    return this.isDisposed ? "Tensor(disposed)" : `Tensor(${this.dtype} [${this.shape.join(", ")}])`;
  }

  /**
   * What `console.log` shows in Node.
   * @internal
   */
  [Symbol.for("nodejs.util.inspect.custom")](): string {
    return this.toString();
  }

  /** Arithmetic with operators would otherwise give NaN or a string. */
  [Symbol.toPrimitive](hint: string): string {
    if (hint === "string") return this.toString();
    throw new TypeError("operators do not work on a Tensor; use its methods, or await item()");
  }
}

/** @internal */
export function checkTensor(name: string, value: unknown): Tensor {
  return value instanceof Tensor ? value : check.refuse(name, "a Tensor", value);
}

/** @internal */
export function namedTensors(name: string, tensors: Record<string, Tensor>): [string, Tensor][] {
  check.options(name, tensors, Object.keys(tensors ?? {}));
  return Object.entries(tensors).map(([key, value]) => [key, checkTensor(`${name}: ${key}`, value)]);
}

/**
 * Devices may run in different wasm modules, where a handle would mean another object.
 * @internal
 */
export function handlesOn(name: string, device: Device | undefined, tensors: readonly Tensor[]): Uint32Array {
  const other = tensors.find((tensor) => tensor.device !== device)?.device;
  if (other) {
    throw new CoracleError(
      "invalid",
      `${name}: its tensors are on different devices, ${device} and ${other}; move them with toDevice`,
    );
  }
  return new Uint32Array(tensors.map((tensor) => tensor.handle));
}
