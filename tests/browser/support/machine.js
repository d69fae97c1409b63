// What the tests find on this machine. `cargo xtask test` provides all of it.

import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { fileURLToPath } from "node:url";

export const ROOT = fileURLToPath(new URL("../../..", import.meta.url));
export const IS_FULL = Boolean(process.env.CORACLE_TEST_FULL);
const REFERENCE = process.env.CORACLE_REFERENCE_DIR;
const IS_REFERENCE_REQUIRED = process.env.CORACLE_TEST_REQUIRE?.includes("reference");

/** Options for a test that is skipped without something. */
export const NEEDS_REFERENCE = {
  skip: !REFERENCE && !IS_REFERENCE_REQUIRED && "CORACLE_REFERENCE_DIR is not set",
};
export const NEEDS_FULL = { skip: !IS_FULL && "it runs under --full" };

export function reference(file = "") {
  return join(REFERENCE, "conformance", file);
}

export function referenceLines(model) {
  const lines = readFileSync(reference("models.jsonl"), "utf8").trim().split("\n");
  return lines.map((line) => JSON.parse(line)).filter((line) => line.model === model);
}

/** The stdout of a native program that is built already. */
export function native(program, ...flags) {
  return execFileSync(join(ROOT, "target/debug", program), flags, { encoding: "utf8", stdio: "pipe" }).trim();
}

const temporary = [];
process.on("exit", () => {
  for (const folder of temporary) rmSync(folder, { recursive: true, force: true, maxRetries: 5 });
});

/** It is removed when the tests end. */
export function temporaryFolder() {
  const folder = mkdtempSync(join(tmpdir(), "coracle-"));
  temporary.push(folder);
  return folder;
}

/** Where a server shows a model of the hub, and the folder that has it. */
export function hubModel(id) {
  return { [`/${id}/resolve/main/`]: native("coracle", "download", id) };
}
