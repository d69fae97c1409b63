// The example pages, as a visitor uses them. With CORACLE_SCREENSHOTS, pictures go to that folder.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { IS_FULL, native, ROOT, temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

/** Checks that nothing sticks out at a phone's width. */
async function look(page, name) {
  for (const [width, height] of [
    [1000, 680],
    [360, 740],
  ]) {
    await page.setViewportSize({ width, height });
    assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), width);
    const folder = process.env.CORACLE_SCREENSHOTS;
    if (folder) await page.screenshot({ path: join(folder, `${name}-${width}.png`), fullPage: true });
  }
}

async function pressOn(page, id, key = "Enter") {
  for (let tabs = 0; (await page.evaluate(() => document.activeElement.id)) !== id; tabs++) {
    assert.ok(tabs < 20, `the keyboard does not reach ${id}`);
    await page.keyboard.press("Tab");
  }
  await page.keyboard.press(key);
}

async function untilStatus(page, pattern) {
  await page.locator("#status", { hasText: pattern }).or(page.locator("#status.failed")).waitFor();
  assert.match(await page.textContent("#status"), pattern);
}

test("the page of the server", async (t) => {
  const folder = writeModel();
  const flags = "--device cpu --port 0 --max-tokens 8 --api-key oar --json".split(" ");
  const server = spawn(join(ROOT, "target/debug/coracle"), ["serve", folder, ...flags], {
    stdio: ["ignore", "pipe", "ignore"],
  });
  t.after(() => server.kill());
  const { url } = JSON.parse(await once(server.stdout, "data"));
  const page = await (await browse(t)).open(url);
  await page.fill("#key", "oar");
  for (const [at, message] of ["Hi", "<img src=x>"].entries()) {
    await page.fill("#message", message);
    await page.keyboard.press("Enter");
    await page.locator(".answer").nth(at).waitFor({ state: "attached" });
    await page.locator("#send", { hasText: "Send" }).waitFor();
  }
  assert.equal(await page.textContent(".answer"), nativeReply(folder).text);
  assert.deepEqual(await page.locator(".user").allTextContents(), ["Hi", "<img src=x>"]);
  assert.match(await page.textContent("#notice"), /cut/);
  await page.locator("#figures", { hasText: "0 running" }).waitFor();
  assert.equal(await page.locator("#blocks div").count(), 3);
  await look(page, "server");
});

test("the small page", async (t) => {
  assert.ok(readFileSync(join(ROOT, "examples/web/hello.html"), "utf8").trimEnd().split("\n").length <= 20);
  const { open } = await browse(t);
  const passForReal = () =>
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
  for (const [device, prepare] of [["the CPU"], ["WebGPU", passForReal]]) {
    const page = await open("/hello.html", prepare);
    assert.match(
      await page.locator("output", { hasText: "learnt" }).textContent(),
      new RegExp(`y = 3.00 x \\+ 2.00, learnt on ${device}`),
    );
    await look(page, "hello");
  }
});

test("the chat page", async (t) => {
  const folder = writeModel({ inner: 4096 });
  const { open, server } = await browse(t, { folders: { "/tiny/": folder } });
  const page = await open("/chat.html?device=gpu&model=/tiny");
  await pressOn(page, "load");
  await untilStatus(page, /Running on WebGPU/);
  const downloaded = server.weightBytes;
  async function ask(text) {
    await page.keyboard.type(text);
    await page.keyboard.press("Enter");
    await page.waitForFunction(
      () => document.querySelector("#log .assistant:last-child")?.textContent.length > 8,
    );
    await pressOn(page, "send");
    await page.locator("#send", { hasText: "Send" }).waitFor();
    return page.locator("#log p").allTextContents();
  }
  assert.ok((await ask("Hi"))[1].startsWith(nativeReply(folder).text.slice(0, 4)));
  assert.ok(Number(await page.textContent("#speed")) > 0);
  assert.equal(await page.getAttribute("#layers li:nth-child(3)", "title"), "model.layers.0: 100% resident");

  await pressOn(page, "budget", "Home");
  await untilStatus(page, /Running on/);
  assert.deepEqual([await page.textContent("#budget-text"), server.weightBytes], ["64 MiB", downloaded]);
  await page.focus("#question");
  assert.equal((await ask("<img src=x onerror=alert(1)>"))[2], "<img src=x onerror=alert(1)>");
  assert.equal(await page.locator("#log img").count(), 0);
  await look(page, "chat");
  await pressOn(page, "forget");
  await untilStatus(page, /deleted/);

  server.faults = { isDown: true };
  await pressOn(page, "load");
  await untilStatus(page, /cannot fetch/);
});

test("the training page", async (t) => {
  const steps = IS_FULL ? 510 : 50;
  const page = await (await browse(t)).open(`/train.html?device=gpu&steps=${steps}&batch=16`);
  await untilStatus(page, /Running on WebGPU/);
  await page.evaluate(() => {
    globalThis.steps = [];
    const record = () =>
      steps.push({
        loss: Number(document.querySelector("#loss").textContent),
        buffers: seen.live.size,
        bytes: seen.bytes,
      });
    new MutationObserver(record).observe(document.querySelector("#step"), { childList: true });
  });
  await pressOn(page, "toggle");
  await page.waitForFunction(
    (count) => steps.length === count || document.querySelector("#status.failed"),
    steps,
  );
  const records = await page.evaluate(() => steps);
  const mean = (part) => part.reduce((sum, it) => sum + it.loss, 0) / part.length;
  t.diagnostic(
    `loss ${mean(records.slice(0, 5))} to ${mean(records.slice(-10))}; at step 10 ${JSON.stringify(records[9])}, at the end ${JSON.stringify(records.at(-1))}`,
  );
  assert.ok(mean(records.slice(-10)) < mean(records.slice(0, 5)) / 2);
  assert.deepEqual(new Set(records.slice(20).map((it) => `${it.buffers} ${it.bytes}`)).size, 1);
  await look(page, "train");

  const [download] = await Promise.all([page.waitForEvent("download"), pressOn(page, "save")]);
  const file = join(temporaryFolder(), download.suggestedFilename());
  await download.saveAs(file);
  const printed = native(
    "examples/fashion_mnist",
    "--device",
    "cpu",
    "--data",
    "/usr/share/datasets/fashion-mnist",
    "--evaluate",
    file,
  );
  t.diagnostic(`natively: ${printed}`);
  assert.ok(Number(/([\d.]+)%/.exec(printed)[1]) > (IS_FULL ? 82 : 55));

  const predictions = await page.textContent("#predictions");
  await page.reload();
  await untilStatus(page, /Running on/);
  assert.notEqual(await page.textContent("#predictions"), predictions);
  await page.setInputFiles("#file", file);
  await untilStatus(page, /Loaded/);
  assert.equal(await page.textContent("#predictions"), predictions);
});

test("the check page", async (t) => {
  const { context, open, server } = await browse(t);
  await context.grantPermissions(["clipboard-read", "clipboard-write"], { origin: server.url });
  const page = await open(IS_FULL ? "/check.html" : "/check.html?only=driver");
  await pressOn(page, "run");
  await untilStatus(page, /All checks passed/).catch(async (error) =>
    assert.fail(`${error}\n${await page.textContent("#log")}`),
  );
  await pressOn(page, "copy");
  await untilStatus(page, /copied/);
  assert.match(
    await page.evaluate(() => navigator.clipboard.readText()),
    /Chrome.*webgpu.*\d\d passed, 0 failed/s,
  );
  await look(page, "check");

  const without = await (await browse(t, { webGpu: false })).open("/check.html");
  await without.click("#run");
  await untilStatus(without, /no GPU adapter/);
});

test("one Rust program trains natively and in a page", async (t) => {
  const [unbroken, moved] = ["a", "b"].map((it) => join(temporaryFolder(), it));
  const run = (file) => native("examples/portable", file, "gpu");
  const losses = (text) => [...text.matchAll(/loss (\S+)/g)].map((it) => Number(it[1]));
  const wanted = losses(run(unbroken) + run(unbroken) + run(unbroken));

  const first = run(moved);
  const page = await (await browse(t)).open("/portable.html?device=gpu");
  await page.setInputFiles("#file", moved);
  await untilStatus(page, /Done/);
  const second = await page.textContent("#log");
  const [download] = await Promise.all([page.waitForEvent("download"), page.click("#save")]);
  await download.saveAs(moved);
  const got = losses(first + second + run(moved));

  assert.match(second, /step 11: .*step 20: .*paged in [\d.]+MiB/s);
  assert.ok(got.length === 30 && got[29] < got[0] / 2, `${got}`);
  assert.ok(
    got.every((it, step) => Math.abs(it - wanted[step]) < 1e-4),
    `${got}, not ${wanted}`,
  );
  await look(page, "portable");
});
