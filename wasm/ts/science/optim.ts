// All optimizers. The defaults are PyTorch's.

import * as check from "../check.js";
import { OnDevice } from "../extras.js";
import { Tracer } from "../graphs/tracer.js";
import { Parameter } from "../nn/cells.js";
import { Optimizer, type Schedule } from "../optim.js";
import type { Wasm } from "../runtime.js";
import { keep } from "../scope.js";
import { handlesOn, type Tensor } from "../tensor.js";
import { scienceOf } from "./runtime.js";
import { differentiable } from "./transforms.js";

export * from "../optim.js";

/** The options over their defaults. Each must have its default's type. */
function settings<Options extends object>(name: string, usual: Options, options: Partial<Options>): Options {
  check.options(name, options, Object.keys(usual));
  const all = Object.entries(usual).map(([key, value]) => {
    const given = options[key as keyof Options] ?? value;
    return [key, (typeof value === "number" ? check.number : check.flag)(`${name}: ${key}`, given)];
  });
  return Object.fromEntries(all);
}

const RMSPROP = { lr: 0.01, alpha: 0.99, eps: 1e-8, weightDecay: 0, momentum: 0, centered: false };
const ADAGRAD = { lr: 0.01, lrDecay: 0, weightDecay: 0, initialAccumulatorValue: 0, eps: 1e-10 };
const MUON = { lr: 1e-3, weightDecay: 0.1, momentum: 0.95, nesterov: true, nsSteps: 5, matchRmsAdamw: false };
const QUASI_NEWTON = {
  lr: 1,
  maxIter: 20,
  maxEval: -1,
  toleranceGrad: 1e-7,
  toleranceChange: 1e-9,
  historySize: 100,
  strongWolfe: false,
};

export type RMSpropOptions = Partial<typeof RMSPROP>;
export type AdagradOptions = Partial<typeof ADAGRAD>;
export type MuonOptions = Partial<typeof MUON>;
/** `maxEval` is 1.25 times `maxIter` unless it is given. Most problems need `strongWolfe`, the line search. */
export type LBFGSOptions = Partial<typeof QUASI_NEWTON>;

/** Divides each gradient by the root of a running mean of its squares. */
export class RMSprop extends Optimizer<RMSpropOptions> {
  constructor(parameters: Iterable<Parameter>, options: RMSpropOptions & { schedule?: Schedule } = {}) {
    super(parameters, options, (wasm: Wasm, given: RMSpropOptions) => {
      const { lr, alpha, eps, weightDecay, momentum, centered } = settings("RMSprop", RMSPROP, given);
      return scienceOf("RMSprop", { wasm }).rmsPropRule(lr, alpha, eps, weightDecay, momentum, centered);
    });
  }
}

/** Divides each gradient by the root of the sum of all its squares so far. */
export class Adagrad extends Optimizer<AdagradOptions> {
  constructor(parameters: Iterable<Parameter>, options: AdagradOptions & { schedule?: Schedule } = {}) {
    super(parameters, options, (wasm: Wasm, given: AdagradOptions) => {
      const { lr, lrDecay, weightDecay, initialAccumulatorValue, eps } = settings("Adagrad", ADAGRAD, given);
      return scienceOf("Adagrad", { wasm }).adagradRule(
        lr,
        lrDecay,
        weightDecay,
        initialAccumulatorValue,
        eps,
      );
    });
  }
}

/** Steps along the nearest orthogonal matrix to the momentum. It is for the matrices of hidden layers. */
export class Muon extends Optimizer<MuonOptions> {
  constructor(parameters: Iterable<Parameter>, options: MuonOptions & { schedule?: Schedule } = {}) {
    super(parameters, options, (wasm: Wasm, given: MuonOptions) => {
      const { lr, weightDecay, momentum, nesterov, nsSteps, matchRmsAdamw } = settings("Muon", MUON, given);
      if (check.count("Muon: nsSteps", nsSteps) > 255) check.refuse("Muon: nsSteps", "at most 255", nsSteps);
      return scienceOf("Muon", { wasm }).muonRule(
        lr,
        weightDecay,
        momentum,
        nesterov,
        nsSteps,
        matchRmsAdamw,
      );
    });
  }
}

/** An optimizer for smooth losses that are the same at each call. It needs far fewer steps than Adam does there. */
export class LBFGS extends OnDevice {
  constructor(parameters: Iterable<Parameter>, options: LBFGSOptions = {}) {
    const list = [...parameters];
    const [first] = list;
    if (!first || !list.every((it) => it instanceof Parameter))
      check.refuse("LBFGS: the parameters", "nn.Parameters", list);
    const all = settings("LBFGS", QUASI_NEWTON, options);
    const counts = [all.maxIter, all.historySize, ...(options.maxEval === undefined ? [] : [all.maxEval])];
    const handle = scienceOf("LBFGS", first).newLbfgs(
      handlesOn("LBFGS", first.device, list),
      Float64Array.of(all.lr, all.toleranceGrad, all.toleranceChange),
      Uint32Array.from(counts, (it) => check.limit("LBFGS: each count", it)),
      all.strongWolfe,
    );
    super(first.device, handle);
    keep(this);
  }

  /** Iterates until it converges or reaches its limits, and gives the loss from before. It calls `computeLoss` often. */
  async minimize(computeLoss: () => Tensor): Promise<number> {
    const [tracer, lossOf] = [new Tracer(), differentiable("minimize", computeLoss)];
    const closure = tracer.wrap("minimize", this.device, () => {
      const loss = lossOf();
      loss.backward();
      return loss;
    });
    try {
      return await scienceOf("minimize", this.device).takeLbfgsStep(this.handle, closure);
    } catch (error) {
      throw tracer.cause(error);
    }
  }

  get [Symbol.toStringTag](): string {
    return "LBFGS";
  }
}
