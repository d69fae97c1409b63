// Drives headless Chromium.

import assert from "node:assert/strict";
import { after } from "node:test";
import { chromium } from "playwright-core";
import { IS_FULL, temporaryFolder } from "./machine.js";
import { serve } from "./server.js";

/** Runs before any script of a page, and watches memory from outside the library. */
function watch() {
  const seen = { live: new Map(), bytes: 0, peak: 0, devices: [], memories: [] };
  globalThis.seen = seen;
  const instantiate = WebAssembly.instantiateStreaming;
  WebAssembly.instantiateStreaming = async (...values) => {
    const result = await instantiate(...values);
    seen.memories.push(result.instance.exports.memory);
    return result;
  };
  if (!globalThis.GPUDevice) return;
  const [create, destroy] = [GPUDevice.prototype.createBuffer, GPUBuffer.prototype.destroy];
  GPUDevice.prototype.createBuffer = function (descriptor) {
    const buffer = create.call(this, descriptor);
    if (!seen.devices.includes(this)) seen.devices.push(this);
    seen.live.set(buffer, descriptor.size);
    seen.bytes += descriptor.size;
    seen.peak = Math.max(seen.peak, seen.bytes);
    return buffer;
  };
  GPUBuffer.prototype.destroy = function () {
    seen.bytes -= seen.live.get(this) ?? 0;
    seen.live.delete(this);
    destroy.call(this);
  };
}

/** Run in a page, it makes `init` take the software adapter for a real GPU. */
export function passForReal() {
  Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
}

async function launch(webGpu) {
  const { VK_ICD_FILENAMES: _files, VK_DRIVER_FILES: _drivers, ...env } = process.env;
  // A private window would keep its files and blobs in memory.
  const context = await chromium.launchPersistentContext(temporaryFolder(), {
    executablePath: process.env.CORACLE_CHROMIUM ?? "/usr/bin/chromium",
    args: ["--disable-quic", "--js-flags=--expose-gc", ...(webGpu ? ["--enable-unsafe-webgpu"] : [])],
    env,
  });
  context.setDefaultTimeout(IS_FULL ? 900_000 : 120_000);
  await context.addInitScript(watch);
  return context;
}

// The tests of a file share a browser, which is slow to start. The servers stay until the end, so that
// no test gets the port, and with it the storage, of another.
const [browsers, servers] = [new Map(), []];
after(async () => {
  for (const server of servers) server.close();
  for (const browser of browsers.values()) await (await browser).close();
});

/** A site of the test's own, and a way to open its pages, which end with the test. */
export async function browse(t, { folders, webGpu = true } = {}) {
  const server = await serve(folders);
  servers.push(server);
  if (!browsers.has(webGpu)) browsers.set(webGpu, launch(webGpu));
  const context = await browsers.get(webGpu);
  const [pages, errors, warnings] = [[], [], []];
  t.after(async () => {
    await Promise.all(pages.map((page) => page.close()));
    assert.deepEqual(errors, []);
  });
  /** `prepare` runs before the page's own scripts. */
  async function open(path = "/blank", prepare = undefined) {
    const page = await context.newPage();
    pages.push(page);
    page.on("pageerror", (error) => errors.push(error.message));
    page.on("console", (message) => message.type() === "warning" && warnings.push(message.text()));
    if (prepare) await page.addInitScript(prepare);
    await page.goto(new URL(path, server.url).href);
    return page;
  }
  return { server, context, open, warnings };
}
