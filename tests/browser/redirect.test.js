// A page on one site, a hub on a second, and the weights on a third.

import assert from "node:assert/strict";
import { statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { COMMIT, serveHub } from "./support/hub.js";
import { temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const FOLDER = writeModel({ padding: 2 ** 21 });
const SIZE = statSync(join(FOLDER, "model.safetensors")).size;
const WANT = nativeReply(FOLDER).tokens;

/** The tokens of a reply, or an error's message. */
async function load([source, options]) {
  const { loadModel } = await import("/coracle/models.js");
  function onProgress({ file, done }) {
    globalThis.received = file.endsWith(".safetensors") ? done : 0;
  }
  try {
    const model = await loadModel(source, { device: "cpu", onProgress, ...options });
    return await Array.fromAsync(model.generate("Hi", { maxTokens: 8 }), (it) => it.token);
  } catch (error) {
    return error.message;
  }
}

test("a hub on another site", async (t) => {
  const models = {
    "owner/tiny": FOLDER,
    "owner/gated": FOLDER,
    "owner/broken": FOLDER,
    "owner/empty": temporaryFolder(),
  };
  const { hub, storage } = await serveHub(t, models, { gated: ["owner/gated"] });
  const { open, server } = await browse(t);
  const page = await open();
  const headers = { authorization: "Bearer oar" };
  function visit(model, options) {
    for (const it of [hub, storage]) Object.assign(it, { requests: [], weightBytes: 0 });
    return page.evaluate(load, [model, { hubUrl: hub.url, ...options }]);
  }

  await t.test("redirects to its storage, from which the weights come once", async () => {
    assert.deepEqual(await visit("owner/tiny"), WANT);
    assert.deepEqual([hub.weightBytes, storage.weightBytes], [0, SIZE]);
    const originsAt = ({ requests }) => [...new Set(requests.map((it) => it.headers.origin))];
    assert.deepEqual([originsAt(hub), originsAt(storage)], [[server.url], ["null"]]);
    const asked = hub.requests.filter((it) => it.path.endsWith("/model.safetensors"));
    assert.ok(asked.every((it) => it.path.includes(`/resolve/${COMMIT}/`)));

    assert.deepEqual(await visit("owner/tiny"), WANT);
    assert.equal(storage.weightBytes, 0);
  });

  await t.test("signs a new address for a download that broke", async () => {
    Object.assign(storage.faults, { breakAt: 2 ** 20, breaks: 1, reader: page });
    assert.deepEqual(await visit("owner/broken"), WANT);
    const ranges = storage.requests.filter((it) => it.method === "GET").map((it) => it.headers.range);
    assert.deepEqual(ranges, ["bytes=0-", `bytes=${2 ** 20}-`]);
  });

  await t.test("gets the token, which its storage does not", async () => {
    assert.match(await visit("owner/gated"), /refuses access \(401\).*gated/);
    assert.deepEqual(await visit("owner/gated", { headers }), WANT);
    assert.ok(hub.requests.some((it) => it.method === "OPTIONS"));
    assert.ok(storage.weightBytes === SIZE && storage.requests.every((it) => !it.headers.authorization));
  });

  await t.test("has no model of a misspelt name", async () => {
    for (const options of [{}, { headers }]) {
      for (const name of ["owner/tiney", "owner/tiney:Q4_K_M"])
        assert.match(await visit(name, options), /^there is no such model as owner\/tiney on 127\.0\.0\.1/);
    }
    assert.match(await visit("owner/empty"), /it has no config.json/);
  });
});
