// The chat page, as a visitor uses it.

import assert from "node:assert/strict";
import { readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { serveHub } from "./support/hub.js";
import { failureOn, look, pressOn, untilStatus } from "./support/pages.js";
import { nativeReply, writeModel } from "./support/tiny.js";

/** Runs before the page. It notes the worker's traffic, and can hold a reply up after some pieces. */
function tapWorker() {
  const tap = { requests: [], reports: [], piecesToPass: Infinity, held: [] };
  tap.release = () => {
    tap.piecesToPass = Infinity;
    for (const deliver of tap.held.splice(0)) deliver();
  };
  globalThis.tap = tap;
  globalThis.Worker = class extends Worker {
    postMessage(request) {
      tap.requests.push(structuredClone(request));
      super.postMessage(request);
    }
    addEventListener(type, listener) {
      if (type !== "message") return super.addEventListener(type, listener);
      super.addEventListener(type, (event) => {
        tap.reports.push(event.data.type);
        if (tap.piecesToPass === 0) return tap.held.push(() => listener(event));
        if (event.data.type === "piece") tap.piecesToPass--;
        listener(event);
      });
    }
  };
}

/** A model whose replies end after 24 tokens. */
function briefModel(options) {
  const folder = writeModel(options);
  writeFileSync(join(folder, "generation_config.json"), '{ "max_new_tokens": 24 }');
  return folder;
}

async function openLoaded(t, folder, device = "cpu") {
  const { open, server } = await browse(t, { folders: { "/tiny/": folder } });
  const page = await open(`/chat.html?device=${device}&model=/tiny`, tapWorker);
  await pressOn(page, "load");
  await untilStatus(page, /Running on/);
  return { page, server };
}

async function lastReply(page) {
  await page.locator("#send:enabled").waitFor();
  return page.locator("#log .assistant").last().textContent();
}

async function ask(page, text) {
  await page.fill("#question", text);
  await page.keyboard.press("Enter");
  return lastReply(page);
}

/** Sends "Hi" by a double click, and holds the reply up after 8 pieces. */
async function beginReply(page) {
  await page.evaluate(() => (tap.piecesToPass = 8));
  await page.fill("#question", "Hi");
  await page.dblclick("#send");
  await page.waitForFunction(() => tap.held.length > 0);
}

const requested = (page, type) => page.evaluate((it) => tap.requests.filter((one) => one.type === it), type);
const FOLDER = briefModel();
const WANT = nativeReply(FOLDER, 24).text;

test("the chat page on the GPU", async (t) => {
  const folder = briefModel({ inner: 4096 });
  const { page, server } = await openLoaded(t, folder, "gpu");
  assert.match(await page.textContent("#status"), /Running on WebGPU/);
  assert.equal(await page.textContent("#budget-text"), "192 MiB");
  const downloaded = server.weightBytes;
  assert.ok((await ask(page, "Hi")).startsWith(nativeReply(folder).text.slice(0, 4)));
  assert.ok(Number(await page.textContent("#speed")) > 0);
  assert.equal(await page.getAttribute("#layers li:nth-child(3)", "title"), "model.layers.0: 100% resident");

  await pressOn(page, "budget", "Home");
  await untilStatus(page, /Running on/);
  assert.deepEqual([await page.textContent("#budget-text"), server.weightBytes], ["64 MiB", downloaded]);
  await ask(page, "<img src=x onerror=alert(1)>");
  assert.deepEqual(await page.locator("#log .user").allTextContents(), [
    "Hi",
    "<img src=x onerror=alert(1)>",
  ]);
  assert.equal(await page.locator("#log img").count(), 0);
  await look(page, "chat");
  await pressOn(page, "forget");
  await untilStatus(page, /deleted/);

  server.faults = { isDown: true };
  await pressOn(page, "load");
  await untilStatus(page, /cannot fetch/);
});

test("Stop during a long prompt on the CPU comes before any token", async (t) => {
  const { page } = await openLoaded(t, briefModel({ inner: 4096 }));
  assert.equal((await requested(page, "load"))[0].settings.budget, undefined);
  assert.equal(await page.textContent("#budget-text"), "automatic");
  // The worker's report on the cache could otherwise come among those below.
  await page.locator("#download", { hasText: "here already" }).waitFor();
  // Reading the weights would give the worker turns, which it does not get once they are in memory.
  const want = await ask(page, "Hi");

  const long = "a ".repeat(450);
  await page.fill("#question", long);
  await page.evaluate(() => {
    tap.reports.length = 0;
    for (const id of ["#send", "#stop"]) document.querySelector(id).click();
  });
  await untilStatus(page, /Stopped/);
  assert.deepEqual(await page.evaluate(() => tap.reports), ["answered"]);
  assert.deepEqual(await page.locator("#log .assistant").allTextContents(), [want]);
  assert.equal(await page.inputValue("#question"), long);
  assert.ok(await ask(page, "Ho"));
  assert.equal(await page.locator("#log .assistant").count(), 2);
});

test("a double click on Send, or Enter, lets the reply go on", async (t) => {
  const { page } = await openLoaded(t, FOLDER);
  await beginReply(page);
  await page.keyboard.type("And then?");
  await page.keyboard.press("Enter");
  await page.evaluate(() => tap.release());
  assert.equal(await lastReply(page), WANT);
  assert.deepEqual([(await requested(page, "ask")).length, await requested(page, "stop")], [1, []]);
  assert.equal(await page.inputValue("#question"), "And then?");
  assert.match(await page.textContent("#log .cut"), /cut at its limit/);
});

test("Stop ends a reply where it stands, and marks the cut", async (t) => {
  const { page } = await openLoaded(t, FOLDER);
  await beginReply(page);
  const shown = await page.textContent("#log .assistant");
  await page.click("#stop");
  await page.evaluate(() => tap.release());
  await untilStatus(page, /Stopped/);
  assert.ok(shown && shown !== WANT);
  assert.deepEqual(await page.locator("#log p").allTextContents(), ["Hi", shown, "You stopped the reply."]);
  await ask(page, "Go on");
  assert.deepEqual((await requested(page, "ask"))[1].messages[1], { role: "assistant", content: shown });
});

test("another model is chosen by its name or its files", async (t) => {
  const other = briefModel({ seed: 2 });
  const { hub } = await serveHub(t, { "owner/tiny": FOLDER });
  const page = await (await browse(t)).open(`/chat.html?device=cpu&hub=${hub.url}`);
  async function choose(name) {
    await page.locator("#load:enabled").waitFor();
    await page.fill("#model", name);
    await page.keyboard.press("Enter");
  }
  async function pick(files) {
    const [chooser] = await Promise.all([page.waitForEvent("filechooser"), page.click("#open")]);
    await chooser.setFiles(files);
  }

  await choose("owner/tiney");
  assert.match(await failureOn(page), /^there is no such model as owner\/tiney/);
  await choose("owner/ti ny");
  await untilStatus(page, /^There is no such model as owner\/ti ny/);
  await choose("https://huggingface.co/owner/tiny/");
  await untilStatus(page, /Running on/);
  assert.equal(await ask(page, "Hi"), WANT);

  await pick({ name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("Oars") });
  assert.match(await failureOn(page), /^No model could be loaded from notes.txt. Pick a GGUF file/);
  await pick(readdirSync(other).map((name) => join(other, name)));
  await page.locator("#download", { hasText: "and 4 more files" }).waitFor();
  assert.equal(await ask(page, "Hi"), nativeReply(other, 24).text);
  assert.equal(await page.locator("#log .user").count(), 1);
});

test("a reload says whether the model is here", async (t) => {
  const { hub, storage } = await serveHub(t, { "owner/tiny": FOLDER });
  const page = await (await browse(t)).open(`/chat.html?device=cpu&hub=${hub.url}`);
  const note = () => page.textContent("#download:not(:empty)");
  const noteAfterReload = () => page.reload().then(note);
  assert.match(await note(), /a download of 270 MB/);

  // The settings come, and the download is stopped while it waits for the weights.
  storage.faults.weights = "silent";
  await page.fill("#model", "owner/tiny");
  const asksStorage = page.context().waitForEvent("request", (it) => it.url().endsWith(".safetensors"));
  await page.click("#load");
  await asksStorage;
  await page.click("#stop");
  await untilStatus(page, /Stopped/);
  await page.locator("#download", { hasText: "only what is missing" }).waitFor();

  storage.faults.weights = undefined;
  await page.click("#load");
  await untilStatus(page, /Running on/);
  assert.match(await noteAfterReload(), /^The model is here already/);
  assert.equal(await page.inputValue("#model"), "owner/tiny");

  await page.click("#forget");
  await untilStatus(page, /deleted/);
  assert.match(await noteAfterReload(), /^It is a download, /);
});
