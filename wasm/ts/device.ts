import * as check from "./check.js";
import { CoracleError } from "./errors.js";
import { Resource } from "./resource.js";
import { type GpuWasm, type Loaders, runtime, type Wasm } from "./runtime.js";
import { findWebGpu, type WebGpu, type WebGpuType, withWebGpu } from "./webgpu.js";

export interface DeviceOptions {
  /**
   * `auto`, the default, takes the GPU if WebGPU offers a real one, and else the CPU. `gpu` takes a
   * software adapter too, and fails if there is none.
   */
  device?: "auto" | "gpu" | "cpu";
  /** The WebGPU to use in place of `navigator.gpu`, such as `create([])` of the `webgpu` package in Node. */
  gpu?: WebGpu;
  /** The most GPU memory to use, in bytes or like `"512MiB"`. What does not fit is paged. The default is 1 GiB. */
  gpuMemory?: number | string;
  /**
   * The most wasm memory for what left the GPU, by default 1 GiB, or for all tensors of the CPU device.
   * The rest spills to the origin private file system.
   */
  hostMemory?: number | string;
  /**
   * With `false`, a GPU keeps to its default kernels, and every run gives the same bits. Only a page that
   * imports `coracle/models` has the autotuner.
   */
  autotune?: boolean;
  /** The URL of the folder with the wasm files, if they are not beside the script. */
  wasmFolder?: string | URL;
}

/** What the pager keeps in one tier below the device, in bytes. */
export interface TierStats {
  budget: number;
  inUse: number;
  peak: number;
  written: number;
  read: number;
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
  /** The part of `uploaded` that a larger budget would have saved. */
  pagedIn: number;
  /** What was written back from the device to make room. */
  pagedOut: number;
  /** What left a GPU and is in wasm memory. */
  host: TierStats;
  spill: TierStats;
  /** How often a new GPU device took the place of one that was lost. */
  recoveries: number;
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
  "pagedIn",
  "pagedOut",
  "recoveries",
  "dispatches",
  "submits",
  "programsBuilt",
  "pipelinesBuilt",
  "buffersCreated",
];

const TIER_STATS: readonly (keyof TierStats)[] = ["budget", "inUse", "peak", "written", "read"];

/**
 * wasm memory ends at 4 GiB, and never shrinks.
 * @internal
 */
export const HOST_MEMORY = 2 ** 30;

/** @internal */
export const DEVICE_OPTIONS = ["device", "gpu", "gpuMemory", "hostMemory", "autotune", "wasmFolder"];

const PRECISIONS = ["auto", "highest", "high", "medium"] as const;

/** So much is given back at once even by a loop. */
const LARGE = 64 << 20;

function checkSize(wasm: Wasm, name: string, value: unknown): number {
  if (typeof value === "number" && value >= 0) return value;
  const parsed = typeof value === "string" ? wasm.parseSize(value) : undefined;
  return parsed ?? check.refuse(name, 'a number of bytes, or a size such as "512MiB" or "4GB"', value);
}

function finite(bytes: number | undefined): number | undefined {
  return bytes === Infinity ? undefined : bytes;
}

/** A GPU or the CPU. */
export class Device extends Resource {
  readonly name: string;
  readonly backend: "webgpu" | "cpu";
  /** `software` is a WebGPU adapter that runs on the CPU. */
  readonly kind: "gpu" | "software" | "cpu";
  /** The amounts that disposing has freed before. */
  readonly #freedBefore = new Set<number>();
  #timeSlice: number | null = null;

  private constructor(wasm: Wasm, handle: number) {
    super({ wasm, handle });
    [this.name, this.backend, this.kind] = wasm.deviceInfo(handle) as [string, this["backend"], this["kind"]];
  }

  /** Opens a device with memory of its own. Unlike `init`, it does not make it the default. */
  static open(options: DeviceOptions = {}): Promise<Device> {
    return Device.openIn(runtime, options);
  }

  /**
   * `cpuMemory` is the CPU device's budget if the options give none.
   * @internal
   */
  static async openIn(modules: Loaders, options: DeviceOptions, cpuMemory?: number): Promise<Device> {
    check.options("Device.open", options, DEVICE_OPTIONS);
    const { device = "auto", wasmFolder } = options;
    check.oneOf("device", device, ["auto", "gpu", "cpu"]);
    const autotune = check.flag("autotune", options.autotune ?? true);
    const budgets = (wasm: Wasm) =>
      (["gpuMemory", "hostMemory"] as const).map((key) =>
        options[key] === undefined ? undefined : checkSize(wasm, key, options[key]),
      );
    const fallBack = (error: Error): undefined => {
      if (device === "gpu") throw error;
      console.warn(`coracle: running on the CPU, since ${error.message}`);
    };
    if (options.gpu !== undefined && typeof options.gpu?.requestAdapter !== "function")
      check.refuse("gpu", "a GPU object, like navigator.gpu", options.gpu);
    const webGpu = device !== "cpu" && (await findWebGpu(options.gpu, device === "gpu").catch(fallBack));
    if (webGpu) {
      const wasm = await modules.gpu(wasmFolder);
      const [gpuMemory, hostMemory] = budgets(wasm);
      const open = () => wasm.openGpu(gpuMemory, finite(hostMemory) ?? HOST_MEMORY, autotune);
      const handle = await withWebGpu(webGpu, open).catch(fallBack);
      if (handle !== undefined) return new Device(wasm, handle);
    }
    const wasm = await modules.cpu(wasmFolder);
    const [, hostMemory] = budgets(wasm);
    return new Device(wasm, wasm.openCpu(finite(hostMemory ?? cpuMemory)));
  }

  /**
   * The `GPUDevice` that it computes on, or `undefined` for the CPU. Draw with it, but do not destroy it.
   * If it is lost, another one takes its place.
   */
  get gpuDevice(): WebGpuType<"GPUDevice"> | undefined {
    if (this.backend === "cpu") return undefined;
    return (this.wasm as GpuWasm).gpuDevice(this.handle) as WebGpuType<"GPUDevice">;
  }

  stats(): Stats {
    const values = [...this.wasm.deviceStats(this.handle)];
    const take = (keys: readonly string[]) => Object.fromEntries(keys.map((key) => [key, values.shift()]));
    return { ...take(STATS), host: take(TIER_STATS), spill: take(TIER_STATS) } as unknown as Stats;
  }

  /** Starts the peaks of all tiers afresh, from what they hold now. */
  async resetPeaks(): Promise<void> {
    await this.wasm.resetPeaks(this.handle);
  }

  /** Changes the budget for the device's own memory, and evicts what no longer fits. */
  async setBudget(budget: number | string): Promise<void> {
    await this.wasm.setBudget(this.handle, checkSize(this.wasm, "setBudget: the budget", budget));
  }

  /** Takes every tensor that is not pinned off the device. They return when they are next used. */
  async evictIdle(): Promise<void> {
    await this.wasm.evictIdle(this.handle);
  }

  /** Restarts the generator behind random ops and initialisers. It is 0 at first. */
  manualSeed(seed: number): void {
    this.wasm.manualSeed(this.handle, BigInt(check.count("the seed", seed)));
  }

  /** The least precision of the products that are called from now on. At first it is `auto`, which follows the dtypes. */
  setMatmulPrecision(level: (typeof PRECISIONS)[number]): void {
    check.oneOf("the precision", level, PRECISIONS);
    this.wasm.setMatmulPrecision(this.handle, PRECISIONS.indexOf(level));
  }

  /**
   * Has later work go in slices of about so many milliseconds, between which the page is drawn. With
   * `null`, as at first, it goes as fast as it can.
   */
  setTimeSlice(milliseconds: number | null): void {
    if (milliseconds !== null && !(check.number("the time slice", milliseconds) >= 0))
      check.refuse("the time slice", "0 or more", milliseconds);
    this.#timeSlice = milliseconds;
    this.sliceByDefault(null);
  }

  /**
   * The time slice for as long as the user has set none.
   * @internal
   */
  sliceByDefault(fallback: number | null): void {
    const milliseconds = this.#timeSlice ?? fallback;
    this.wasm.setTimeSlice(this.handle, milliseconds === null ? null : Math.min(milliseconds * 1e3, 4e9));
  }

  /** Stops running work, and refuses more until `resume`. Its reads fail as `cancelled`, and no tensor is harmed. */
  cancel(): void {
    this.wasm.setCancelled(this.handle, true);
  }

  /** Accepts work again. */
  resume(): void {
    this.wasm.setCancelled(this.handle, false);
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
