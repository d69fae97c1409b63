// Branches and loops that stay on the device.

import * as check from "../check.js";
import { handleOn, wasmOf } from "../extras.js";
import { recording } from "../scope.js";
import { checkTensor, type Tensor } from "../tensor.js";
import { type Tensors, Tracer } from "./tracer.js";

/**
 * What `then` gives if the only element of `predicate` is not zero, and else what `otherwise` gives.
 *
 * The device computes both and selects, so nothing is read back. The branch that is not taken has no
 * effect: its NaN reaches no result and no gradient, and its buffers stay as they were.
 */
export function cond<Result extends Tensors>(
  predicate: Tensor,
  then: () => Result,
  otherwise: () => Result,
): Result {
  const { device, handle } = checkTensor("cond: predicate", predicate);
  const tracer = new Tracer();
  const branch = (work: () => Result) => tracer.wrap("cond", device, work);
  try {
    return tracer.adopt(
      wasmOf("cond", device).cond(handle, branch(then), branch(otherwise), recording.isOn),
      device,
    ) as Result;
  } catch (error) {
    throw tracer.cause(error);
  }
}

/**
 * Applies `body` so many times, each time to what it gave before. It is called once, and may hold any op
 * and use any layer. Gradients flow to the inputs, and to whatever it uses.
 */
export function forLoop(count: number, body: (input: Tensor) => Tensor, input: Tensor): Tensor;
export function forLoop<Inputs extends Tensor[]>(
  count: number,
  body: (...inputs: Inputs) => readonly Tensor[],
  inputs: readonly [...Inputs],
): Inputs;
export function forLoop(count: number, body: (...inputs: Tensor[]) => Tensors, inputs: Tensors): Tensors {
  const list = [inputs].flat();
  const { device } = checkTensor("forLoop: each input", list[0]);
  const handles = Uint32Array.from(list, (it) => handleOn("forLoop: each input", device, it));
  const tracer = new Tracer();
  try {
    const traced = tracer.wrap("forLoop", device, body);
    return tracer.adopt(
      wasmOf("forLoop", device).forLoop(
        check.limit("forLoop: count", count),
        traced,
        handles,
        recording.isOn,
      ),
      device,
    );
  } catch (error) {
    throw tracer.cause(error);
  }
}
