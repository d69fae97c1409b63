// Runs each block of JS in the README and the manual, in a page of its own.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { hubModel, NEEDS_REFERENCE, temporaryFolder } from "./support/machine.js";
import { PAGES, RUNTIMES_PAGE, snippetsOf } from "./support/manual.js";
import { cases } from "./support/onnx.js";
import { writeModel } from "./support/tiny.js";

/** Gives a snippet what it takes for granted, and runs it. */
async function run(code) {
  const fromHere = globalThis.fetch;
  globalThis.fetch = (...given) => {
    const { url, method, headers, signal } = new Request(...given);
    return fromHere(url.replace("https://huggingface.co", location.origin), { method, headers, signal });
  };
  document.head.append(Object.assign(document.createElement("base"), { href: "/onnx/" }));
  Object.assign(globalThis, { output: document.body, onProgress() {}, signal: undefined });
  if (!/\b(init|loadModel)\(/.test(code)) {
    const all = await import("/coracle/graphs.js");
    await all.init({ device: "gpu" });
    const [model, x] = [new all.nn.Linear(784, 10), all.rand([4, 784])];
    const optimizer = new all.optim.SGD(model.parameters(), { lr: 0.1 });
    Object.assign(globalThis, all, { model, optimizer, x, images: x, labels: all.arange(4) });
  }
  const address = (_, entry = "index") => `from "${location.origin}/coracle/${entry}.js"`;
  const module = code.replace(/from "coracle(?:\/(\w+))?"/g, address);
  return (await import(URL.createObjectURL(new Blob([module], { type: "text/javascript" })))).default;
}

test("the manual's snippets", NEEDS_REFERENCE, async (t) => {
  const folders = {
    "/onnx/": temporaryFolder(),
    "/HuggingFaceTB/SmolLM2-135M-Instruct/resolve/main/": writeModel(),
    ...hubModel("sentence-transformers/all-MiniLM-L6-v2"),
  };
  cases("written", folders["/onnx/"]);
  const { open } = await browse(t, { folders });
  const snippets = PAGES.filter((it) => it !== RUNTIMES_PAGE).flatMap((name) =>
    snippetsOf(name).map((code) => [name, code]),
  );
  assert.ok(snippets.length > 5);
  for (const [name, code] of snippets) {
    await t.test(`${name}: ${code.split("\n")[0]}`, async () => {
      const page = await open();
      await page.evaluate(run, code);
      await page.close();
    });
  }
});

test("the manual's drawing shows the tensor's points", async (t) => {
  const drawing = snippetsOf("docs/browser.md").find((it) => it.includes("toGpuBuffer"));
  const readable = drawing.replace("usage: ", "usage: GPUTextureUsage.COPY_SRC | ");
  const count = `
    const pixels = gpu.createBuffer({ size: 256 * 1024, usage: GPUBufferUsage.COPY_DST | GPUBufferUsage.MAP_READ });
    const copy = gpu.createCommandEncoder();
    copy.copyTextureToBuffer({ texture: picture }, { buffer: pixels, bytesPerRow: 1024 }, [256, 256]);
    gpu.queue.submit([copy.finish()]);
    await pixels.mapAsync(GPUMapMode.READ);
    export default [new Uint32Array(pixels.getMappedRange()).filter(Boolean).length, device.stats().downloaded];`;
  const page = await (await browse(t)).open();
  const [lit, downloaded] = await page.evaluate(run, readable + count);
  // Of 1000 random points, about eight share a pixel with another.
  assert.ok(lit > 970 && lit <= 1000, `${lit} pixels are lit`);
  assert.equal(downloaded, 0);
});
