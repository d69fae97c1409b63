import * as check from "./check.js";
import type { Device } from "./device.js";
import { DType } from "./generated/words.js";
import { Resource } from "./resource.js";
import { recording, tidy } from "./scope.js";
import { ARRAYS, checkTensor, handlesOn, Tensor } from "./tensor.js";

type Word = "f32" | "i32" | "u32";
type Words = Float32Array | Int32Array | Uint32Array;

/** What a custom op's gradient is computed from. These are whole tensors, and not items. */
export interface CustomGradient {
  inputs: Tensor[];
  result: Tensor;
  /** The gradient of the result. */
  grad: Tensor;
}

export interface CustomOpDefinition {
  /** For error messages. */
  name: string;
  /**
   * It defines `fn element(index: u32) -> f32`, which gives one element of an item's result. For an input `x`
   * it can call `x(index)`, which gives 0 outside the item, `x_len()` and `x_size(dim)`. There are
   * `result_len()` and `result_size(dim)` too.
   */
  wgsl: string;
  /** The last `dims` dimensions of an input are an item. The defaults are `f32` and 0. */
  inputs: readonly { name: string; dtype?: Word; dims?: number }[];
  /** The shape of an item's result, from those of the inputs' items. It may throw. The default is the first. */
  shape?: (...items: number[][]) => readonly number[];
  /** The result's. */
  dtype?: Word;
  /** Gives each item so many threads. The WGSL then defines `fn item(thread: u32)`, and calls `store(index, value)`. */
  workgroup?: number;
  /** A gradient for each input, or `null` for zeros. */
  gradient?: (given: CustomGradient) => readonly (Tensor | null)[];
  /** Fills one item's result, which starts as zeros, on the CPU device. It must not call tensor ops. */
  cpu?: (inputs: Words[], result: Words, shapes: number[][]) => void;
}

const KEYS = ["name", "wgsl", "inputs", "shape", "dtype", "workgroup", "gradient", "cpu"];

function dtypeNumber(name: string, dtype: Word = "f32"): number {
  check.oneOf(name, dtype, ["f32", "i32", "u32"]);
  return DType.indexOf(dtype);
}

function list<Item>(name: string, value: readonly Item[]): readonly Item[] {
  return Array.isArray(value) ? value : check.refuse(name, "an array", value);
}

/** An op as one device knows it. */
class DeviceOp extends Resource {
  constructor(definition: CustomOpDefinition, texts: string[], numbers: number[], device: Device) {
    const { name, inputs, dtype = "f32", shape = (first) => first as number[], gradient, cpu } = definition;
    const { wasm } = device;
    /** Its errors get the op's name. */
    const named =
      <Given>(rule: (given: Given) => unknown) =>
      (given: Given) => {
        try {
          return rule(given);
        } catch (error) {
          throw `${name}: ${(error as Error)?.message ?? error}`;
        }
      };
    const sizes = (items: number[][]) =>
      new Uint32Array(list("its shape", shape(...items)).map((size) => check.limit("a size", size)));
    const gradients = (handles: number[]) =>
      tidy(() => {
        const [grad, result, ...inputs] = handles.map((handle) => Tensor.adopt(handle, device));
        const given = list(
          "its gradients",
          gradient?.({ inputs, result, grad } as CustomGradient) as Tensor[],
        );
        const handleOf = (it: unknown) => handlesOn(name, device, [checkTensor("a gradient", it)])[0];
        const found = given.map((it) => (it === null || it === undefined ? null : handleOf(it)));
        return found.map((handle) => (typeof handle === "number" ? wasm.copyHandle(handle) : null));
      });
    const item = ([length, ...given]: [number, ...[Uint32Array<ArrayBuffer>, number[]][]]) => {
      const result = new ARRAYS[dtype](length);
      cpu?.(
        given.map(([words], at) => new ARRAYS[inputs[at]?.dtype ?? "f32"](words.buffer)),
        result,
        given.map(([, sizes]) => sizes),
      );
      return new Uint32Array(result.buffer);
    };
    const rules = [named(sizes), gradient && named(gradients), cpu && named(item)] as const;
    super({ wasm, handle: wasm.newCustomOp(texts, new Uint32Array(numbers), ...rules) });
  }

  get [Symbol.toStringTag](): string {
    return "CustomOp";
  }
}

/**
 * An op of your own, in WGSL. Make it once and apply it often: its programs are then cached.
 *
 * It works on items, which are the last few dimensions of each input. The dimensions before those are
 * broadcast, and the pager may split the work along them.
 */
export class CustomOp {
  readonly #define: (device: Device) => DeviceOp;
  readonly #name: string;
  readonly #onDevices = new Map<Device, DeviceOp>();

  constructor(definition: CustomOpDefinition) {
    check.options("CustomOp", definition, KEYS);
    const name = check.text("CustomOp: name", definition.name);
    const { workgroup } = definition;
    const texts = [name, check.text(`${name}: wgsl`, definition.wgsl)];
    const threads = workgroup === undefined ? 0 : check.limit(`${name}: workgroup`, workgroup) || -1;
    const numbers = [threads, dtypeNumber(`${name}: dtype`, definition.dtype)];
    const inputs = list(`${name}: inputs`, definition.inputs).map((input) => {
      check.options(`${name}: an input`, input, ["name", "dtype", "dims"]);
      texts.push(check.text(`${name}: an input's name`, input.name));
      numbers.push(dtypeNumber(`${name}: dtype`, input.dtype), check.limit(`${name}: dims`, input.dims ?? 0));
      return { ...input };
    });
    for (const key of ["shape", "gradient", "cpu"] as const) {
      if (!["undefined", "function"].includes(typeof definition[key]))
        check.refuse(`${name}: ${key}`, "a function", definition[key]);
    }
    const copy = { ...definition, inputs };
    this.#name = name;
    this.#define = (device) => new DeviceOp(copy, texts, numbers, device);
  }

  /** Checks the inputs now, and runs lazily. A mistake in the WGSL is a `shader` error of the first read. */
  apply(...inputs: Tensor[]): Tensor {
    const { device } = checkTensor(`${this.#name}: each input`, inputs[0]);
    for (const input of inputs) checkTensor(`${this.#name}: each input`, input);
    const op = this.#onDevices.get(device) ?? this.#define(device);
    this.#onDevices.set(device, op);
    const handles = handlesOn(this.#name, device, inputs);
    return Tensor.adopt(device.wasm.applyCustomOp(op.handle, handles, recording.isOn), device);
  }
}
