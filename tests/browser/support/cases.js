// The lines of PyTorch's recorded answers.

import { readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { reference } from "./machine.js";

export function allLines(file = "ops.jsonl.gz") {
  return gunzipSync(readFileSync(reference(file)))
    .toString()
    .trim()
    .split("\n");
}

/** The first case of each op that has more than one element. */
export function oneOfEachOp(lines) {
  const chosen = new Map();
  for (const line of lines.toReversed()) {
    const { op, out } = JSON.parse(line);
    if (!chosen.has(op) || out[0].data.length > 8) chosen.set(op, line);
  }
  return [...chosen.values()];
}
