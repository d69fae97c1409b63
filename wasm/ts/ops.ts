// Makes a function of each op in the table, and gives `Tensor` its methods.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import type { Call, Row } from "./encode.js";
import { ROWS } from "./generated/rows.js";
import type { Wasm } from "./runtime.js";
import { recording } from "./scope.js";
import { handlesOn, Tensor } from "./tensor.js";

let placementLog: ((line: string) => void) | null = null;

/** Hands `sink` a line for each op from now on, with its result and its device. `null` ends that. */
export function logPlacement(sink: ((line: string) => void) | null): void {
  if (sink !== null && typeof sink !== "function")
    check.refuse("logPlacement: sink", "a function or null", sink);
  placementLog = sink;
}

function adopt(result: unknown, device: Device): unknown {
  if (typeof result === "number") return Tensor.adopt(result, device);
  if (result instanceof Promise) return result.then((later) => adopt(later, device));
  return Array.isArray(result) ? result.map((item) => adopt(item, device)) : result;
}

/**
 * Rows, and the function of wasm that calls them by number.
 * @internal
 */
export interface Table {
  rows: readonly Row[];
  callerOn(op: string, device: Device): Wasm["callOp"];
}

const PLAIN: Table = { rows: ROWS, callerOn: (_, device) => device.wasm.callOp };

/** @internal */
export const hooks: { beforeOp?: () => void } = {};

/** @internal */
export function opFunction(row: number, place: number, table = PLAIN): (...values: unknown[]) => unknown {
  const [names, positional, named] = table.rows[row] as Row;
  const op = names.split(" ")[place] as string;
  const keys = named.map(([key]) => key);
  const labels = [...positional, ...named].map(([key]) => `${op}: ${key}`);

  return (...values) => {
    const options = values[positional.length];
    if (values.slice(positional.length + Math.sign(named.length)).some((extra) => extra !== undefined)) {
      throw new TypeError(`${op} was given too many arguments; a shape or a list of dimensions is one array`);
    }
    if (options !== undefined) check.options(op, options, keys);

    const call: Call = { numbers: [], tensors: [] };
    let at = 0;
    for (const [, encode, usual] of positional) encode(call, labels[at] as string, values[at++] ?? usual);
    for (const [key, encode, usual] of named) {
      encode(call, labels[at++] as string, (options as Record<string, unknown> | undefined)?.[key] ?? usual);
    }
    const device = deviceOr(op, call.device ?? call.tensors[0]?.device);
    const [numbers, tensors] = [new Float64Array(call.numbers), handlesOn(op, device, call.tensors)];
    hooks.beforeOp?.();
    const result = adopt(
      table.callerOn(op, device)(row, place, numbers, tensors, call.device?.handle, recording.isOn),
      device,
    );
    placementLog?.(`${op} -> ${result} on ${device}`);
    return result;
  };
}

/** @internal */
export function addMethods(table: Table): void {
  for (const [row, [names, positional]] of table.rows.entries()) {
    if (positional[0]?.[0] !== "x") continue;
    for (const [place, name] of names.split(" ").entries()) {
      const op = opFunction(row, place, table);
      function value(this: Tensor, ...values: unknown[]): unknown {
        return op(this, ...values);
      }
      Object.defineProperty(Tensor.prototype, name, { value, writable: true, configurable: true });
    }
  }
}

addMethods(PLAIN);
