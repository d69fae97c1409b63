// Language models and embeddings.

import assert from "node:assert/strict";
import { openAsBlob, readdirSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { loadModel } from "../../wasm/pkg/models.js";
import { browse } from "./support/chromium.js";
import {
  hubModel,
  IS_FULL,
  NEEDS_FULL,
  NEEDS_REFERENCE,
  native,
  referenceLines,
  temporaryFolder,
} from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct";
const MINILM = "sentence-transformers/all-MiniLM-L6-v2";

async function filesIn(folder) {
  return Object.fromEntries(
    await Promise.all(readdirSync(folder).map(async (name) => [name, await openAsBlob(join(folder, name))])),
  );
}

async function collect(pieces) {
  const all = [];
  for await (const piece of pieces) all.push(piece);
  return {
    tokens: all.map((it) => it.token),
    text: all.map((it) => it.text).join(""),
    stop: all.at(-1)?.stop,
  };
}

test("generation in Node", async (t) => {
  const folder = writeModel({ inner: 4096 });
  const { tokens, text, prompt_tokens: prompt } = nativeReply(folder);
  const [files, want] = [await filesIn(folder), { tokens, text, stop: "length" }];
  const model = await loadModel(files, { device: "cpu", hostMemory: "3MiB" });
  const reply = (options) => collect(model.generate("Hi", { maxTokens: 8, ...options }));

  await t.test("is that of the command line, though it pages", async () => {
    assert.deepEqual(await reply(), want);
    assert.deepEqual(model.encode([{ role: "user", content: "Hi" }]), prompt);
    assert.equal(model.decode(model.encode("añ😀")), "añ😀");
    assert.deepEqual(await collect(model.generate(model.decode(prompt), { raw: true, maxTokens: 8 })), want);
    assert.ok(model.device.stats().peak <= 3 * 2 ** 20);
    const layers = model.residency();
    assert.deepEqual(
      layers.map((it) => it.name),
      ["lm_head", "model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm"],
    );
    assert.ok(layers[2].resident > 0 && layers[2].resident < layers[2].bytes);
  });

  await t.test("follows penalties, biases, stop strings and a schema", async () => {
    const flags =
      "--min-p 0.1 --temperature 1 --seed 3 --repetition-penalty 1.3 --presence-penalty 1 --frequency-penalty -1 --logit-bias 97=4 --logprobs 2";
    const theirs = JSON.parse(
      native(
        "coracle",
        "generate",
        folder,
        ...`--prompt Hi --max-tokens 8 --device cpu --json ${flags}`.split(" "),
      ),
    );
    const draws = { minP: 0.1, temperature: 1, seed: 3, logitBias: { 97: 4 }, logprobs: 2, maxTokens: 8 };
    const penalties = { repetitionPenalty: 1.3, presencePenalty: 1, frequencyPenalty: -1 };
    const pieces = [];
    for await (const piece of model.generate("Hi", { ...draws, ...penalties })) pieces.push(piece);
    assert.equal(pieces.length, 8);
    for (const [at, { token, logprob, topLogprobs }] of pieces.entries()) {
      assert.deepEqual([token, topLogprobs[1].token], [theirs.tokens[at], theirs.top_logprobs[at][1][0]]);
      assert.ok(Math.abs(logprob - theirs.logprobs[at]) < 1e-3);
    }
    const held = { jsonSchema: { const: ["Hull", 1] }, maxTokens: 200 };
    const [whole, stopped] = [await reply(held), await reply({ ...held, stop: "ull" })];
    assert.deepEqual([JSON.parse(whole.text), whole.stop], [["Hull", 1], "end"]);
    assert.equal(stopped.text, whole.text.split("ull")[0]);
    await assert.rejects(reply({ jsonSchema: { type: 1 } }), { kind: "invalid" });
  });

  await t.test("takes an adapter that the command line trained", async () => {
    const [out, onCpu] = [temporaryFolder(), ["--device", "cpu"]];
    const data = ["--data", join(folder, "song.txt")];
    writeFileSync(data[1], "Row, row, row your boat");
    native(
      "coracle",
      "finetune",
      folder,
      ...data,
      "--out",
      out,
      "--steps",
      "3",
      "--lora-rank",
      "2",
      "--lr",
      "0.05",
      ...onCpu,
    );
    const printed = native(
      "coracle",
      "generate",
      folder,
      "--adapter",
      out,
      "--prompt",
      "Hi",
      "--max-tokens",
      "8",
      "--json",
      ...onCpu,
    );
    rmSync(join(out, "logs"), { recursive: true });
    rmSync(join(out, "checkpoint.safetensors"));
    const tuned = await loadModel(files, { device: "cpu", adapter: await filesIn(out) });
    const got = (await collect(tuned.generate("Hi", { maxTokens: 8 }))).tokens;
    assert.deepEqual(got, JSON.parse(printed).tokens);
    assert.notDeepEqual(got, tokens);
    tuned.dispose();
  });

  await t.test("runs side by side, and repeats a seed", async () => {
    const drawn = (seed) => reply({ temperature: 3, topK: 50, seed });
    const [greedy, first, again, other] = await Promise.all([reply(), drawn(1), drawn(1), drawn(2)]);
    assert.deepEqual([greedy, first], [want, again]);
    assert.notDeepEqual(first, other);
  });

  await t.test("stops at a signal or a break, and can go on", async () => {
    assert.deepEqual((await reply({ signal: AbortSignal.abort() })).tokens, []);
    const [stopper, seen] = [new AbortController(), []];
    for await (const { token } of model.generate("Hi", { signal: stopper.signal }))
      if (seen.push(token) === 3) stopper.abort();
    assert.deepEqual(seen, tokens.slice(0, 3));
    assert.equal((await reply({ maxTokens: 900, signal: AbortSignal.timeout(20) })).stop, undefined);
    for await (const _ of model.generate("Something else")) break;
    assert.deepEqual(await reply(), want);
  });

  await t.test("refuses bad input", async () => {
    await assert.rejects(collect(model.generate("x".repeat(2000))), { kind: "context" });
    await assert.rejects(reply({ temperature: -1 }), /temperature is -1/);
    await assert.rejects(reply({ max_tokens: 1 }), TypeError);
    await assert.rejects(collect(model.generate([{ role: "user" }])), TypeError);
    await assert.rejects(loadModel(files["model.safetensors"]), /settingsFrom/);
    await assert.rejects(
      loadModel({ "config.json": files["config.json"] }, { device: "cpu" }),
      /no tokenizer.json/,
    );
    await assert.rejects(loadModel("not a model!", { device: "cpu" }), /hub id/);
    assert.deepEqual(await reply(), want);
  });

  await t.test("takes the weights as one file", async () => {
    const single = await loadModel(files["model.safetensors"], {
      device: "cpu",
      settingsFrom: { ...files, "model.safetensors": new Blob([]) },
    });
    assert.deepEqual(await collect(single.generate("Hi", { maxTokens: 8 })), want);
    single.dispose();
    await assert.rejects(collect(single.generate("Hi")), /after dispose/);
  });
});

test("a picked folder, with its tensors past 4 GiB, on WebGPU", async (t) => {
  const folder = writeModel({ padding: 2 ** 32 });
  const page = await (await browse(t)).open();
  await page.setContent("<input type=file webkitdirectory>");
  await page.setInputFiles("input", folder);
  const tokens = await page.evaluate(async () => {
    const model = await (await import("/coracle/models.js")).loadModel(
      document.querySelector("input").files,
      { device: "gpu" },
    );
    return Array.fromAsync(model.generate("Hi", { maxTokens: 8 }), (it) => it.token);
  });
  assert.deepEqual(tokens, nativeReply(folder).tokens);
});

async function visit([line, options]) {
  const { loadModel } = await import("/coracle/models.js");
  const model = await loadModel(line.model, { hubUrl: location.origin, gpuMemory: "64MiB", ...options });
  const pieces = await Array.fromAsync(
    model.generate(line.prompt, { raw: line.raw, maxTokens: line.tokens.length }),
  );
  const wasmBytes = seen.memories.map((it) => it.buffer.byteLength);
  return {
    tokens: pieces.map((it) => it.token),
    text: pieces.map((it) => it.text).join(""),
    peak: seen.peak,
    wasmBytes,
  };
}

async function checkSmolLm2(t, device, lines) {
  const { open, server } = await browse(t, { folders: hubModel(SMOLLM2) });
  for (const [number, line] of lines.entries()) {
    server.weightBytes = 0;
    const page = await open();
    const { tokens, text, peak, wasmBytes } = await page.evaluate(visit, [line, { device }]);
    t.diagnostic(`GPU peak ${peak}, wasm memory ${wasmBytes}, downloaded ${server.weightBytes}`);
    assert.deepEqual([tokens, text], [line.tokens, line.text]);
    assert.ok(device === "gpu" ? peak > 2 ** 25 && peak <= 2 ** 26 : peak === 0);
    assert.ok(wasmBytes.length === 1 && wasmBytes[0] < 200e6);
    assert.ok(number === 0 ? server.weightBytes > 269e6 : server.weightBytes === 0);
    await page.close();
  }
}

const shortest = () =>
  referenceLines(SMOLLM2).sort((a, b) => a.prompt_tokens.length - b.prompt_tokens.length)[0];

test(`SmolLM2 in 64 MiB of the CPU, ${IS_FULL ? "twice" : "once"}`, NEEDS_REFERENCE, (t) =>
  checkSmolLm2(t, "cpu", IS_FULL ? [shortest(), referenceLines(SMOLLM2)[0]] : [shortest()]),
);

test("SmolLM2 in 64 MiB of WebGPU, on every prompt", { skip: NEEDS_REFERENCE.skip || NEEDS_FULL.skip }, (t) =>
  checkSmolLm2(t, "gpu", referenceLines(SMOLLM2)),
);

test("embeddings on both devices", NEEDS_REFERENCE, async (t) => {
  const { open, warnings } = await browse(t, { folders: hubModel(MINILM) });
  const [line] = referenceLines(MINILM);
  const vectors = await (await open()).evaluate(async ({ model: id, text }) => {
    const { loadEmbeddingModel } = await import("/coracle/models.js");
    const load = (device) => loadEmbeddingModel(id, { device, gpuMemory: "24MiB", hubUrl: location.origin });
    const [onGpu, onCpu] = [
      await (await load("gpu")).embed(text),
      await (await load("cpu")).embed(["word ".repeat(300), text, ""]),
    ];
    return [[...onGpu], [...onCpu[1]]];
  }, line);
  for (const vector of vectors)
    assert.ok(line.embedding.every((want, at) => Math.abs(vector[at] - want) < 1e-5));
  assert.ok(warnings.some((it) => it.includes("cut to the model's 256 tokens")));
});

test("a model's budget on the CPU follows the machine's memory", async (t) => {
  const { open } = await browse(t, { folders: { "/tiny/": writeModel() } });
  const budgetWith = async (gibibytes) => {
    Object.defineProperty(navigator, "deviceMemory", { value: gibibytes ?? undefined, configurable: true });
    const { loadModel } = await import("/coracle/models.js");
    return (await loadModel("/tiny/", { device: "cpu" })).device.stats().budget / 2 ** 30;
  };
  const page = await open();
  for (const [memory, budget] of [
    [0.5, 0.25],
    [4, 2],
    [8, 3],
    [null, 1],
  ])
    assert.equal(await page.evaluate(budgetWith, memory), budget);
});
