import { refuse } from "./check.js";
import { tidy } from "./scope.js";
import { checkTensor, handlesOn, type Tensor } from "./tensor.js";

/**
 * Calls `work` with the inputs, and keeps none of its intermediate results for the backward pass,
 * which computes them again. That trades time for memory, and changes no number.
 */
export function checkpoint<Inputs extends [Tensor, ...unknown[]], Result extends Tensor | readonly Tensor[]>(
  work: (...inputs: Inputs) => Result,
  ...inputs: Inputs
): Result {
  if (typeof work !== "function") refuse("checkpoint: its first argument", "a function", work);
  const { device } = checkTensor("checkpoint: the first input", inputs[0]);
  let outcome: { result: Result } | { error: unknown } = { error: undefined };
  // An exception must not unwind through wasm.
  device.wasm.checkpoint(() => {
    try {
      const result = tidy(() => work(...inputs));
      const tensors = [result].flat().map((it) => checkTensor("checkpoint: each result", it));
      outcome = { result };
      return handlesOn("checkpoint", device, tensors);
    } catch (error) {
      outcome = { error };
      return new Uint32Array();
    }
  });
  if ("error" in outcome) throw outcome.error;
  return (outcome as { result: Result }).result;
}
