// The tensor API, wherever it runs.

import assert from "node:assert/strict";
import { join } from "node:path";
import { test } from "node:test";
import { runAll } from "./page/checks.js";
import { browse } from "./support/chromium.js";
import { NEEDS_FULL, temporaryFolder } from "./support/machine.js";
import { writeWeights } from "./support/tiny.js";

async function runChecks(options) {
  const coracle = await import("/coracle/index.js");
  const device = await coracle.init(options);
  return [device.backend, await (await import("/tests/page/checks.js")).runAll(coracle, device)];
}

const wasmFiles = (server) => server.requests.map((it) => it.path).filter((path) => path.endsWith(".wasm"));

test("in Node, on the CPU", async (t) => {
  const warn = t.mock.method(console, "warn", () => {});
  const coracle = await import("../../wasm/pkg/index.js");
  assert.throws(() => coracle.zeros([1]), /await init/);
  await assert.rejects(coracle.init({ device: "gpu" }), { kind: "no-adapter" });
  assert.deepEqual(await runAll(coracle, await coracle.init()), []);
  assert.equal(await coracle.init(), await coracle.init());
  assert.match(warn.mock.calls[0].arguments[0], /running on the CPU, since there is no WebGPU/);
});

test("on WebGPU", async (t) => {
  const page = await (await browse(t)).open();
  assert.deepEqual(await page.evaluate(runChecks, { device: "gpu" }), ["webgpu", []]);
});

test("on WebGPU in a worker", async (t) => {
  const { open, server } = await browse(t);
  const script =
    `(${runChecks})({ device: "gpu" }).then(postMessage, (it) => postMessage(it.stack))`.replaceAll(
      'import("/',
      `import("${server.url}/`,
    );
  const result = await (await open()).evaluate((text) => {
    const worker = new Worker(URL.createObjectURL(new Blob([text], { type: "text/javascript" })), {
      type: "module",
    });
    return new Promise((resolve) => worker.addEventListener("message", ({ data }) => resolve(data)));
  }, script);
  assert.deepEqual(result, ["webgpu", []]);
});

test("without WebGPU it takes the CPU, says so, and fetches that module alone", async (t) => {
  const { open, server, warnings } = await browse(t, { webGpu: false });
  const page = await open();
  assert.deepEqual(await page.evaluate(runChecks), ["cpu", []]);
  assert.equal(await page.evaluate(() => crossOriginIsolated), false);
  assert.ok(warnings.some((it) => it.includes("running on the CPU")));
  assert.deepEqual(wasmFiles(server), ["/coracle/cpu.wasm"]);
});

test("with a real GPU it takes that, and the kernels for hardware", async (t) => {
  const { open, server } = await browse(t);
  const page = await open();
  const result = await page.evaluate(async () => {
    Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false });
    const { requestAdapter } = GPU.prototype;
    let requests = 0;
    navigator.gpu.requestAdapter = (options) => {
      requests++;
      return requestAdapter.call(navigator.gpu, options);
    };
    const { init, ones } = await import("/coracle/index.js");
    return [
      (await init()).kind,
      // One chooses the wasm file, and wgpu makes the other.
      requests,
      await ones([40, 40])
        .matmul(ones([40, 40]))
        .sum()
        .item(),
    ];
  });
  assert.deepEqual([result, wasmFiles(server)], [["gpu", 2, 64000], ["/coracle/gpu.wasm"]]);
});

test("buffers are destroyed by dispose, and else by the collector's finalizers", async (t) => {
  const page = await (await browse(t)).open();
  const result = await page.evaluate(async () => {
    const { init, randn } = await import("/coracle/index.js");
    const device = await init({ device: "gpu" });
    const [before, x] = [seen.bytes, randn([1024, 1024])];
    await x.eval();
    const held = seen.bytes - before;
    x.dispose();
    const left = seen.bytes - before;
    // It stays in reach until it is counted, since the collector may run at any time.
    globalThis.y = randn([1024, 1024]);
    await y.eval();
    const forgotten = device.stats().inUse;
    delete globalThis.y;
    for (let tries = 0; tries < 100 && device.stats().inUse > 0; tries++)
      await gc({ type: "major", execution: "async" });
    return [held, left, forgotten, device.stats().inUse];
  });
  assert.deepEqual(result, [2 ** 22, 0, 2 ** 22, 0]);
});

test("disposing of the device rejects the reads that wait for it, and a loss gives no wrong number", async (t) => {
  const page = await (await browse(t)).open();
  const outcomes = await page.evaluate(async () => {
    const { Device, full, loadSafetensors, randn, saveSafetensors } = await import("/coracle/index.js");
    const outcomes = {};
    for (const fromOutside of [true, false]) {
      // Each wait of a paged run gets its turn to be the one that is cut short.
      for (const [target, name] of [
        [GPUBuffer, "mapAsync"],
        [GPUQueue, "submit"],
        [GPUDevice, "popErrorScope"],
        [Blob, "arrayBuffer"],
      ]) {
        const device = await Device.open({ device: "gpu", gpuMemory: "8MiB" });
        const { tensors } = await loadSafetensors(
          await saveSafetensors({ w: full([1024, 1024], 1.5, { device }) }),
          { device },
        );
        const original = target.prototype[name];
        target.prototype[name] = function (...values) {
          target.prototype[name] = original;
          queueMicrotask(() => (fromOutside ? seen.devices.at(-1).destroy() : device.dispose()));
          return original.apply(this, values);
        };
        const result = full([2, 1024], 2.0, { device, dtype: "f32" }).linear(tensors.w);
        const reads = await Promise.allSettled([result.data(), result.data()]);
        reads.push(...(await Promise.allSettled([result.data()])));
        const told = reads.map(({ reason, value }) => reason?.kind ?? value.every((it) => it === 3072));
        if (fromOutside) told.push(await tensors.w.sum().item(), device.stats().recoveries);
        outcomes[`${fromOutside ? "lost" : "disposed"} at ${name}`] = told;
      }
    }
    return [outcomes, (await randn([3], { device: await Device.open({ device: "gpu" }) }).data()).length];
  });
  const [recovered, refused] = [[true, true, true, 1572864, 1], Array(3).fill("device")];
  assert.deepEqual(outcomes, [
    {
      // The result was computed by then, and the GPU had its only copy.
      "lost at mapAsync": ["lost", "lost", "lost", 1572864, 1],
      "lost at submit": recovered,
      "lost at popErrorScope": recovered,
      "lost at arrayBuffer": recovered,
      "disposed at mapAsync": refused,
      "disposed at submit": refused,
      "disposed at popErrorScope": refused,
      "disposed at arrayBuffer": refused,
    },
    3,
  ]);
});

test("a result larger than wasm memory leaves the module usable", NEEDS_FULL, async (t) => {
  const { open } = await browse(t);
  for (const device of ["cpu", "gpu"]) {
    const page = await open();
    const outcome = await page.evaluate(async (device) => {
      const { init, ones, zeros } = await import("/coracle/index.js");
      await init({ device });
      const huge = zeros([2 ** 30]).add(1);
      // Whether it fits depends on the room for the spill.
      const error = await huge.eval().catch((it) => it);
      return [error instanceof Error && error.name !== "CoracleError", await ones([3]).sum().item()];
    }, device);
    assert.deepEqual(outcome, [false, 3]);
    await page.close();
  }
});

test("a tensor at offset 2^32 + 16 of a file", async (t) => {
  const file = join(temporaryFolder(), "large.safetensors");
  writeWeights(file, [["far", [4], Float32Array.of(1.5, -2, 3, 4)]], 2 ** 32 + 16 - 4096);
  const page = await (await browse(t)).open();
  await page.setContent("<input type=file>");
  await page.setInputFiles("input", file);
  const results = await page.evaluate(async () => {
    const { Device, loadSafetensors } = await import("/coracle/index.js");
    const [picked] = document.querySelector("input").files;
    const results = [picked.size - 16];
    for (const device of ["gpu", "cpu"]) {
      const { far } = (await loadSafetensors(picked, { device: await Device.open({ device }) })).tensors;
      results.push(await far.toArray(), await far.mul(2).toArray());
    }
    return results;
  });
  const [plain, doubled] = [
    [1.5, -2, 3, 4],
    [3, -4, 6, 8],
  ];
  assert.deepEqual(results, [2 ** 32 + 16, plain, doubled, plain, doubled]);
});

test("images and canvases", async (t) => {
  const page = await (await browse(t)).open();
  const results = await page.evaluate(async () => {
    const { drawImage, fromImage, init, tensor, toImageData } = await import("/coracle/index.js");
    await init({ device: "gpu" });
    const canvas = document.createElement("canvas");
    await drawImage(
      tensor([
        [
          [1, 0, 0],
          [0, 0.2, 2],
        ],
      ]),
      canvas,
    );
    const image = Object.assign(new Image(50, 50), { src: canvas.toDataURL() });
    await image.decode();
    const sources = [
      canvas,
      image,
      await createImageBitmap(canvas),
      await toImageData(fromImage(canvas, { channels: 4 })),
    ];
    const refusal = await toImageData(tensor([[[1, 2]]])).catch((error) => error.kind);
    const grey = fromImage(canvas, { channels: 1 });
    return [
      await Promise.all(sources.map((it) => fromImage(it).toArray())),
      [...(await toImageData(grey)).data],
      refusal,
    ];
  });
  assert.deepEqual(results, [
    Array(4).fill([
      [
        [255, 0, 0],
        [0, 51, 255],
      ],
    ]),
    [76, 76, 76, 255, 59, 59, 59, 255],
    "invalid",
  ]);
});

test("an exception in the middle of wasm rejects all reads, and none hangs", async (t) => {
  const page = await (await browse(t)).open();
  const messages = await page.evaluate(async () => {
    const { init, randn } = await import("/coracle/index.js");
    await init({ device: "gpu" });
    GPUQueue.prototype.submit = () => {
      throw new Error("broken");
    };
    const read = () =>
      randn([3])
        .data()
        .catch((error) => error.message);
    return [...(await Promise.all([read(), read()])), await read()];
  });
  assert.deepEqual(messages, ["broken", "broken", "broken"]);
});

test("an exception at the start of a step rejects the reads too", async (t) => {
  const page = await (await browse(t)).open();
  const messages = await page.evaluate(async () => {
    const { init, nn, ones, optim } = await import("/coracle/index.js");
    await init({ device: "gpu" });
    const weight = new nn.Parameter(ones([3]));
    weight.sum().backward();
    const { pushErrorScope } = GPUDevice.prototype;
    GPUDevice.prototype.pushErrorScope = () => {
      GPUDevice.prototype.pushErrorScope = pushErrorScope;
      throw new Error("broken");
    };
    const step = new optim.SGD([weight], { lr: 1 }).step();
    const wasWithinCall = GPUDevice.prototype.pushErrorScope === pushErrorScope;
    const outcomes = await Promise.allSettled([step, weight.data()]);
    return [wasWithinCall, ...outcomes.map(({ reason }) => reason?.message)];
  });
  assert.deepEqual(messages, [true, "broken", "broken"]);
});

test("a panic is thrown with its message, and rejects all reads", async (t) => {
  const page = await (await browse(t)).open();
  const errors = await page.evaluate(async () => {
    const { init, ones } = await import("/coracle/index.js");
    const device = await init({ device: "gpu" });
    const x = ones([3]);
    const pending = x.data();
    // No public call panics. This one is past the checks of the TypeScript, with a handle that is not there.
    const panic = async () => device.wasm.tensorShape(123456);
    const outcomes = await Promise.allSettled([pending, panic(), x.data()]);
    return outcomes.map(({ reason }) => `${reason.name} ${reason.kind}: ${reason.message}`);
  });
  for (const error of errors)
    assert.match(error, /^CoracleError panic: .*handles.rs:\d+.*index out of bounds.*123456/s);
});

test("a tensor that is collected after a panic throws nothing", async (t) => {
  const page = await (await browse(t)).open();
  const uncaught = await page.evaluate(async () => {
    const { init, ones } = await import("/coracle/index.js");
    const { wasm } = await init({ device: "cpu" });
    const uncaught = [];
    addEventListener("error", ({ message }) => uncaught.push(message));
    globalThis.x = ones([3]);
    await (async () => wasm.tensorShape(123456))().catch(() => {});
    const { free } = wasm;
    let isFreed = false;
    wasm.free = (handle) => {
      isFreed = true;
      free(handle);
    };
    delete globalThis.x;
    while (!isFreed) await gc({ type: "major", execution: "async" });
    return uncaught;
  });
  assert.deepEqual(uncaught, []);
});
