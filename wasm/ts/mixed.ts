// Mixed-precision training.

import * as check from "./check.js";
import { type Device, deviceOr } from "./device.js";
import type { Optimizer } from "./optim.js";
import { tidy } from "./scope.js";
import { checkTensor, type Tensor } from "./tensor.js";

const DTYPES = ["f32", "f16", "bf16"];

/**
 * Calls `work` so that matrix products and convolutions take their f32 operands as `dtype`, and give
 * that. Losses and softmax give f32, and parameters and their gradients stay f32.
 */
export function autocast<T>(dtype: "f16" | "bf16" | "f32", work: () => T, device?: Device): T {
  check.oneOf("autocast: dtype", dtype, DTYPES);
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

/**
 * Keeps small gradients within the range of f16. After an overflow it skips the step and halves its
 * factor, and after 2,000 good steps it doubles that.
 */
export class GradScaler {
  factor = 65536;
  #goodSteps = 0;

  /** The loss to call `backward` on. */
  scale(loss: Tensor): Tensor {
    return tidy(() => checkTensor("scale: the loss", loss).to("f32").mul(this.factor));
  }

  /** Divides the gradients, takes a step if all are finite, and says whether they were. */
  async step(optimizer: Pick<Optimizer<never>, "parameters" | "step">): Promise<boolean> {
    const flag = tidy(() => {
      let all: Tensor | undefined;
      for (const parameter of optimizer.parameters()) {
        const grad = parameter.grad()?.div(this.factor);
        if (!grad) continue;
        parameter.setGrad(grad);
        const own = grad.isfinite().all();
        all = all?.logicalAnd(own) ?? own;
      }
      return all;
    });
    const areFinite = !flag || Boolean(await flag.item().finally(() => flag.dispose()));
    if (areFinite) await optimizer.step();
    this.#goodSteps = areFinite ? (this.#goodSteps + 1) % 2000 : 0;
    if (this.#goodSteps === 0) this.factor *= areFinite ? 2 : 0.5;
    return areFinite;
  }
}
