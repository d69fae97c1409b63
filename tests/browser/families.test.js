// Windows, states, experts and cross-encoders in a page give what the command gives.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { IS_FULL, native, temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const SOME = ["gemma4", "gpt_oss", "qwen3_5_moe"];
const OTHERS = [
  "gemma3",
  "gemma4_moe",
  "granite_moe",
  "lfm2",
  "ministral3",
  "mixtral",
  "phi3_long",
  "qwen3_moe",
  "smollm3",
];

function recorded(name) {
  const folder = temporaryFolder();
  native("examples/tiny_model", name, folder);
  return folder;
}

/** A page that finds each folder as the model `tiny/NAME`. */
async function pageWith(t, named) {
  const folders = Object.fromEntries(
    Object.entries(named).map(([name, folder]) => [`/tiny/${name}/resolve/main/`, folder]),
  );
  return (await browse(t, { folders })).open();
}

/** Two replies at once, and what the device did. */
async function replies([name, options]) {
  const { loadModel } = await import("/coracle/models.js");
  const model = await loadModel(`tiny/${name}`, { hubUrl: location.origin, ...options });
  const reply = () => Array.fromAsync(model.generate("Hi", { maxTokens: 8 }), (it) => it.token);
  const both = await Promise.all([reply(), reply()]);
  const { uploaded, peak } = model.device.stats();
  model.dispose();
  return { both, uploaded, peak };
}

test("each family on both devices", async (t) => {
  const folders = Object.fromEntries([...SOME, ...(IS_FULL ? OTHERS : [])].map((it) => [it, recorded(it)]));
  const page = await pageWith(t, folders);
  for (const [name, folder] of Object.entries(folders)) {
    const { tokens } = nativeReply(folder);
    for (const device of ["cpu", "gpu"])
      assert.deepEqual(
        (await page.evaluate(replies, [name, { device }])).both,
        [tokens, tokens],
        `${name} on ${device}`,
      );
  }
});

test("experts beyond the budget, with an adapter", async (t) => {
  const [mixture, adapter] = [writeModel({ inner: 256, experts: 32 }), temporaryFolder()];
  const [data, onCpu] = [join(temporaryFolder(), "song.txt"), ["--device", "cpu"]];
  writeFileSync(data, "Row, row, row your boat");
  native(
    "coracle",
    "finetune",
    mixture,
    "--data",
    data,
    "--out",
    adapter,
    ..."--steps 3 --lora-rank 2 --lr 0.05".split(" "),
    ...onCpu,
  );
  const page = await pageWith(t, { mixture, adapter });
  const { tokens } = nativeReply(mixture);
  const { both, peak } = await page.evaluate(replies, ["mixture", { device: "gpu", gpuMemory: "4MiB" }]);
  assert.deepEqual(both, [tokens, tokens]);
  assert.ok(peak <= 4 * 2 ** 20);

  const printed = native(
    "coracle",
    "generate",
    mixture,
    "--adapter",
    adapter,
    ..."--prompt Hi --max-tokens 8 --json".split(" "),
    ...onCpu,
  );
  const tuned = await page.evaluate(replies, [
    "mixture",
    { device: "cpu", hostMemory: "4MiB", adapter: "tiny/adapter" },
  ]);
  assert.deepEqual(tuned.both[0], JSON.parse(printed).tokens);
  assert.notDeepEqual(tuned.both[0], tokens);
});

test("a cross-encoder", async (t) => {
  const cross = recorded("cross");
  const { scores } = JSON.parse(
    native("coracle", "rerank", cross, ..."--query a --text boat --text oar --device cpu --json".split(" ")),
  );
  const got = await (await pageWith(t, { cross })).evaluate(async () => {
    const { loadCrossEncoder } = await import("/coracle/models.js");
    const model = await loadCrossEncoder("tiny/cross", { hubUrl: location.origin, device: "gpu" });
    const values = await model.score(["boat", "oar"].map((it) => ["a", it]));
    return { values: values.map((it) => it[0]), refusal: await model.score(["a", "b"]).catch(String) };
  });
  assert.ok(got.values.length === 2 && got.values.every((it, at) => Math.abs(it - scores[at][0]) < 1e-5));
  assert.match(got.refusal, /a list of pairs/);
});
