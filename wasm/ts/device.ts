import * as check from "./check.js";
import { CoracleError } from "./errors.js";
import { Resource } from "./resource.js";
import { runtime, type Wasm } from "./runtime.js";

export interface DeviceOptions {
  /**
   * `auto`, the default, takes the GPU if WebGPU offers a real one, and else the CPU. `gpu` takes a
   * software adapter too, and fails if there is none.
   */
  device?: "auto" | "gpu" | "cpu";
  /** The most GPU memory to use, in bytes or like `"512MiB"`. Weights that do not fit are paged. */
  gpuMemory?: number | string;
  /** The same for the CPU device, whose memory is wasm memory. */
  hostMemory?: number | string;
  /** The URL of the folder with the wasm files, if they are not beside the script. */
  wasmFolder?: string | URL;
}

/** Memory is in bytes, and counts are since the device was opened. */
export interface Stats {
  /** `Infinity` if there is none. */
  budget: number;
  /** What tensors hold. */
  inUse: number;
  /** All that is held, with what is kept for reuse and for transfers. */
  allocated: number;
  /** The most that was allocated at once. */
  peak: number;
  uploaded: number;
  downloaded: number;
  dispatches: number;
  submits: number;
  programsBuilt: number;
  pipelinesBuilt: number;
  buffersCreated: number;
}

const STATS: readonly (keyof Stats)[] = [
  "budget",
  "inUse",
  "allocated",
  "peak",
  "uploaded",
  "downloaded",
  "dispatches",
  "submits",
  "programsBuilt",
  "pipelinesBuilt",
  "buffersCreated",
];

/** @internal */
export const DEVICE_OPTIONS = ["device", "gpuMemory", "hostMemory", "wasmFolder"];

/** So much is given back at once even by a loop. */
const LARGE = 64 << 20;

interface WebGpu {
  requestAdapter(options: object): Promise<{ info?: { isFallbackAdapter?: boolean } } | null>;
}

/** Finds out before the wasm file is fetched, since that depends on the device. */
async function checkWebGpu(mayBeSoftware: boolean): Promise<void> {
  const webGpu = (globalThis.navigator as { gpu?: WebGpu } | undefined)?.gpu;
  const adapter = await webGpu?.requestAdapter({ powerPreference: "high-performance" });
  if (adapter && (mayBeSoftware || !adapter.info?.isFallbackAdapter)) return;
  const absence =
    globalThis.isSecureContext === false ? "WebGPU needs https or localhost" : "there is no WebGPU here";
  throw new CoracleError(
    "no-adapter",
    webGpu ? `WebGPU has ${adapter ? "only a software" : "no"} adapter here` : absence,
  );
}

/** A GPU or the CPU. */
export class Device extends Resource {
  readonly name: string;
  readonly backend: "webgpu" | "cpu";
  /** `software` is a WebGPU adapter that runs on the CPU. */
  readonly kind: "gpu" | "software" | "cpu";
  /** The amounts that disposing has freed before. */
  readonly #freedBefore = new Set<number>();

  private constructor(wasm: Wasm, handle: number) {
    super({ wasm, handle });
    [this.name, this.backend, this.kind] = wasm.deviceInfo(handle) as [string, this["backend"], this["kind"]];
  }

  /** Opens a device with memory of its own. Unlike `init`, it does not make it the default. */
  static async open(options: DeviceOptions = {}): Promise<Device> {
    check.options("Device.open", options, DEVICE_OPTIONS);
    const { device = "auto", wasmFolder } = options;
    check.oneOf("device", device, ["auto", "gpu", "cpu"]);
    const gpuMemory = check.bytes("gpuMemory", options.gpuMemory);
    const hostMemory = check.bytes("hostMemory", options.hostMemory);
    if (device !== "cpu") {
      try {
        await checkWebGpu(device === "gpu");
        const wasm = await runtime.gpu(wasmFolder);
        return new Device(wasm, await wasm.openGpu(gpuMemory));
      } catch (error) {
        if (device === "gpu" || (error as CoracleError).kind === "file") throw error;
        console.warn(`coracle: running on the CPU, since ${(error as Error).message}`);
      }
    }
    const wasm = await runtime.cpu(wasmFolder);
    return new Device(wasm, wasm.openCpu(hostMemory));
  }

  stats(): Stats {
    const values = this.wasm.deviceStats(this.handle);
    return Object.fromEntries(STATS.map((key, at) => [key, values[at]])) as unknown as Stats;
  }

  /** Restarts the generator behind random ops and initialisers. It is 0 at first. */
  manualSeed(seed: number): void {
    this.wasm.setRngState(this.handle, BigInt(check.count("the seed", seed)), 0n);
  }

  /** Waits until the work that was sent so far is done. */
  async synchronize(): Promise<void> {
    await this.wasm.synchronize(this.handle);
  }

  /** Gives back the memory that is kept for reuse. */
  releaseMemory(): void {
    this.wasm.releaseMemory(this.handle, Infinity);
  }

  /** Destroys the device. Reads that wait for it are rejected, and so is all later work. */
  override dispose(): void {
    if (!this.isDisposed) this.wasm.destroyDevice(this.handle);
    super.dispose();
  }

  /**
   * Gives back the memory that `dispose` frees. The same amount a second time is a sign of a loop,
   * which would only allocate it again, so that is kept for reuse.
   * @internal
   */
  freeing(dispose: () => void): void {
    if (this.isDisposed) {
      dispose();
      return;
    }
    const before = this.wasm.bytesInUse(this.handle);
    dispose();
    const freed = before - this.wasm.bytesInUse(this.handle);
    if (freed > 0 && (freed >= LARGE || !this.#freedBefore.has(freed))) {
      if (this.#freedBefore.size >= 1024) this.#freedBefore.clear();
      this.#freedBefore.add(freed);
      this.wasm.releaseMemory(this.handle, freed);
    }
  }

  get [Symbol.toStringTag](): string {
    return "Device";
  }

  override toString(): string {
    return this.kind === "cpu"
      ? "the CPU, with wasm SIMD"
      : `WebGPU (${this.kind === "gpu" ? this.name : "software adapter"})`;
  }
}

let current: Device | undefined;
let opening: Promise<Device> | undefined;

/**
 * Loads the runtime, and opens the device that tensors are made on by default. A later call with
 * no options gives the same device.
 */
export function init(options?: DeviceOptions): Promise<Device> {
  if (opening && !options && !current?.isDisposed) return opening;
  current = current?.isDisposed ? undefined : current;
  const before = current && Promise.resolve(current);
  opening = Device.open(options).then(
    (device) => {
      current = device;
      return device;
    },
    (error) => {
      opening = before;
      throw error;
    },
  );
  return opening;
}

/** @internal */
export function deviceOr(name: string, device: unknown): Device {
  if (device !== undefined) return device instanceof Device ? device : check.refuse(name, "a Device", device);
  if (!current) throw new CoracleError("invalid", "there is no default device yet; await init() first");
  return current;
}
