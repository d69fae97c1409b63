import * as check from "../check.js";
import { checkTensor, handlesOn, Tensor } from "../tensor.js";

/** A tensor whose value can be replaced. Ops see its present value, and `tidy` leaves it alone. */
export abstract class Cell extends Tensor {
  /** Replaces its value, and keeps its shape and dtype. */
  set(value: Tensor): void {
    handlesOn("set", this.device, [checkTensor("set: value", value)]);
    this.wasm.setCell(this.handle, value.handle);
  }
}

/** A tensor that is trained. Use one in two places to tie them. */
export class Parameter extends Cell {
  /** It borrows its first value. */
  constructor(value: Tensor) {
    const { wasm, handle, device } = checkTensor("Parameter: value", value);
    super({ wasm, handle: wasm.newParameter(handle) }, device);
  }

  /** With `false` it is frozen: it gets no gradient, no optimizer state and no update. */
  setRequiresGrad(requiresGrad: boolean): void {
    this.wasm.setRequiresGrad(this.handle, check.flag("setRequiresGrad: its argument", requiresGrad));
  }
}

/** A tensor that is saved with a module but not trained, such as a running mean. */
export class Buffer extends Cell {
  /** It borrows its first value. */
  constructor(value: Tensor) {
    const { wasm, handle, device } = checkTensor("Buffer: value", value);
    super({ wasm, handle: wasm.newBuffer(handle) }, device);
  }
}
