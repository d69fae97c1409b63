// Runs the cases on stdin through an entry of the package, on Dawn, and prints those that fail.

import { readFileSync } from "node:fs";
import { create } from "webgpu";

const [entry, runner, signatures] = process.argv.slice(2);
const coracle = await import(entry);
globalThis.underTest = [coracle, JSON.parse(readFileSync(signatures, "utf8"))];
await coracle.init({ device: "gpu", gpu: create([]) });
console.log(JSON.stringify(await (await import(runner)).run(readFileSync(0, "utf8").split("\n"), false)));
