import * as check from "./check.js";
import type { Device } from "./device.js";
import { CoracleError } from "./errors.js";
import { Parameter } from "./nn/cells.js";
import { Resource } from "./resource.js";
import type { Wasm } from "./runtime.js";
import { keep, tidy } from "./scope.js";
import { checkTensor, handlesOn, Tensor } from "./tensor.js";

/** A factor on the learning rate. It rises to 1 over `warmup` steps, and then falls along half a cosine. */
export interface Schedule {
  warmup?: number;
  /** After so many in all, the factor stays at `finalFactor`. Without them it does not fall. */
  steps?: number;
  /** 0 by default. */
  finalFactor?: number;
}

export interface SGDOptions {
  lr: number;
  momentum?: number;
  dampening?: number;
  nesterov?: boolean;
  weightDecay?: number;
}

/** The defaults are PyTorch's. */
export interface AdamOptions {
  lr?: number;
  betas?: readonly [number, number];
  eps?: number;
  weightDecay?: number;
}

/** Gives the handle of a rule. */
type MakeRule<Options> = (wasm: Wasm, options: Options) => number;

function group(name: string, parameters: Iterable<Parameter>, on?: Device): [Device, Uint32Array] {
  const list = [...parameters];
  for (const item of list)
    if (!(item instanceof Parameter)) check.refuse(`${name}: each parameter`, "an nn.Parameter", item);
  if (!list[0]) throw new CoracleError("invalid", `${name}: the list of parameters is empty`);
  return [list[0].device, handlesOn(name, on ?? list[0].device, list)];
}

function withRule<Result>(wasm: Wasm, rule: number, work: (rule: number) => Result): Result {
  try {
    return work(rule);
  } finally {
    wasm.free(rule);
  }
}

/** Updates parameters from their gradients. */
export abstract class Optimizer<Options = unknown> extends Resource {
  readonly device: Device;
  /** Makes the rule of a group, whose settings go over those of the first. */
  readonly #rule: (options: unknown) => number;
  readonly #parameters: Parameter[];

  protected constructor(
    parameters: Iterable<Parameter>,
    options: Options & { schedule?: Schedule },
    makeRule: unknown,
  ) {
    const list = [...parameters];
    const [device, handles] = group("optimizer", list);
    check.options("optimizer", options, Object.keys(options ?? {}));
    const { schedule = {}, ...settings } = options;
    check.options("schedule", schedule, ["warmup", "steps", "finalFactor"]);
    const warmup = check.count("schedule: warmup", schedule.warmup ?? 0);
    const steps = check.count("schedule: steps", schedule.steps ?? 0);
    const finalFactor = steps ? check.number("schedule: finalFactor", schedule.finalFactor ?? 0) : 1;
    const { wasm } = device;
    const rule = (own: unknown) => (makeRule as MakeRule<unknown>)(wasm, { ...settings, ...(own as object) });
    super({
      wasm,
      handle: withRule(wasm, rule({}), (it) => wasm.newOptimizer(handles, it, warmup, steps, finalFactor)),
    });
    this.device = device;
    this.#rule = rule;
    this.#parameters = list;
  }

  /** Adds parameters with settings of their own, and returns the group's number. The first is 0. */
  addGroup(parameters: Iterable<Parameter>, options: Partial<Options> = {}): number {
    const list = [...parameters];
    const [, handles] = group("addGroup", list, this.device);
    const number = withRule(this.wasm, this.#rule(options), (rule) =>
      this.wasm.addGroup(this.handle, handles, rule),
    );
    this.#parameters.push(...list);
    return number;
  }

  /** Those of all groups, in the order in which they were added. */
  parameters(): Parameter[] {
    return [...this.#parameters];
  }

  /** The learning rate of a group's next step. */
  lr(group = 0): number {
    return (
      this.wasm.learningRate(this.handle, check.limit("lr: group", group)) ??
      check.refuse("lr: group", "a group's number", group)
    );
  }

  /** Sets a group's learning rate, which the schedule then scales. */
  setLr(lr: number, group = 0): void {
    this.wasm.setLearningRate(this.handle, check.limit("setLr: group", group), check.number("setLr: lr", lr));
  }

  /** How many steps it has taken. */
  get steps(): number {
    return this.wasm.stepsTaken(this.handle);
  }

  /** Clears the gradients, which otherwise add up from one backward pass to the next. */
  zeroGrad(): void {
    this.wasm.zeroGrad(this.handle);
  }

  /**
   * Updates each parameter that has a gradient. If it fails, none is changed, or the error says to resume
   * from a checkpoint.
   */
  async step(): Promise<void> {
    await this.wasm.takeStep(this.handle, false);
  }

  /** A step that also clears the gradients. Under a budget, each then goes as soon as it is used. */
  async stepAndZeroGrad(): Promise<void> {
    await this.wasm.takeStep(this.handle, true);
  }

  /** A whole step of training, which leaves no tensor behind. It gives the loss before the update. */
  async minimize(computeLoss: () => Tensor): Promise<number> {
    this.zeroGrad();
    const loss = keep(
      tidy(() => {
        const computed = checkTensor("minimize: the loss", computeLoss());
        computed.backward();
        return computed.detach();
      }),
    );
    try {
      await this.stepAndZeroGrad();
      return await loss.item();
    } finally {
      loss.dispose();
    }
  }

  /** Frees its state, but not the parameters. */
  override dispose(): void {
    this.device.freeing(() => super.dispose());
  }

  get [Symbol.toStringTag](): string {
    return "Optimizer";
  }
}

const sgd: MakeRule<SGDOptions> = (wasm, options) => {
  check.options("SGD", options, ["lr", "momentum", "dampening", "nesterov", "weightDecay"]);
  const amount = (key: keyof SGDOptions, usual?: number) =>
    check.number(`SGD: ${key}`, options[key] ?? usual);
  const nesterov = check.flag("SGD: nesterov", options.nesterov ?? false);
  return wasm.sgdRule(
    amount("lr"),
    amount("momentum", 0),
    amount("dampening", 0),
    nesterov,
    amount("weightDecay", 0),
  );
};

function adam(isDecoupled: boolean): MakeRule<AdamOptions> {
  return (wasm, options) => {
    check.options("Adam", options, ["lr", "betas", "eps", "weightDecay"]);
    const amount = (key: keyof AdamOptions, usual: number) =>
      check.number(`Adam: ${key}`, options[key] ?? usual);
    const beta = (at: number) => check.number("Adam: betas", (options.betas ?? [0.9, 0.999])[at]);
    return wasm.adamRule(
      amount("lr", 1e-3),
      beta(0),
      beta(1),
      amount("eps", 1e-8),
      amount("weightDecay", isDecoupled ? 0.01 : 0),
      isDecoupled,
    );
  };
}

/** Stochastic gradient descent. */
export class SGD extends Optimizer<SGDOptions> {
  constructor(parameters: Iterable<Parameter>, options: SGDOptions & { schedule?: Schedule }) {
    super(parameters, options, sgd);
  }
}

/** Adam, whose weight decay is added to the gradient. */
export class Adam extends Optimizer<AdamOptions> {
  constructor(parameters: Iterable<Parameter>, options: AdamOptions & { schedule?: Schedule } = {}) {
    super(parameters, options, adam(false));
  }
}

/** Adam with a weight decay that shrinks the parameters directly. */
export class AdamW extends Optimizer<AdamOptions> {
  constructor(parameters: Iterable<Parameter>, options: AdamOptions & { schedule?: Schedule } = {}) {
    super(parameters, options, adam(true));
  }
}

/** Scales the gradients so that their joint length is at most `maxNorm`. Returns the length before. */
export function clipGradNorm(parameters: Iterable<Parameter>, maxNorm: number): Tensor {
  const [device, handles] = group("clipGradNorm", parameters);
  return Tensor.adopt(
    device.wasm.clipGradNorm(handles, check.number("clipGradNorm: maxNorm", maxNorm)),
    device,
  );
}

/** Clamps every element of the gradients between `-limit` and `limit`. */
export function clipGradValue(parameters: Iterable<Parameter>, limit: number): void {
  const [device, handles] = group("clipGradValue", parameters);
  device.wasm.clipGradValue(handles, check.number("clipGradValue: limit", limit));
}
