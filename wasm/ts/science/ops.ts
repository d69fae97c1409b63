// Gives `Tensor` the methods in the table for science.

import { ROWS } from "../generated/science-rows.js";
import * as ops from "../ops.js";
import { scienceOf } from "./runtime.js";

const TABLE: ops.Table = { rows: ROWS, callerOn: (op, device) => scienceOf(op, device).callScienceOp };

/** @internal */
export function opFunction(row: number, place: number): (...values: unknown[]) => unknown {
  return ops.opFunction(row, place, TABLE);
}

ops.addMethods(TABLE);
