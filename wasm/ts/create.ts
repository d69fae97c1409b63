import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import { DType } from "./generated/words.js";
import { tidy } from "./scope.js";
import { ARRAYS, Tensor } from "./tensor.js";

type Values = number | bigint | boolean | ArrayLike<number> | ArrayLike<bigint> | readonly Values[];

export interface TensorOptions {
  /** By default, that of the nested arrays. */
  shape?: readonly number[];
  /** By default `f32` for numbers, `i64` for bigints, `bool` for booleans, and the nearest to a typed array's own but `f64`. */
  dtype?: DType;
  device?: Device;
}

function isList(value: unknown): value is ArrayLike<unknown> {
  return Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);
}

function flatten(value: unknown, shape: readonly number[], dim: number, flat: unknown[]): void {
  if (isList(value) ? value.length !== shape[dim] : dim < shape.length) {
    throw new CoracleError(
      "invalid",
      `tensor: the arrays are ragged; all must have the shape [${shape.join(", ")}] of the first`,
    );
  }
  if (isList(value)) for (let at = 0; at < value.length; at++) flatten(value[at], shape, dim + 1, flat);
  else if (typeof value === "boolean" || typeof value === "bigint") flat.push(value);
  else flat.push(check.number("tensor: an element", value));
}

function usualDType(flat: ArrayLike<unknown>): DType {
  if (Array.isArray(flat)) {
    const areAll = (type: string) => flat.length > 0 && flat.every((it) => typeof it === type);
    return areAll("boolean") ? "bool" : areAll("bigint") ? "i64" : "f32";
  }
  const name = flat.constructor.name;
  if (name.startsWith("Float")) return "f32";
  if (name.startsWith("Big")) return "i64";
  return flat instanceof Uint32Array
    ? "u32"
    : flat instanceof Uint8Array || flat instanceof Uint8ClampedArray
      ? "u8"
      : "i32";
}

function convert(flat: ArrayLike<unknown>, dtype: DType): ArrayBufferView {
  const type = ARRAYS[dtype];
  if (flat instanceof type && dtype !== "bool" && dtype !== "f16") return flat;
  const misfit = (value: unknown) => new CoracleError("invalid", `tensor: ${value} does not fit in ${dtype}`);
  if (dtype === "i64") {
    return BigInt64Array.from(flat, (value) => {
      const whole = Number.isInteger(Number(value)) && BigInt(value as number);
      if (whole === false || BigInt.asIntN(64, whole) !== whole) throw misfit(value);
      return whole;
    });
  }
  const data = new ARRAYS[dtype](flat.length);
  for (let at = 0; at < flat.length; at++) {
    const value = dtype === "bool" ? Number(Number(flat[at]) !== 0) : Number(flat[at]);
    data[at] = value;
    const overflows = dtype === "f16" ? Math.abs(value) >= 65520 : !Number.isFinite(data[at]);
    const fits =
      type === Float32Array ? !(overflows && Number.isFinite(value)) : dtype === "f64" || data[at] === value;
    if (!fits) throw misfit(flat[at]);
  }
  return data;
}

let hasWarned = false;

/** A tensor with a copy of a number, nested arrays or a typed array. */
export function tensor(values: Values, options: TensorOptions = {}): Tensor {
  check.options("tensor", options, ["shape", "dtype", "device"]);
  const nesting: number[] = [];
  for (let first: unknown = values; isList(first); first = first[0]) nesting.push(first.length);
  const flat = isList(values) && !Array.isArray(values) ? values : [];
  if (Array.isArray(flat)) flatten(values, nesting, 0, flat);

  const shape = options.shape ?? nesting;
  if (!Array.isArray(shape)) check.refuse("tensor: shape", "an array", shape);
  const count = shape.reduce((product, size) => product * check.count("tensor: shape", size), 1);
  if (count !== flat.length) {
    throw new CoracleError(
      "invalid",
      `tensor: shape [${shape.join(", ")}] takes ${count} elements, not ${flat.length}`,
    );
  }
  const dtype = options.dtype ?? usualDType(flat);
  check.oneOf("tensor: dtype", dtype, DType);
  if (flat instanceof Float64Array && !options.dtype && !hasWarned) {
    hasWarned = true;
    console.warn(
      'tensor: a Float64Array is rounded to f32; pass { dtype: "f32" } if you mean that, or "f64"',
    );
  }
  const [data, device] = [convert(flat, dtype), deviceOr("tensor: device", options.device)];
  return tidy(() =>
    Tensor.fromBytes(data, shape, data instanceof Float32Array ? "f32" : dtype, device).to(dtype),
  );
}
