// Drives headless Chromium.

import assert from "node:assert/strict";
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

/** A browser with a profile of its own and a server, which both end with the test. */
export async function browse(t, { folders, webGpu = true, ...settings } = {}) {
  const server = await serve(folders);
  const { VK_ICD_FILENAMES: _files, VK_DRIVER_FILES: _drivers, ...env } = process.env;
  const context = await chromium.launchPersistentContext(temporaryFolder(), {
    executablePath: process.env.CORACLE_CHROMIUM ?? "/usr/bin/chromium",
    args: ["--disable-quic", "--js-flags=--expose-gc", ...(webGpu ? ["--enable-unsafe-webgpu"] : [])],
    env,
    ...settings,
  });
  context.setDefaultTimeout(IS_FULL ? 900_000 : 120_000);
  await context.addInitScript(watch);
  const [errors, warnings] = [[], []];
  context.on("weberror", (error) => errors.push(error.error().message));
  context.on("console", (message) => message.type() === "warning" && warnings.push(message.text()));
  t.after(async () => {
    await context.close();
    server.close();
    assert.deepEqual(errors, []);
  });
  async function open(path = "/blank") {
    const page = await context.newPage();
    await page.goto(new URL(path, server.url).href);
    return page;
  }
  return { server, context, open, warnings };
}
