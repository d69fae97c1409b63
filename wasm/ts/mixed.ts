// Mixed-precision training.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import type { Optimizer } from "./optim.js";
import { checkSynchronous, tidy } from "./scope.js";
import { checkTensor, type Tensor } from "./tensor.js";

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

/**
 * Keeps small gradients within the range of f16, for one optimizer. After an overflow it skips the step
 * and halves its factor, and after 2,000 good steps it doubles that.
 */
export class GradScaler {
  factor = 65536;
  #goodSteps = 0;
  #gradients: "spent" | "scaled" | "unscaled" = "spent";

  /** The loss to call `backward` on. */
  scale(loss: Tensor): Tensor {
    this.#gradients = "scaled";
    return tidy(() => checkTensor("scale: the loss", loss).to("f32").mul(this.factor));
  }

  /** Gives the gradients their true size before the step does, so that they can be clipped. */
  unscale(optimizer: AnyOptimizer): void {
    if (this.#gradients !== "scaled")
      throw new CoracleError("invalid", "no loss was scaled since the last unscale or step");
    this.#gradients = "unscaled";
    tidy(() => {
      for (const it of optimizer.parameters()) it.setGrad(it.grad()?.div(this.factor));
    });
  }

  /** Takes a step if all gradients are finite, and says whether they were. */
  async step(optimizer: AnyOptimizer): Promise<boolean> {
    if (this.#gradients !== "unscaled") this.unscale(optimizer);
    this.#gradients = "spent";
    const flag = await tidy(() => {
      const flags = optimizer.parameters().flatMap((it) => it.grad()?.isfinite().all() ?? []);
      return flags.length === 0 || flags.reduce((all, it) => all.logicalAnd(it)).item();
    });
    if (flag) await optimizer.step();
    this.#goodSteps = flag ? (this.#goodSteps + 1) % 2000 : 0;
    if (this.#goodSteps === 0)
      this.factor = Math.min(Math.max(this.factor * (flag ? 2 : 0.5), 2 ** -126), 2 ** 127);
    return Boolean(flag);
  }
}
