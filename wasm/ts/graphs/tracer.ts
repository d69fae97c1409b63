import { refuse } from "../check.js";
import type { Device } from "../device.js";
import { handleOn } from "../extras.js";
import { checkSynchronous, tidy } from "../scope.js";
import { Tensor } from "../tensor.js";

/** What a traced function gives. */
export type Tensors = Tensor | readonly Tensor[] | undefined;

/**
 * Lets wasm call a user's function. An exception must not unwind through wasm, so it is kept here.
 * @internal
 */
export class Tracer {
  /** Whether the function gave a tensor, a list or nothing. */
  form: "tensor" | "list" | "nothing" | undefined;
  #failure: { error: unknown } | undefined;

  /** A function for wasm. Those of one tracer must give the same form. */
  wrap(
    name: string,
    on: Device,
    work: (...inputs: Tensor[]) => unknown,
  ): (handles: number[]) => Uint32Array | undefined {
    checkSynchronous(name, work);
    const trace = (handles: number[]) => {
      const result = work(...handles.map((handle) => Tensor.adopt(handle, on)));
      const form = result === undefined ? "nothing" : Array.isArray(result) ? "list" : "tensor";
      const results = [result === undefined ? [] : result]
        .flat()
        .map((it) => handleOn(`${name}: each result`, on, it));
      if (form !== (this.form ?? form))
        refuse(`${name}: each result`, `like the one before (${this.form})`, result);
      this.form = form;
      return Uint32Array.from(results, (handle) => on.wasm.copyHandle(handle));
    };
    return (handles) => {
      try {
        return tidy(() => trace(handles));
      } catch (error) {
        this.#failure ??= { error };
        return undefined;
      }
    };
  }

  /** What to throw for an error of wasm. */
  cause(error: unknown): unknown {
    const failure = this.#failure ?? { error };
    this.#failure = undefined;
    return failure.error;
  }

  adopt(handles: number[], device: Device): Tensors {
    const tensors = handles.map((handle) => Tensor.adopt(handle, device));
    return this.form === "list" ? tensors : tensors[0];
  }
}
