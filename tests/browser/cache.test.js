// Downloads, and the cache in OPFS, with servers and browsers that misbehave.

import assert from "node:assert/strict";
import { readdirSync, statSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { loadModel } from "../../wasm/pkg/models.js";
import { browse } from "./support/chromium.js";
import { NEEDS_FULL } from "./support/machine.js";
import { serve } from "./support/server.js";
import { nativeReply, writeModel } from "./support/tiny.js";

const MIB = 2 ** 20;
// The tensors lie across the end of the cache's second part.
const FOLDER = writeModel({ padding: 64 * MIB - 100_000 });
const SIZE = statSync(join(FOLDER, "model.safetensors")).size;
const WANT = nativeReply(FOLDER).tokens;

async function load({ stopAt, model: source = "/tiny", ...options } = {}) {
  const { loadModel } = await import("/coracle/models.js");
  const [stopper, reports] = [new AbortController(), []];
  function onProgress(report) {
    if (report.file.endsWith(".safetensors")) reports.push(report);
    globalThis.received = reports.at(-1)?.done;
    if (report.done > stopAt) stopper.abort();
  }
  try {
    globalThis.model = await loadModel(source, {
      device: "cpu",
      onProgress,
      signal: stopper.signal,
      ...options,
    });
    return {
      tokens: await Array.fromAsync(model.generate("Hi", { maxTokens: 8 }), (it) => it.token),
      reports,
    };
  } catch (error) {
    return { error: `${error.kind ?? error.name}: ${error.message}` };
  }
}

const listCache = async () => (await import("/coracle/models.js")).listCache();
const clearCache = async (model) => (await import("/coracle/models.js")).clearCache(model);

test("downloads", async (t) => {
  const { context, open, server, warnings } = await browse(t, {
    folders: { "/tiny/": FOLDER, "/other/": writeModel() },
  });
  const page = await open();
  /** Checks a visit's tokens, and gives its reports and the bytes of weights that it downloaded. */
  async function visit(faults = {}, options = {}, where = page) {
    Object.assign(server, { faults, weightBytes: 0 });
    const { tokens, error, reports } = await where.evaluate(load, options);
    assert.deepEqual(tokens ?? error, WANT);
    return { bytes: server.weightBytes, last: reports.at(-1), reports };
  }
  async function failure(faults, options) {
    server.faults = faults;
    return (await page.evaluate(load, options)).error;
  }
  const fresh = (name, check) =>
    t.test(name, async () => {
      server.faults = {};
      await page.evaluate(clearCache);
      await check();
    });

  await fresh("are kept, listed and removed", async () => {
    const { bytes, last, reports } = await visit({}, { headers: { authorization: "Bearer x" } });
    assert.deepEqual(
      [bytes, last],
      [SIZE, { file: "model.safetensors", done: SIZE, total: SIZE, cacheError: undefined }],
    );
    assert.ok(reports.length > 3 && reports.every((it, at) => it.done >= (reports[at - 1]?.done ?? 0)));
    assert.equal(server.requests.at(-1).headers.authorization, "Bearer x");
    const asked = server.requests.filter((it) => it.method === "HEAD").map((it) => it.path);
    assert.deepEqual(asked, [...new Set(asked)], "a file was asked for twice");
    assert.equal((await visit({}, {}, await open())).bytes, 0);
    assert.equal((await visit({ isDown: true })).bytes, 0);

    server.faults = {};
    await page.evaluate(
      async () =>
        void (await (await import("/coracle/models.js")).loadModel("/other/config.json", { device: "cpu" })),
    );
    const listed = await page.evaluate(listCache);
    assert.deepEqual(
      listed.map((it) => it.url),
      [`${server.url}/other/`, `${server.url}/tiny/`],
    );
    assert.ok(listed[1].bytes > SIZE && listed[1].bytes < SIZE + MIB);
    await page.evaluate(clearCache, "/tiny");
    assert.deepEqual(await page.evaluate(listCache), [listed[0]]);
    assert.match(await failure({ isDown: true }), /file: .*config.json: cannot fetch it/);
  });

  for (const faults of [
    { noRanges: true },
    { noRanges: true, noLength: true },
    { maxRange: 9 * MIB },
    { missingStatus: 403 },
    { pageForMissing: true },
    { noHead: true },
  ]) {
    await fresh(`work with a server that has ${JSON.stringify(faults)}`, async () => {
      await visit(faults);
      const again = await visit(faults);
      assert.deepEqual(
        [again.reports.length, again.last.done, faults.noHead ? 0 : again.bytes],
        [1, SIZE, 0],
      );
    });
  }

  for (const noRanges of [false, true]) {
    await fresh(`go on after a break, ${noRanges ? "without" : "with"} ranges`, async () => {
      const breaking = { noRanges, breakAt: 40 * MIB, reader: page };
      await visit({ ...breaking, breaks: 1 });
      const resumed = server.requests.findLast((it) => it.path.endsWith("/model.safetensors"));
      assert.equal(resumed.headers.range, `bytes=${40 * MIB}-`);
      await page.evaluate(clearCache);
      assert.match(
        await failure({ ...breaking, breaks: 99 }),
        /file: .*model.safetensors: the download broke after/,
      );
      assert.equal((await visit({ noRanges })).bytes, noRanges ? SIZE : SIZE - 32 * MIB);
    });
  }

  await fresh("outlast a server that refuses or is silent", async () => {
    await visit();
    await visit({ weights: 403 });
    const hasty = await open();
    await hasty.evaluate(() => {
      const usual = setTimeout;
      globalThis.setTimeout = (call, delay, ...rest) => usual(call, Math.min(delay, 3000), ...rest);
    });
    await visit({ weights: "silent" }, {}, hasty);
    assert.equal((await visit()).bytes, 0);
  });

  await fresh("follow a redirect to another site, which hides its ranges", async () => {
    const other = await serve({ "/tiny/": FOLDER });
    t.after(() => other.close());
    for (const maxRange of [undefined, 9 * MIB]) {
      await page.evaluate(clearCache);
      other.faults = { isOpen: true, maxRange };
      assert.equal((await visit({ redirectTo: other.url })).last.total, SIZE);
      other.weightBytes = 0;
      await visit({ redirectTo: other.url });
      assert.equal(other.weightBytes, 0);
    }
    other.requests.length = 0;
    await visit({}, { settingsFrom: `${other.url}/tiny`, headers: { authorization: "secret" } });
    assert.ok(
      other.requests.length > 0 &&
        other.requests.every((it) => it.method !== "OPTIONS" && !it.headers.authorization),
    );
  });

  await fresh("stop at a signal", async () => {
    assert.match(await failure({}, { stopAt: 40 * MIB }), /AbortError/);
    assert.equal((await visit()).reports[0].done, 32 * MIB);
  });

  await fresh("are shared by two tabs", async () => {
    const tabs = [await open(), await open()];
    await Promise.all(tabs.map((tab) => visit({}, {}, tab)));
    assert.ok(server.weightBytes === SIZE, `${server.weightBytes}`);
    await tabs[1].evaluate(load, { hostMemory: "600KiB" });
    await tabs[0].evaluate(clearCache);
    const outcome = await tabs[1].evaluate(() =>
      Array.fromAsync(model.generate("x")).catch((error) => error.message),
    );
    assert.match(outcome, /model.safetensors: cannot read it .* load it again/);
  });

  await fresh("work when the cache is full, missing or turned off", async () => {
    const session = await context.newCDPSession(page);
    await session.send("Storage.overrideQuotaForOrigin", { origin: server.url, quotaSize: 48 * MIB });
    assert.match((await visit()).last.cacheError, /quota/i);
    assert.ok(warnings.some((it) => it.includes("will not be kept")));
    await session.send("Storage.overrideQuotaForOrigin", { origin: server.url });
    assert.equal((await visit()).bytes, SIZE - 32 * MIB);

    assert.equal((await visit({}, { cache: false })).bytes, SIZE);
    const bare = await open();
    await bare.evaluate(() => delete StorageManager.prototype.getDirectory);
    assert.match((await visit({}, {}, bare)).last.cacheError, /no origin private file system/);
    assert.deepEqual(await bare.evaluate(listCache), []);
  });

  await fresh("mend a damaged cache, and leave a newer one alone", async () => {
    const overwrite = async ([ending, text]) => {
      const root = await (await navigator.storage.getDirectory()).getDirectoryHandle("coracle-models");
      const [folder] = await Array.fromAsync(root.values());
      const stream = await (await Array.fromAsync(folder.values()))
        .find((it) => it.name.endsWith(ending))
        .createWritable();
      await stream.write(text);
      await stream.close();
    };
    await visit();
    await page.evaluate(overwrite, [".1", "short"]);
    assert.equal((await visit()).bytes, SIZE - 32 * MIB);
    await page.evaluate(overwrite, ["index.json", "{"]);
    assert.equal((await visit()).bytes, SIZE);
    await page.evaluate(overwrite, ["index.json", '{"version":2}']);
    assert.match((await visit()).last.cacheError, /newer version/);
  });

  await fresh("say what is wrong with an address", async () => {
    const attempt = (url) =>
      page.evaluate(
        async (it) =>
          (await import("/coracle/models.js"))
            .loadModel(it, { device: "cpu" })
            .catch((error) => error.message),
        url,
      );
    assert.match(await attempt("/nowhere"), /nowhere\/: it has no config.json/);
    server.faults = { missingStatus: 401 };
    assert.match(await attempt("/nowhere"), /refuses access \(401\)/);
    assert.deepEqual(await page.evaluate(listCache), []);
  });
});

test("a model that changed on the server is fetched again", async (t) => {
  const folder = writeModel();
  const page = await (await browse(t, { folders: { "/tiny/": folder } })).open();
  const first = (await page.evaluate(load)).tokens;
  const [{ bytes }] = await page.evaluate(listCache);
  writeModel({ folder, seed: 2 });
  const second = (await page.evaluate(load)).tokens;
  assert.deepEqual(second, nativeReply(folder).tokens);
  assert.notDeepEqual(second, first);
  assert.ok((await page.evaluate(listCache))[0].bytes < bytes + 100);
});

test("headers go to the model's origin alone", async (t) => {
  const folders = { "/tiny/": writeModel() };
  const want = nativeReply(folders["/tiny/"]).tokens;
  const { open, server } = await browse(t, { folders });
  const [page, other] = [await open(), await serve(folders)];
  t.after(() => other.close());
  other.faults = { isOpen: true };
  const options = { headers: { authorization: "Bearer x", "x-api-key": "secret" }, cache: false };
  const inNode = async (path) =>
    (await loadModel(server.url + path, { ...options, device: "cpu" })).dispose();

  server.faults = { redirectTo: other.url };
  assert.deepEqual((await page.evaluate(load, options)).tokens, want);
  await inNode("/tiny");

  // The model is at hand, and its settings and adapter are on two sites.
  server.faults = {};
  const outcome = await page.evaluate(
    async (more) => {
      const { loadModel } = await import("/coracle/models.js");
      const weights = await (await fetch("/tiny/model.safetensors")).blob();
      return loadModel(weights, { device: "cpu", settingsFrom: "/tiny", ...more }).catch((it) => it.message);
    },
    { ...options, adapter: `${other.url}/tiny` },
  );
  assert.match(outcome, /adapter_config.json/);

  // A gateway wants the key, and only then redirects.
  const gateway = (base) => (request, response, path) => {
    if (!/^\/(tiny|old)\//.test(path)) return;
    if (request.headers["x-api-key"] !== "secret") response.writeHead(401).end();
    else if (path.startsWith("/old/"))
      response.writeHead(307, { location: `${base}/tiny/${path.slice(5)}` }).end();
  };
  server.faults = { intercept: gateway("") };
  assert.deepEqual((await page.evaluate(load, { ...options, model: "/old" })).tokens, want);
  await inNode("/old");
  server.faults = { intercept: gateway(other.url) };
  assert.match((await page.evaluate(load, { ...options, model: "/old" })).error, /another origin/);
  await inNode("/old");

  const isBare = ({ method, headers }) =>
    method !== "OPTIONS" && !headers.authorization && !headers["x-api-key"];
  assert.ok(other.requests.length > 10 && other.requests.every(isBare));
});

test("a hub", async (t) => {
  const commits = { aaaa: writeModel(), bbbb: writeModel({ seed: 2 }) };
  const [first, second] = Object.values(commits).map((it) => nativeReply(it).tokens);
  assert.notDeepEqual(first, second);
  const { open, server } = await browse(t, { folders: { "/aaaa/": commits.aaaa, "/bbbb/": commits.bbbb } });
  const page = await open();
  /** `branch` gives the commit of main, and `trouble` may give a status and headers for a file. */
  async function visit({ branch, trouble, hidesCommit, ...faults }) {
    function intercept(_, response, path) {
      if (path.startsWith("/api/models/owner/tiny")) {
        const siblings = readdirSync(commits.aaaa).map((rfilename) => ({ rfilename }));
        response.end(JSON.stringify({ sha: branch(), siblings }));
      }
      const [, revision, file] = /^\/owner\/tiny\/resolve\/(\w+)\/(.+)/.exec(path) ?? [];
      if (!file) return;
      const answer = trouble?.(file);
      if (answer) return void response.writeHead(...answer).end();
      const commit = revision === "main" ? branch() : revision;
      if (!hidesCommit) response.setHeader("x-repo-commit", commit);
      return `/${commit}/${file}`;
    }
    server.faults = { ...faults, intercept };
    const { tokens, error } = await page.evaluate(load, { model: "owner/tiny", hubUrl: server.url });
    return tokens ?? error;
  }
  const [atFirst, atSecond] = [() => "aaaa", () => "bbbb"];
  const only = (name, answer) => (file) => file === name && answer;
  const fresh = (name, check) => t.test(name, () => page.evaluate(clearCache).then(check));

  for (const hidesCommit of [false, true]) {
    await fresh(`gives all files from one commit, which it ${hidesCommit ? "hides" : "names"}`, async () => {
      let hasMoved = false;
      const trouble = (file) => {
        hasMoved ||= file === "tokenizer.json";
      };
      const branch = () => (hasMoved ? "bbbb" : "aaaa");
      assert.deepEqual(await visit({ branch, trouble, hidesCommit }), first);
      assert.deepEqual(await visit({ branch, hidesCommit }), second);
      assert.deepEqual(await visit({ branch, hidesCommit, isDown: true }), second);
    });
  }

  await fresh("that fails during an update leaves no mix of two versions", async () => {
    await visit({ branch: atFirst });
    assert.deepEqual(await visit({ branch: atSecond, trouble: only("config.json", [500]) }), first);
    assert.match(await visit({ branch: atSecond, weights: 500 }), /another version/);
    assert.match(await visit({ branch: atSecond, isDown: true }), /another version/);
    assert.deepEqual(await visit({ branch: atSecond }), second);
    assert.deepEqual(await visit({ branch: atSecond, isDown: true }), second);
  });

  await fresh("that is busy is waited for, unless the model is cached", async () => {
    let refusals = 0;
    const trouble = () => refusals++ < 3 && [429, { "retry-after": 0 }];
    assert.deepEqual(await visit({ branch: atFirst, trouble }), first);
    assert.deepEqual(await visit({ branch: atFirst, trouble: () => [429, { "retry-after": 600 }] }), first);
  });

  await fresh("that withholds a file is not taken to lack it", async () => {
    const withheld = (status) => visit({ branch: atFirst, trouble: only("tokenizer_config.json", [status]) });
    assert.match(await withheld(403), /tokenizer_config.json: .*gated/);
    assert.match(await withheld(404), /tokenizer_config.json: .*lists it/);
    assert.match(await visit({ branch: atFirst, isDown: true }), /tokenizer_config.json: cannot fetch it/);
  });
});

test("the cache of format 1 is read", async (t) => {
  const folder = writeModel();
  const { open, server } = await browse(t, { folders: { "/tiny/": folder } });
  const page = await open();
  await page.evaluate(async () => {
    const step = (hash, byte) => BigInt.asUintN(64, (hash ^ BigInt(byte)) * 0x100000001b3n);
    const hash = (text) =>
      new TextEncoder().encode(text).reduce(step, 0xcbf29ce484222325n).toString(16).padStart(16, "0");
    const url = `${location.origin}/tiny/`;
    const root = await (await navigator.storage.getDirectory()).getDirectoryHandle("coracle-models", {
      create: true,
    });
    const folder = await root.getDirectoryHandle(hash(url), { create: true });
    const write = async (name, data) =>
      new Blob([data])
        .stream()
        .pipeTo(await (await folder.getFileHandle(name, { create: true })).createWritable());
    const files = {
      "generation_config.json": "absent",
      "special_tokens_map.json": "absent",
      "chat_template.jinja": "absent",
    };
    for (const name of ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]) {
      const response = await fetch(url + name);
      const data = await response.blob();
      const stamp = `${data.size} ${response.headers.get("etag")}`;
      files[name] = { present: { stamp, size: data.size } };
      await write(`${hash(name)}-${hash(stamp)}.0`, data);
    }
    await write("index.json", JSON.stringify({ version: 1, url, files }));
  });
  for (const isDown of [true, false]) {
    Object.assign(server, { faults: { isDown }, weightBytes: 0 });
    assert.deepEqual(
      [(await page.evaluate(load)).tokens, server.weightBytes],
      [nativeReply(folder).tokens, 0],
    );
  }
});

test("a download of more than 4 GiB", NEEDS_FULL, async (t) => {
  const page = await (await browse(t, { folders: { "/tiny/": writeModel({ padding: 2 ** 32 }) } })).open();
  const { tokens, error, reports } = await page.evaluate(load, { device: "gpu" });
  assert.deepEqual([tokens ?? error, reports.at(-1).cacheError], [WANT, undefined]);
  assert.ok((await page.evaluate(() => seen.memories[0].buffer.byteLength)) < 50e6);
});
