// Mixed-precision training.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { Optimizer } from "./optim.js";
import { Resource } from "./resource.js";
import type { Wasm } from "./runtime.js";
import { checkSynchronous, recording } from "./scope.js";
import { checkTensor, Tensor } from "./tensor.js";

const DTYPES = ["f32", "f16", "bf16"];

/**
 * Calls `work` so that matrix products and convolutions take their f32 operands as `dtype`, and give
 * that. Losses and softmax give f32, and parameters and their gradients stay f32.
 */
export function autocast<T>(dtype: "f16" | "bf16" | "f32", work: () => T, device?: Device): T {
  check.oneOf("autocast: dtype", dtype, DTYPES);
  checkSynchronous("autocast", work);
  let outcome: () => T = work;
  // An exception must not unwind through wasm.
  deviceOr("autocast: device", device).wasm.autocast(DTYPES.indexOf(dtype), () => {
    try {
      const result = work();
      outcome = () => result;
    } catch (error) {
      outcome = () => {
        throw error;
      };
    }
  });
  return outcome();
}

type AnyOptimizer = Pick<Optimizer<never>, "parameters" | "step">;

function checkOptimizer(name: string, value: unknown): Optimizer {
  return value instanceof Optimizer ? value : check.refuse(`${name}: its argument`, "an optimizer", value);
}

/** Rust's scaler. It holds no tensor, so it can be left to the garbage collector. */
class Scaler extends Resource {
  constructor(wasm: Wasm) {
    super({ wasm, handle: wasm.newScaler() });
  }

  get [Symbol.toStringTag](): string {
    return "GradScaler";
  }
}

/**
 * Keeps small gradients within the range of f16, for one optimizer. After an overflow it skips the step
 * and halves its factor, and after 2,000 good steps it doubles that.
 */
export class GradScaler {
  /** What the next loss is multiplied by. */
  factor = 65536;
  #scaler: Scaler | undefined;
  /** What the last loss was multiplied by. */
  #lastFactor = this.factor;

  /** Only a loss or an optimizer tells which wasm module it belongs in. */
  #handleIn(wasm: Wasm): number {
    if (this.#scaler?.wasm !== wasm) this.#scaler = new Scaler(wasm);
    return this.#scaler.handle;
  }

  /** The loss to call `backward` on. */
  scale(loss: Tensor): Tensor {
    const { wasm, handle, device } = checkTensor("scale: the loss", loss);
    const factor = check.number("GradScaler: factor", this.factor);
    this.#lastFactor = factor;
    return Tensor.adopt(wasm.scaleLoss(this.#handleIn(wasm), factor, handle, recording.isOn), device);
  }

  /** Gives the gradients their true size before the step does, so that they can be clipped. */
  unscale(optimizer: AnyOptimizer): void {
    const { wasm, handle } = checkOptimizer("unscale", optimizer);
    wasm.unscale(this.#handleIn(wasm), handle);
  }

  /** Takes a step if all gradients are finite, and says whether they were. */
  async step(optimizer: AnyOptimizer): Promise<boolean> {
    const { wasm, handle } = checkOptimizer("step", optimizer);
    const [isTaken, factor] = await wasm.takeScaledStep(this.#handleIn(wasm), handle);
    // One that the user has set since is for the next loss.
    if (this.factor === this.#lastFactor) this.factor = factor;
    return isTaken;
  }
}
