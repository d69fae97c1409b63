// Checks an op's arguments, and writes them as `src/bindings/arguments.rs` reads them.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { checkTensor, Tensor } from "./tensor.js";

/** A shape or a list of dimensions. */
export type Ints = number | readonly number[];

/** A position, a range `[start, end, step]`, a tensor of positions, `null` for a new dimension, or `"..."`. */
export type Index =
  number | readonly [start?: number | null, end?: number | null, step?: number] | Tensor | null | "...";

export interface Call {
  numbers: number[];
  tensors: Tensor[];
  device?: Device;
}

export type Encoder = (call: Call, name: string, value: unknown) => void;
export type Parameter = readonly [name: string, encode: Encoder, usual?: unknown];
export type Row = readonly [names: string, positional: readonly Parameter[], options: readonly Parameter[]];

function plain(checked: (name: string, value: unknown) => number | boolean): Encoder {
  return (call, name, value) => call.numbers.push(Number(checked(name, value)));
}

/** A single item stands for a list of one. */
function list(encode: Encoder): Encoder {
  return (call, name, value) => {
    const items = Array.isArray(value) || ArrayBuffer.isView(value) ? (value as unknown[]) : [value];
    call.numbers.push(items.length);
    for (const item of items) encode(call, name, item);
  };
}

export function optional(encode: Encoder): Encoder {
  return (call, name, value) => {
    const isGiven = value !== undefined && value !== null;
    call.numbers.push(Number(isGiven));
    if (isGiven) encode(call, name, value);
  };
}

export function word(words: readonly string[]): Encoder {
  return plain((name, value) => check.oneOf(name, value, words));
}

export const number = plain(check.number);
export const integer = plain(check.integer);
export const count = plain(check.count);
export const flag = plain(check.flag);
export const int32 = plain((name, value) =>
  (check.integer(name, value) | 0) === value ? value : check.refuse(name, "a 32-bit integer", value),
);
export const numbers = list(number);
export const integers = list(integer);
export const counts = list(count);

export const tensor: Encoder = (call, name, value) => call.tensors.push(checkTensor(name, value));
export const tensors = list(tensor);

export const device: Encoder = (call, name, value) => {
  call.device = deviceOr(name, value);
};

export const text: Encoder = (call, name, value) =>
  integers(
    call,
    name,
    Array.from(check.text(name, value), (character) => character.codePointAt(0)),
  );

/** A whole number counts as an integer, so it leaves a tensor of integers one of integers. */
export const scalar: Encoder = (call, name, value) => {
  if (typeof value === "boolean") call.numbers.push(0, Number(value));
  else if (typeof value === "bigint") {
    if (BigInt.asIntN(64, value) !== value) check.refuse(name, "a 64-bit integer", value);
    call.numbers.push(3, Number(value >> 32n), Number(BigInt.asUintN(32, value)));
  } else
    call.numbers.push(
      Number.isSafeInteger(value) && !Object.is(value, -0) ? 1 : 2,
      check.number(name, value),
    );
};

export const operand: Encoder = (call, name, value) => {
  const isTensor = value instanceof Tensor;
  if (!isTensor && !["number", "bigint", "boolean"].includes(typeof value))
    check.refuse(name, "a Tensor or a number", value);
  call.numbers.push(Number(isTensor));
  (isTensor ? tensor : scalar)(call, name, value);
};

export const padding: Encoder = (call, name, value) => {
  call.numbers.push(Number(value !== "same"));
  if (value !== "same") integers(call, name, value === "valid" ? 0 : value);
};

/** The order of a matrix norm. */
export const order: Encoder = (call, name, value) => {
  if (typeof value === "number") call.numbers.push(2, value);
  else call.numbers.push(check.oneOf(name, value, ["fro", "nuc"]));
};

export const indices = list((call, name, value) => {
  if (Array.isArray(value) && value.length <= 3) {
    const [start, end, step] = value;
    call.numbers.push(
      1,
      check.integer(name, start ?? 0),
      check.integer(name, end ?? 2 ** 53),
      check.count(name, step ?? 1),
    );
  } else if (value instanceof Tensor) {
    call.numbers.push(2);
    call.tensors.push(value);
  } else if (value === null || value === "...") {
    call.numbers.push(value ? 4 : 3);
  } else {
    call.numbers.push(0, check.integer(name, value));
  }
});
