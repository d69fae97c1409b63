// Functions of functions. But for `gradcheck`, each calls its function once.

import * as check from "../check.js";
import type { Device } from "../device.js";
import { handleOn } from "../extras.js";
import { type Tensors, Tracer } from "../graphs/tracer.js";
import { checkSynchronous, recording } from "../scope.js";
import { checkTensor, Tensor } from "../tensor.js";
import { scienceOf } from "./runtime.js";

type Several = Tensor | readonly Tensor[];
type Work<Result = Tensor> = (...inputs: Tensor[]) => Result;

/**
 * For a function that is differentiated: it gives one tensor, and records its ops even within `noGrad`.
 * @internal
 */
export function differentiable(name: string, work: Work): Work {
  checkSynchronous(name, work);
  return (...inputs) => {
    const before = recording.isOn;
    recording.isOn = true;
    try {
      return checkTensor(`${name}: the function's result`, work(...inputs));
    } finally {
      recording.isOn = before;
    }
  };
}

function handles(name: string, tensors: Several, device: Device): Uint32Array {
  return Uint32Array.from([tensors].flat(), (it) => handleOn(`${name}: each input`, device, it));
}

function deviceOf(name: string, inputs: Several): Device {
  return checkTensor(`${name}: each input`, [inputs].flat()[0]).device;
}

function transform(
  name: string,
  work: Work<unknown>,
  inputs: Several,
  given: Several,
  tracer = new Tracer(),
): Tensor[] {
  const device = deviceOf(name, inputs);
  const [first, second] = [handles(name, inputs, device), handles(name, given, device)];
  try {
    const traced = tracer.wrap(name, device, work);
    const results = scienceOf(name, device).transform(name, traced, first, second, recording.isOn);
    return results.map((it) => Tensor.adopt(it, device));
  } catch (error) {
    throw tracer.cause(error);
  }
}

/** Applies a function of one example to each along the first dimension of the inputs, as one batched program. */
export function vmap<Result extends Tensors>(work: Work<Result>, inputs: Several): Result {
  const tracer = new Tracer();
  const results = transform("vmap", work, inputs, [], tracer);
  return (tracer.form === "list" ? results : results[0]) as Result;
}

/** The function's result, and how it changes as the inputs move along the tangents. */
export function jvp(work: Work, inputs: Several, tangents: Several): [result: Tensor, slope: Tensor] {
  return transform("jvp", differentiable("jvp", work), inputs, tangents) as [Tensor, Tensor];
}

/** The function's result, and each input's gradient of the sum of that times `weight`. */
export function vjp(work: Work, inputs: Several, weight: Tensor): [result: Tensor, grads: Tensor[]] {
  const given = checkTensor("vjp: weight", weight);
  const [result, ...grads] = transform("vjp", differentiable("vjp", work), inputs, given);
  return [result as Tensor, grads];
}

/** All derivatives. The shape is that of the result, and then that of `x`. */
export function jacobian(work: (x: Tensor) => Tensor, x: Tensor): Tensor {
  const input = checkTensor("jacobian: x", x);
  return transform("jacobian", differentiable("jacobian", work as Work), input, [])[0] as Tensor;
}

/** All second derivatives. The shape is that of the result, and then that of `x` twice. */
export function hessian(work: (x: Tensor) => Tensor, x: Tensor): Tensor {
  const input = checkTensor("hessian: x", x);
  return transform("hessian", differentiable("hessian", work as Work), input, [])[0] as Tensor;
}

/** For inputs that are all f64 the defaults are 1e-6, 1e-5 and 1e-3, and otherwise 1e-2, 1e-3 and 1e-2. */
export interface GradcheckOptions {
  /** How far each element is moved, both ways. */
  eps?: number;
  tolerances?: readonly [atol: number, rtol: number];
}

/** Compares every derivative with a central difference, and throws for the first that differs. Keep the inputs small. */
export async function gradcheck(work: Work, inputs: Several, options: GradcheckOptions = {}): Promise<void> {
  check.options("gradcheck", options, ["eps", "tolerances"]);
  const { eps, tolerances } = options;
  const step = eps === undefined ? eps : check.number("gradcheck: eps", eps);
  const limits = Float64Array.from(tolerances ? [0, 1] : [], (at) =>
    check.number("gradcheck: tolerances", tolerances?.[at]),
  );
  const [device, tracer] = [deviceOf("gradcheck", inputs), new Tracer()];
  try {
    const traced = tracer.wrap("gradcheck", device, differentiable("gradcheck", work));
    await scienceOf("gradcheck", device).gradcheck(
      traced,
      handles("gradcheck", inputs, device),
      step,
      limits,
    );
  } catch (error) {
    throw tracer.cause(error);
  }
}
