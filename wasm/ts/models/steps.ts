// Lets a signal end a step of a reply, even the first, which runs the whole prompt.

import type { Device } from "../device.js";

/** The CPU device never waits, so only between two time slices can anything abort a signal. */
const SLICE_MILLISECONDS = 100;

/** The steps that are running on one device, of all its models. */
export class Steps {
  static readonly #ofDevice = new WeakMap<Device, Steps>();
  #running = 0;
  #slicedPrompts = 0;

  private constructor(private readonly device: Device) {}

  static on(device: Device): Steps {
    const steps = Steps.#ofDevice.get(device) ?? new Steps(device);
    Steps.#ofDevice.set(device, steps);
    return steps;
  }

  /** The step's result, or `undefined` as soon as the signal is aborted. The step itself goes on. */
  take<Result>(step: () => Promise<Result>, signal: AbortSignal | undefined): Promise<Result | undefined> {
    return new Promise((resolve, reject) => {
      const stop = () => resolve(undefined);
      const work = step();
      this.#running++;
      signal?.addEventListener("abort", stop);
      const leave = () => {
        this.#running--;
        signal?.removeEventListener("abort", stop);
      };
      work.finally(leave).then(resolve, reject);
    });
  }

  /**
   * The same for the step that runs a prompt, which may take minutes. With `mayCancel`, which says that
   * the device has no other work than replies, the signal stops the step too.
   */
  takeFirst<Result>(
    step: () => Promise<Result>,
    signal: AbortSignal | undefined,
    mayCancel: boolean,
  ): Promise<Result | undefined> {
    if (!signal) return this.take(step, signal);
    const cancel = () => {
      // A device cancels whatever it is working on, which could be another reply.
      if (!mayCancel || this.#running > 1 || this.device.isDisposed) return;
      this.device.cancel();
      this.device.resume();
    };
    return this.take(async () => {
      this.#countSlicedPrompts(1);
      signal.addEventListener("abort", cancel);
      try {
        return await step();
      } finally {
        signal.removeEventListener("abort", cancel);
        this.#countSlicedPrompts(-1);
      }
    }, signal);
  }

  #countSlicedPrompts(change: 1 | -1): void {
    const { device } = this;
    this.#slicedPrompts += change;
    if (device.kind !== "cpu" || device.isDisposed) return;
    device.sliceByDefault(this.#slicedPrompts > 0 ? SLICE_MILLISECONDS : null);
  }
}
