// PyTorch's recorded answers, through the JS API.

import assert from "node:assert/strict";
import { test } from "node:test";
import { allLines, oneOfEachOp } from "./support/cases.js";
import { browse } from "./support/chromium.js";
import { IS_FULL, NEEDS_REFERENCE } from "./support/machine.js";

async function failuresOf(t, device, lines, alsoStrided, entry = "index") {
  const page = await (await browse(t)).open();
  const backend = await page.evaluate(
    async ([device, entry]) => (await (await import(`/coracle/${entry}.js`)).init({ device })).backend,
    [device, entry],
  );
  assert.equal(backend, device === "gpu" ? "webgpu" : "cpu");
  const failures = [];
  for (let at = 0; at < lines.length; at += 50) {
    const run = async ([entry, ...values]) =>
      (await import(`/tests/page/conformance.js?${entry}`)).run(...values);
    failures.push(...(await page.evaluate(run, [entry, lines.slice(at, at + 50), alsoStrided])));
  }
  return failures;
}

test("every case on the CPU", NEEDS_REFERENCE, async (t) => {
  assert.deepEqual(await failuresOf(t, "cpu", allLines(), true), []);
  t.diagnostic(`passed ${allLines().length} cases`);
});

test(`${IS_FULL ? "every case" : "one case of each op"} on WebGPU`, NEEDS_REFERENCE, async (t) => {
  const lines = IS_FULL ? allLines() : oneOfEachOp(allLines());
  assert.deepEqual(await failuresOf(t, "gpu", lines, IS_FULL), []);
  t.diagnostic(`passed ${lines.length} cases`);
});

test("64-bit integers on both devices", NEEDS_REFERENCE, async (t) => {
  const lines = allLines("ops-more.jsonl.gz").filter((line) => JSON.parse(line).id.startsWith("i64/"));
  assert.deepEqual(await failuresOf(t, "cpu", lines, true), []);
  assert.deepEqual(await failuresOf(t, "gpu", IS_FULL ? lines : oneOfEachOp(lines), false), []);
});

test("every case of the science on the CPU", NEEDS_REFERENCE, async (t) => {
  const lines = allLines("ops-more.jsonl.gz");
  assert.deepEqual(await failuresOf(t, "cpu", lines, true, "science"), []);
  t.diagnostic(`passed ${lines.length} cases`);
});

test("the science but for f64 on WebGPU", NEEDS_REFERENCE, async (t) => {
  const all = allLines("ops-more.jsonl.gz").filter((line) => !JSON.parse(line).id.startsWith("f64/"));
  const lines = IS_FULL ? all : oneOfEachOp(all);
  assert.deepEqual(await failuresOf(t, "gpu", lines, false, "science"), []);
  t.diagnostic(`passed ${lines.length} cases`);
});

test("a wrong answer, op or argument fails", NEEDS_REFERENCE, async (t) => {
  const good = oneOfEachOp(allLines())
    .map((line) => JSON.parse(line))
    .find((it) => it.op === "exp");
  const bad = [
    { op: "sin" },
    { op: "nothing" },
    { args: { ...good.args, extra: 1 } },
    { grad: { input: good.args.input } },
  ];
  const failures = await failuresOf(
    t,
    "cpu",
    bad.map((change) => JSON.stringify({ ...good, ...change })),
    false,
  );
  assert.equal(failures.length, bad.length);
});
