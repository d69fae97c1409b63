// GGUF files, from a hub, a URL and a visitor's disk.

import assert from "node:assert/strict";
import { copyFileSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { loadModel } from "../../wasm/pkg/models.js";
import { browse } from "./support/chromium.js";
import { native, temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

/** A hub whose one repository has a tiny model in Q4_0. */
function writeHub() {
  const [hub, cache] = [temporaryFolder(), temporaryFolder()];
  process.env.CORACLE_CACHE = cache;
  native("coracle", "generate", writeModel(), "--prompt", "Hi", "--max-tokens", "1", "--quantize", "q4_0");
  for (const folder of ["owner/tiny/resolve/main", "api/models/owner"])
    mkdirSync(join(hub, folder), { recursive: true });
  const file = join(hub, "owner/tiny/resolve/main/tiny-Q4_0.gguf");
  copyFileSync(join(cache, "models", readdirSync(join(cache, "models"))[0]), file);
  const siblings = ["README.md", "tiny-Q4_0.gguf", "tiny-Q8_0.gguf"].map((rfilename) => ({ rfilename }));
  for (const id of ["owner/tiny", "ownerless"])
    writeFileSync(join(hub, "api/models", id), JSON.stringify({ siblings }));
  return { hub, file, tokens: nativeReply(file).tokens };
}

const { hub, file, tokens } = writeHub();

test("a GGUF file in Node, as a blob or among files", async () => {
  const blob = new Blob([readFileSync(file)]);
  for (const source of [blob, { "tiny.gguf": blob }]) {
    const model = await loadModel(source, { device: "cpu" });
    const got = [];
    for await (const piece of model.generate("Hi", { maxTokens: 8 })) got.push(piece.token);
    assert.deepEqual(got, tokens);
    model.dispose();
  }
  await assert.rejects(loadModel(blob.slice(0, 5000), { device: "cpu" }), /damaged/);
});

test("a GGUF file in Chromium, by its tag or its URL", async (t) => {
  const { open, server } = await browse(t, { folders: { "/hub/": hub } });
  const page = await open();
  const reply = (source) =>
    page.evaluate(async (named) => {
      const models = await import("/coracle/models.js");
      const model = await models.loadModel(named, { device: "gpu", hubUrl: "/hub" });
      const got = [];
      for await (const piece of model.generate("Hi", { maxTokens: 8 })) got.push(piece.token);
      model.dispose();
      return got;
    }, source);
  assert.deepEqual(await reply("owner/tiny:q4_0"), tokens);
  assert.deepEqual(await reply("/hub/owner/tiny/resolve/main/tiny-Q4_0.gguf"), tokens);
  await assert.rejects(reply("owner/tiny:Q2_K"), /no GGUF file for Q2_K; it has tiny-Q4_0.gguf/);
  await assert.rejects(reply("owner/other:Q4_0"), /there is no such model as owner\/other/);
  await assert.rejects(reply("ownerless:Q2_K"), /no GGUF file for Q2_K; it has tiny-Q4_0.gguf/);
  server.faults = { isDown: true };
  assert.deepEqual(await reply("owner/tiny:q4_0"), tokens);
});
