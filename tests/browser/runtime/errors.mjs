// Prints the kind and the message of failures in Node, where WebGPU's classes are no globals.

import { CustomOp, Device, init, ones } from "coracle";
import { create } from "webgpu";

const seen = {};
async function note(name, work) {
  try {
    await work();
  } catch ({ kind, name: type, message }) {
    seen[name] = `${kind ?? type}: ${message}`;
  }
}

await note("none", () => init({ device: "gpu" }));
await note("wrong", () => init({ gpu: {} }));
await note("cpu", async () => ones([1], { device: await Device.open({ device: "cpu" }) }).toGpuBuffer());

// Node 20 has no navigator.
globalThis.navigator ??= {};
navigator.gpu = create([]);
const device = await init({ device: "gpu" });
const wgsl = "fn element(index: u32) -> f32 { return nothing; }";
const op = new CustomOp({ name: "bad", wgsl, inputs: [{ name: "x" }] });
await note("shader", () => op.apply(ones([2])).data());

const { createBuffer } = device.gpuDevice;
device.gpuDevice.createBuffer = (it) => createBuffer.call(device.gpuDevice, { ...it, usage: 0 });
await note("refused", () => ones([1 << 20]).cumsum(0).data());

const other = await Device.open({ device: "gpu" });
// A function whose body is `unreachable`, as the allocator's last resort is.
const TRAPS = [0, 97, 115, 109, 1, 0, 0, 0, 1, 4, 1, 96, 0, 0, 3, 2, 1, 0, 7, 5, 1, 1, 102, 0, 0, 10, 5, 1, 3, 0, 0, 11];
other.gpuDevice.createCommandEncoder = (await WebAssembly.instantiate(new Uint8Array(TRAPS))).instance.exports.f;
await note("trap", () => ones([1 << 20], { device: other }).cumsum(0).data());
console.log(JSON.stringify(seen));
delete navigator.gpu;
