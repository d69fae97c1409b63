// The chat page of `coracle serve`.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { EventEmitter, once } from "node:events";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { ROOT } from "./support/machine.js";
import { look } from "./support/pages.js";
import { nativeReply, writeModel } from "./support/tiny.js";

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
    await page.locator("#send:enabled").waitFor();
  }
  assert.equal(await page.textContent(".answer"), nativeReply(folder).text);
  assert.deepEqual(await page.locator(".user").allTextContents(), ["Hi", "<img src=x>"]);
  assert.match(await page.textContent(".cut"), /cut at its limit/);
  await page.locator("#figures", { hasText: "0 running" }).waitFor();
  assert.equal(await page.locator("#blocks div").count(), 3);
  await look(page, "server", { hasIndex: false });
});

test("only Stop ends a reply on the page of the server, and the cut is marked", async (t) => {
  const { open, server } = await browse(t, {
    folders: { "/page/": join(ROOT, "native/src/cli/serve/page") },
  });
  // The test writes the reply itself, so that it is still open at each step.
  const chats = new EventEmitter();
  server.faults.intercept = (_, response, path) => {
    if (!path.endsWith("/chat/completions")) return;
    chats.emit("chat", response.writeHead(200, { "content-type": "text/event-stream" }));
  };
  const page = await open("/page/index.html");
  await page.fill("#message", "Hi");
  const [[response]] = await Promise.all([once(chats, "chat"), page.dblclick("#send")]);
  async function say(content) {
    response.write(`data: ${JSON.stringify({ choices: [{ delta: { content } }] })}\n\n`);
    await page.locator(".answer", { hasText: content }).waitFor();
  }
  await say("A small");
  await page.keyboard.type("And then?");
  await page.keyboard.press("Enter");
  await say(" boat");

  await Promise.all([once(response, "close"), page.click("#stop")]);
  await page.locator("#send:enabled").waitFor();
  const shown = await page.locator("#log p:not(:empty)").allTextContents();
  assert.deepEqual(shown, ["Hi", "A small boat", "You stopped the reply."]);
  assert.equal(await page.inputValue("#message"), "And then?");
  assert.equal(server.requests.filter((it) => it.method === "POST").length, 1);
});
