// In Node, models come from the cache that the command and huggingface_hub share.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { createHash, randomUUID } from "node:crypto";
import { once } from "node:events";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { totalmem } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { install } from "./support/installed.js";
import { NEEDS_FULL, ROOT, temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const [run, model, COMMIT] = [install(), writeModel(), "c0ffee".padEnd(40, "0")];
const { tokens } = nativeReply(model);

/** The command's reply to "Hi", from the cache that `env` names. */
function offlineTokens(id, env) {
  const words = `generate ${id} --prompt Hi --max-tokens 8 --device cpu --json`.split(" ");
  const offline = { env: { ...process.env, ...env, HF_HUB_OFFLINE: "1" }, stdio: "pipe" };
  return JSON.parse(execFileSync(join(ROOT, "target/debug/coracle"), words, offline)).tokens;
}

async function listen(t, answer) {
  const server = createServer(answer);
  await once(server.listen(0, "127.0.0.1"), "listening");
  t.after(() => server.close().closeAllConnections());
  return `http://127.0.0.1:${server.address().port}`;
}

/** A hub with the model `tiny/llama`, whose weights lie on another origin. `spoil` changes what that sends.
 * A `mirror` says no more than 404 of a file that it lacks or `withholds`, and may have a list of the files. */
async function hub(t, spoil = (response, bytes) => response.end(bytes), mirror = undefined) {
  const [asked, stored] = [[], []];
  const storage = await listen(t, ({ headers }, response) => {
    stored.push(headers);
    const from = Number(/\d+/.exec(headers.range ?? "0")[0]);
    const bytes = readFileSync(join(model, "model.safetensors")).subarray(from);
    spoil(response.writeHead(from ? 206 : 200, { "content-length": bytes.length }), bytes, stored.length);
  });
  const endpoint = await listen(t, ({ url, headers }, response) => {
    asked.push(headers);
    const [, file] = /^\/tiny\/llama\/resolve\/\w+\/(.*)$/.exec(url) ?? [];
    if (mirror?.lists && url === "/api/models/tiny/llama")
      return response.end(
        JSON.stringify({ sha: COMMIT, siblings: readdirSync(model).map((rfilename) => ({ rfilename })) }),
      );
    if (!file) return response.writeHead(401).end();
    const isServed = existsSync(join(model, file)) && file !== mirror?.withholds;
    if (!isServed && mirror) return response.writeHead(404).end();
    response.setHeader("x-repo-commit", COMMIT);
    if (!isServed) return response.writeHead(404, { "x-error-code": "EntryNotFound" }).end();
    const bytes = readFileSync(join(model, file));
    if (file.endsWith(".safetensors")) {
      const hash = createHash("sha256").update(bytes).digest("hex");
      const linked = { "x-linked-etag": `"${hash}"`, "x-linked-size": bytes.length };
      return response.writeHead(302, { location: `${storage}/weights`, ...linked }).end();
    }
    const hash = createHash("sha1").update(`blob ${bytes.length}\0`).update(bytes).digest("hex");
    response.writeHead(200, { etag: `"${hash}"`, "content-length": bytes.length }).end(bytes);
  });
  const cache = temporaryFolder();
  const env = { HF_ENDPOINT: endpoint, HF_HUB_CACHE: cache, HF_TOKEN: "secret", HF_HUB_OFFLINE: "" };
  const generate = (source = "tiny/llama", more = {}, options = {}) =>
    run(["node", "generate.mjs", source, JSON.stringify(options)], { env: { ...env, ...more } });
  const root = join(cache, "models--tiny--llama");
  return { asked, stored, env, generate, root, blobs: () => readdirSync(join(root, "blobs")) };
}

test("a download serves later runs, and the command, with no request", async (t) => {
  const { asked, stored, env, generate } = await hub(t);
  assert.deepEqual((await generate("tiny/llama", {}, { headers: { "x-key": "mine" } })).tokens, tokens);
  assert.ok(asked.every((it) => it.authorization === "Bearer secret" && it["x-key"] === "mine"));
  assert.deepEqual(
    stored.map((it) => [it.authorization, it["x-key"]]),
    [[undefined, undefined]],
  );
  asked.length = 0;
  const again = await generate();
  assert.deepEqual([again.tokens, again.stderr, asked], [tokens, "", []]);
  assert.deepEqual(offlineTokens("tiny/llama", env), tokens);
});

test("a mirror's bare 404 counts only if the list of files agrees", async (t) => {
  const listing = await hub(t, undefined, { lists: true });
  for (const more of [{}, { HF_HUB_OFFLINE: "1" }]) {
    const reply = await listing.generate("tiny/llama", more);
    assert.deepEqual([reply.tokens, reply.stderr], [tokens, ""]);
  }

  const withholding = await hub(t, undefined, { lists: true, withholds: "tokenizer_config.json" });
  assert.match((await withholding.generate()).message, /tokenizer_config\.json.*does not serve it/);
  assert.ok(!existsSync(join(withholding.root, ".no_exist", COMMIT, "tokenizer_config.json")));

  const silent = await hub(t, undefined, { lists: false });
  const reply = await silent.generate();
  assert.deepEqual(reply.tokens, tokens);
  assert.match(reply.stderr, /may also have .*generation_config\.json.*does not say/);
  assert.ok(!existsSync(join(silent.root, ".no_exist")));
});

test("weights that are missing while the hub is away are blamed on that", async (t) => {
  const { generate, root } = await hub(t);
  await generate();
  rmSync(join(root, "snapshots", COMMIT, "model.safetensors"));
  const { message } = await generate("tiny/llama", { HF_HUB_OFFLINE: "1" });
  assert.match(message, /model\.safetensors.*cannot be asked.*HF_HUB_OFFLINE/);
});

test("a download removes the drafts of killed runs, and no others", async (t) => {
  const { generate, root, blobs } = await hub(t);
  const [old, live, foreign] = [`a.${randomUUID()}`, `b.${randomUUID()}`, "c"].map(
    (it) => `${it}.incomplete`,
  );
  mkdirSync(join(root, "blobs"), { recursive: true });
  for (const name of [old, live, foreign]) writeFileSync(join(root, "blobs", name), "");
  for (const name of [old, foreign]) utimesSync(join(root, "blobs", name), 0, 0);
  await generate();
  assert.deepEqual(
    blobs().filter((it) => it.endsWith(".incomplete")),
    [live, foreign],
  );
});

test("headers for one hub do not reach the hub of the environment", async (t) => {
  const [own, other] = [await hub(t), await hub(t)];
  const options = { headers: { "x-key": "mine" }, settingsFrom: "tiny/llama" };
  const reply = await own.generate(`${other.env.HF_ENDPOINT}/tiny/llama/resolve/main/`, {}, options);
  assert.deepEqual(reply.tokens, tokens);
  assert.deepEqual(
    [own, other].map(({ asked }) => asked.some((it) => it["x-key"])),
    [false, true],
  );
});

test("a broken download resumes", async (t) => {
  const breakOnce = (response, bytes, count) =>
    count > 1 ? response.end(bytes) : response.write(bytes.subarray(0, 1000), () => response.socket.end());
  const { stored, generate } = await hub(t, breakOnce);
  assert.deepEqual((await generate()).tokens, tokens);
  assert.equal(stored.length, 2);
});

test("a corrupt file is not kept", async (t) => {
  const { generate, blobs } = await hub(t, (response, bytes) =>
    response.end(bytes.fill(1, bytes.length - 4)),
  );
  assert.match((await generate()).message, /model\.safetensors.*its hash is wrong/);
  assert.ok(blobs().length > 0 && blobs().every((it) => /^[0-9a-f]{40}$/.test(it)));
});

test("what cannot be had is named", async (t) => {
  const { asked, generate } = await hub(t);
  assert.match((await generate("tiny/llama", { HF_HUB_OFFLINE: "1" })).message, /not cached.*HF_HUB_OFFLINE/);
  assert.match((await generate("./nowhere")).message, /no such model.*nowhere does not exist/);
  assert.match((await generate(join(model, "config.json"))).message, /is a file; name the model's folder/);
  assert.deepEqual(asked, []);
  assert.match((await generate("tiny/lama")).message, /tiny\/lama.*no such model/);
});

test("the token of the environment goes to no hubUrl", async (t) => {
  const [{ generate }, other] = [await hub(t), await hub(t)];
  assert.deepEqual((await generate("tiny/llama", {}, { hubUrl: other.env.HF_ENDPOINT })).tokens, tokens);
  assert.ok(other.asked.length > 0 && other.asked.every((it) => !it.authorization));
});

test("a folder loads by its path or URL, with half of the machine's memory", async () => {
  const half = Math.floor(Math.min(totalmem(), process.constrainedMemory() || Infinity) / 2);
  for (const source of [model, pathToFileURL(model).href])
    assert.deepEqual(await run(["node", "generate.mjs", source]), {
      tokens,
      budget: Math.min(half, 3 * 2 ** 30),
    });
});

test("a published model is downloaded, and the command runs it offline", NEEDS_FULL, async () => {
  const id = "HuggingFaceTB/SmolLM2-135M-Instruct";
  const env = { HF_HUB_CACHE: temporaryFolder() };
  const reply = await run(["node", "generate.mjs", id], { env });
  assert.equal(reply.stderr, "");
  assert.deepEqual(reply.tokens, offlineTokens(id, env));
});
