// ONNX models and their answers, from the scripts in tests/python.

import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { ROOT } from "./machine.js";

export function python(interpreter, script, ...flags) {
  const options = { encoding: "utf8", stdio: "pipe", maxBuffer: 1 << 28 };
  return execFileSync(interpreter, [join(ROOT, "tests/python", script), ...flags], options).trim();
}

export function cases(...flags) {
  const interpreter = process.env.CORACLE_ONNX ?? join(ROOT, "target/tools/onnx/bin/python");
  return python(interpreter, "onnx_cases.py", ...flags)
    .split("\n")
    .map((line) => JSON.parse(line));
}
