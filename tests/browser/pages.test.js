// The example pages but for the chat, as a visitor uses them.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse, passForReal } from "./support/chromium.js";
import { IS_FULL, native, ROOT, temporaryFolder } from "./support/machine.js";
import { failureOn, look, pressOn, untilStatus } from "./support/pages.js";
import { writeModel } from "./support/tiny.js";

test("the index and each page lead to one another", async (t) => {
  const page = await (await browse(t)).open("/index.html");
  await look(page, "index", { hasIndex: false });
  const links = await page.locator(".links a").all();
  assert.equal(links.length, 5);
  for (const link of links) {
    await link.click();
    await page.getByRole("link", { name: "All examples" }).click();
    await page.waitForURL("**/index.html");
  }
});

test("each page says so when a file of its own is missing", async (t) => {
  const { open, server } = await browse(t);
  for (const [ending, message] of [
    [".wasm", /wasm file/],
    [".js", /script|module/],
  ]) {
    server.faults.intercept = (_, response, path) => {
      if (path.endsWith(ending)) response.writeHead(404).end();
    };
    const hello = await open("/hello.html");
    assert.match(await hello.locator("output", { hasText: "could not" }).textContent(), message);
    await look(hello, "hello-failed");
    for (const name of ["chat", "train", "check", "portable"]) {
      const page = await open(`/${name}.html`);
      if (await page.isVisible("#run")) await page.click("#run");
      assert.match(await failureOn(page), message, name);
    }
  }
});

test("a wrong file is named in plain words, until the next action", async (t) => {
  const { open } = await browse(t);
  const text = { name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("A coracle has one oar.") };
  const weights = join(writeModel(), "model.safetensors");
  async function refusalOf(page, file, name) {
    await page.locator("#open:enabled").waitFor();
    await page.setInputFiles("#file", file);
    const message = await page.locator("#status.failed", { hasText: name }).textContent();
    return message.replace(". Pick a file that this page saved.", "");
  }

  const train = await open("/train.html?device=cpu&steps=2&batch=2");
  assert.equal(await refusalOf(train, text, "notes"), "notes.txt is not a safetensors file");
  assert.equal(
    await refusalOf(train, weights, "model"),
    "model.safetensors holds the weights of another network",
  );
  await train.click("#toggle");
  await train.locator("#step", { hasText: "2" }).waitFor();
  assert.match(await train.textContent("#status"), /^Running on the CPU/);
  assert.equal(await train.locator("#status.failed").count(), 0);

  const portable = await open("/portable.html?device=cpu");
  assert.equal(await refusalOf(portable, text, "notes"), "notes.txt is not a checkpoint of this program");
  assert.equal(
    await refusalOf(portable, weights, "model"),
    "model.safetensors is not a checkpoint of this program",
  );
  await portable.click("#run");
  await untilStatus(portable, /Done/);
});

test("the small page", async (t) => {
  assert.ok(readFileSync(join(ROOT, "examples/web/hello.html"), "utf8").trimEnd().split("\n").length <= 20);
  const { open } = await browse(t);
  for (const [device, prepare] of [["the CPU"], ["WebGPU", passForReal]]) {
    const page = await open("/hello.html", prepare);
    assert.match(
      await page.locator("output", { hasText: "learnt" }).textContent(),
      new RegExp(`y = 3.00 x \\+ 2.00, learnt on ${device}`),
    );
    await look(page, "hello");
  }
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
});

test("the check page offers the CPU where there is no WebGPU", async (t) => {
  const { open } = await browse(t, { webGpu: false });
  const page = await open(IS_FULL ? "/check.html" : "/check.html?only=driver");
  assert.equal(await page.isVisible("#cpu"), false);
  await page.click("#run");
  assert.match(await failureOn(page), /no GPU adapter.*check the CPU/);
  assert.match(await page.textContent("#log"), /Chrome.*no GPU adapter/s);
  await pressOn(page, "cpu");
  await untilStatus(page, /All checks passed on the CPU/);
  assert.match(await page.textContent("#log"), /Chrome.*no GPU adapter.*[1-9]\d* passed, 0 failed/s);
  await look(page, "check-cpu");
});

test("the check page offers the CPU where the browser does not know WebGPU", async (t) => {
  const { context, open } = await browse(t, { webGpu: false });
  await context.route("**/check-worker.js", async (route) => {
    const script = await (await route.fetch()).text();
    await route.fulfill({
      contentType: "text/javascript",
      body: `delete WorkerNavigator.prototype.gpu;\n${script}`,
    });
  });
  const page = await open("/check.html");
  await page.click("#run");
  assert.match(await failureOn(page), /no GPU adapter.*check the CPU/);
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
