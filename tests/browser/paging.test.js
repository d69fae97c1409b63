// Training under a budget, and the spill.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browse } from "./support/chromium.js";

/** Leaves the run alive, so that its spill is too. */
async function train(options) {
  const { init, nn, optim, randn } = await import("/coracle/index.js");
  const device = await init(options);
  const overhead = device.stats().allocated;
  const layers = [0, 1, 2, 3].flatMap(() => [new nn.Linear(384, 384), (x) => x.tanh()]);
  const model = new nn.Sequential(...layers);
  const optimizer = new optim.AdamW(model.parameters());
  const x = randn([256, 384]);
  const losses = [];
  while (losses.length < 4) {
    device.releaseMemory();
    await device.resetPeaks();
    losses.push(await optimizer.minimize(() => model.forward(x).mseLoss(x.sin())));
  }
  globalThis.run = [model, optimizer, x, device];
  return { losses, overhead, stats: device.stats(), watched: seen.peak };
}

async function spillFolders() {
  const names = await Array.fromAsync((await navigator.storage.getDirectory()).keys());
  return names.filter((name) => name.startsWith("coracle-spill"));
}

/** Gives how often opening the device turned to the storage, and the bytes that then spilled. */
async function spillOnNewDevice() {
  const { Device, randn } = await import("/coracle/index.js");
  const { getDirectory } = StorageManager.prototype;
  let uses = 0;
  navigator.storage.getDirectory = () => {
    uses++;
    return getDirectory.call(navigator.storage);
  };
  const device = await Device.open({ device: "cpu", hostMemory: "1MiB" });
  globalThis.kept = randn([1024], { device });
  await kept.eval();
  const usesBefore = uses;
  await device.evictIdle();
  return [usesBefore, device.stats().spill.inUse];
}

function assertClose(got, want) {
  assert.ok(
    want[3] < want[0] && got.every((it, at) => Math.abs(it - want[at]) <= 1e-5 * it),
    `${got}, ${want}`,
  );
}

test("a run at a quarter of its memory gives the unpaged losses", async (t) => {
  const { open } = await browse(t);
  const whole = await (await open()).evaluate(train, { device: "gpu" });
  assert.equal(whole.stats.pagedOut, 0);
  const gpuMemory = Math.floor((whole.stats.peak - whole.overhead) / 4);
  const paged = await (await open()).evaluate(train, { device: "gpu", gpuMemory });
  assertClose(paged.losses, whole.losses);
  assert.ok(paged.stats.host.peak > gpuMemory && paged.watched <= gpuMemory, JSON.stringify(paged));
});

test("the spill holds what wasm memory may not, and leaves nothing behind", async (t) => {
  const { open } = await browse(t);
  const [page, other] = [await open(), await open()];
  const want = (await other.evaluate(train, { device: "cpu" })).losses;
  for (const options of [
    { device: "cpu", hostMemory: "5MiB" },
    { device: "gpu", gpuMemory: "6MiB", hostMemory: "2MiB" },
  ]) {
    const { losses, stats } = await page.evaluate(train, options);
    assertClose(losses, want);
    assert.ok(stats.spill.inUse > 2 ** 20 && stats.host.peak <= 2 ** 21, JSON.stringify(stats));
  }
  // The folders of a tab that is alive stay.
  const folders = await other.evaluate(spillFolders);
  const left = async () => (await other.evaluate(spillFolders)).filter((it) => folders.includes(it));
  assert.deepEqual(await other.evaluate(spillOnNewDevice), [0, 4096]);
  assert.ok((await left()).length >= 1);
  assert.ok(Number.isFinite(await page.evaluate(() => run[0].parameters()[0].sum().item())));
  await page.close();
  for (let tries = 0; (await left()).length > 0; tries++) {
    assert.ok(tries < 100, "the folders of a closed tab are still there");
    await other.waitForTimeout(100);
    await other.evaluate(spillOnNewDevice);
  }
});

test("weights are read ahead from a blob, each once", async (t) => {
  const { open } = await browse(t);
  const { mostAtOnce, read, size, total } = await (await open()).evaluate(async () => {
    const { Device, full, loadSafetensors, saveSafetensors } = await import("/coracle/index.js");
    const device = await Device.open({ device: "gpu", gpuMemory: "4MiB" });
    const weights = Array.from({ length: 8 }, (_, at) => [`w${at}`, full([512, 512], 1 / 512, { device })]);
    const blob = new Blob([await saveSafetensors(Object.fromEntries(weights))]);
    const { tensors } = await loadSafetensors(blob, { device });
    let [pending, mostAtOnce, read] = [0, 0, 0];
    const { arrayBuffer } = Blob.prototype;
    Blob.prototype.arrayBuffer = function () {
      [mostAtOnce, read] = [Math.max(mostAtOnce, ++pending), read + this.size];
      return arrayBuffer.call(this).finally(() => pending--);
    };
    const x = Object.values(tensors).reduce((x, weight) => x.matmul(weight), full([1, 512], 1, { device }));
    const total = await x.sum().item();
    return { mostAtOnce, read, size: 8 * 2 ** 20, total };
  });
  assert.deepEqual([total, read], [512, size]);
  assert.ok(mostAtOnce >= 8, `${mostAtOnce} reads at once`);
});
