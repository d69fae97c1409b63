// The GPU in Node and Bun with Dawn, and in Deno with its own WebGPU.

import assert from "node:assert/strict";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { allLines, oneOfEachOp } from "./support/cases.js";
import { install } from "./support/installed.js";
import { IS_FULL, NEEDS_REFERENCE, native, ROOT, temporaryFolder } from "./support/machine.js";
import { RUNTIMES_PAGE, snippetsOf } from "./support/manual.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const run = install("webgpu@0.6");
const RUNTIMES = process.env.CORACLE_RUNTIMES;

for (const [name, ...flags] of [["node"], ["deno", "run", "--allow-all"], ["bun"]]) {
  const skip = name !== "node" && !RUNTIMES && "Deno and Bun are installed by micromamba";
  test(`${name} trains, lends a buffer and generates on the GPU, and then ends`, { skip }, async () => {
    const [model, program] = [writeModel(), name === "node" ? name : join(RUNTIMES, name)];
    const { devices, ...results } = await run([program, ...flags, "smoke.mjs", model]);
    assert.deepEqual(results, { slope: "3.00", lent: [2, 4, 6], tokens: nativeReply(model).tokens });
    const kind = process.env.VK_DRIVER_FILES?.includes("lvp") ? "software" : devices[1];
    assert.deepEqual(devices, ["webgpu", kind, "webgpu"]);
  });
}

function failuresOf(entry, lines) {
  const runner = pathToFileURL(join(ROOT, "tests/browser/page/conformance.js")).href;
  const signatures = join(ROOT, "wasm/ts/generated/signatures.json");
  // Node 20 shows a number's source to a reviver only on request.
  const flags = JSON.rawJSON ? [] : ["--harmony-json-parse-with-source"];
  return run(["node", ...flags, "conformance.mjs", entry, runner, signatures], { input: lines.join("\n") });
}

test(`${IS_FULL ? "every case" : "one case of each op"} in Node with Dawn`, NEEDS_REFERENCE, async (t) => {
  const lines = IS_FULL ? allLines() : oneOfEachOp(allLines());
  const wrong = JSON.stringify({ ...JSON.parse(lines.find((it) => JSON.parse(it).op === "exp")), op: "sin" });
  assert.equal((await failuresOf("coracle", [wrong])).length, 1);
  assert.deepEqual(await failuresOf("coracle", lines), []);
  const more = IS_FULL
    ? allLines("ops-more.jsonl.gz").filter((it) => !JSON.parse(it).id.startsWith("f64/"))
    : [];
  if (IS_FULL) assert.deepEqual(await failuresOf("coracle/science", more), []);
  t.diagnostic(`passed ${lines.length + more.length} cases`);
});

test("failures in Node have a kind and a message", async () => {
  const seen = await run(["node", "errors.mjs"]);
  assert.equal(seen.none, "no-adapter: there is no WebGPU here");
  assert.match(seen.wrong, /^TypeError: gpu .*navigator\.gpu/);
  assert.match(seen.cpu, /^invalid: toGpuBuffer: the tensor is on the CPU/);
  assert.match(seen.shader, /^shader: .*nothing/);
  assert.match(seen.refused, /^device: .*usages must not be 0/);
  assert.match(seen.trap, /^panic: coracle's wasm module stopped \(unreachable\)/);
});

test("the manual's programs in Node", async () => {
  const [cache, commit] = [temporaryFolder(), "0".repeat(40)];
  const model = join(cache, "models--HuggingFaceTB--SmolLM2-135M-Instruct");
  const folder = join(model, "snapshots", commit);
  for (const it of [folder, join(model, "refs")]) mkdirSync(it, { recursive: true });
  writeFileSync(join(model, "refs/main"), commit);
  writeModel({ folder });
  const env = { HF_HUB_CACHE: cache, HF_HUB_OFFLINE: "1" };
  const printed = [];
  for (const input of ["docs/start-js.md", RUNTIMES_PAGE].flatMap(snippetsOf))
    printed.push((await run(["node", "--input-type=module"], { env, input, parse: (it) => [it] }))[0]);
  const [line, classifier, product, reply, ...unchecked] = printed;
  assert.match(line, /^the slope is 3\.00, learnt on the CPU/);
  assert.match(classifier, /accuracy (0\.9\d|1\.00)\n$/);
  assert.match(product, /^WebGPU/);
  const flags = ["--prompt", "What is a coracle?", "--max-tokens", "32", "--device", "cpu", "--json"];
  assert.equal(reply, JSON.parse(native("coracle", "generate", folder, ...flags)).text);
  assert.deepEqual(unchecked, []);
});
