// Trains, draws on a result and generates text on the GPU, in any of Node, Deno and Bun.

import assert from "node:assert/strict";
import process from "node:process";
import { init, loadModel, nn, optim, randn, tensor } from "coracle/models";

// Only Deno has WebGPU of its own.
const options = { device: "gpu" };
if (!globalThis.navigator?.gpu) options.gpu = (await import("webgpu")).create([]);
const globals = () => ["Window", "navigator"].map((it) => Object.getOwnPropertyDescriptor(globalThis, it));
const before = globals();
const device = await init(options);
assert.deepEqual(globals(), before);

const [x, line] = [randn([256, 1]), new nn.Linear(1, 1)];
const [y, optimizer] = [x.mul(3).add(2), new optim.SGD(line.parameters(), { lr: 0.2 })];
for (let step = 0; step < 30; step++) await optimizer.minimize(() => line.forward(x).mseLoss(y));

const [gpu, loan] = [device.gpuDevice, await tensor([1, 2, 3]).mul(2).toGpuBuffer()];
const [MAP_READ, COPY_DST] = [1, 8];
const [copy, commands] = [gpu.createBuffer({ size: 12, usage: MAP_READ | COPY_DST }), gpu.createCommandEncoder()];
commands.copyBufferToBuffer(loan.buffer, 0, copy, 0, 12);
gpu.queue.submit([commands.finish()]);
loan.dispose();
await copy.mapAsync(MAP_READ);

const [model, tokens] = [await loadModel(process.argv[2], options), []];
for await (const { token } of model.generate("Hi", { maxTokens: 8 })) tokens.push(token);

console.log(
  JSON.stringify({
    devices: [device.backend, device.kind, model.device.backend],
    slope: (await line.weight.item()).toFixed(2),
    lent: [...new Float32Array(copy.getMappedRange())],
    tokens,
  }),
);
