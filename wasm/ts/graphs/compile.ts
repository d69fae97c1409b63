import * as check from "../check.js";
import { type Device, deviceOr } from "../device.js";
import { CoracleError } from "../errors.js";
import { handleOn, OnDevice, wasmOf } from "../extras.js";
import { Buffer, Parameter } from "../nn/cells.js";
import { Module } from "../nn/module.js";
import { Optimizer } from "../optim.js";
import { keep, recording } from "../scope.js";
import { handlesOn, type Tensor } from "../tensor.js";
import { type Tensors, Tracer } from "./tracer.js";

export interface CompileOptions {
  /** The module whose parameters and buffers the function uses, or an object of modules and such cells. */
  state?: Module | Record<string, Module | Parameter | Buffer>;
  /** By default that of the state, or else the default device. */
  device?: Device;
}

/** Tensors, and then any numbers, which the function gets as 0-d tensors. */
type Given<Inputs> = { [At in keyof Inputs]: Inputs[At] | number };

type AnyOptimizer = Pick<Optimizer<never>, "parameters">;

function moduleOf(state: NonNullable<CompileOptions["state"]>): Module {
  if (state instanceof Module) return state;
  check.options("compile: state", state, Object.keys(state));
  for (const [name, it] of Object.entries(state)) {
    if (![Module, Parameter, Buffer].some((type) => it instanceof type))
      check.refuse(`compile: the state's ${name}`, "a module, a parameter or a buffer", it);
  }
  const holder = new Module();
  holder.children = () => Object.entries(state);
  return holder;
}

/** A function that is traced at its first call, and replayed by later ones. */
export class Compiled<Inputs extends Tensor[], Result> extends OnDevice {
  readonly #tracer: Tracer;
  readonly #modules: Module[];
  readonly #parameters: Set<Parameter>;
  readonly #buffers: Map<string, Buffer>;
  #counts = [0, 0];
  #isRunning = false;

  /** Use `compile`. */
  constructor(work: (...inputs: Inputs) => Result, options: CompileOptions) {
    check.options("compile", options, ["state", "device"]);
    const state = moduleOf(options.state ?? {});
    const [parameters, buffers, modules] = [
      state.parameters(),
      new Map(state.namedBuffers()),
      state.modules(),
    ];
    const device = deviceOr(
      "compile: device",
      options.device ?? [...parameters, ...buffers.values()][0]?.device,
    );
    const tracer = new Tracer();
    const handle = wasmOf("compile", device).newCompiled(
      tracer.wrap("compile", device, work as (...inputs: Tensor[]) => unknown),
      handlesOn("compile", device, parameters),
      handlesOn("compile", device, [...buffers.values()]),
      modules.length + 1,
    );
    super(device, handle);
    this.#tracer = tracer;
    this.#modules = modules;
    this.#parameters = new Set(parameters);
    this.#buffers = buffers;
    keep(this);
  }

  /** How often the function was traced. */
  get compilations(): number {
    return this.#counts[0] as number;
  }

  /** The milliseconds that tracing, planning and compiling shaders have taken in all. */
  get compileTime(): number {
    return this.#counts[1] as number;
  }

  /** A buffer of its state, by its name in the state dict. Its `set` causes no new compilation. */
  buffer(name: string): Buffer {
    check.oneOf("buffer: name", name, [...this.#buffers.keys()]);
    return this.#buffers.get(name) as Buffer;
  }

  /** Runs the function. No gradient flows through its results, so call `backward` within it. */
  call(...inputs: Given<Inputs>): Promise<Result> {
    return this.#run(undefined, inputs);
  }

  /** Runs the function and the optimizer's `stepAndZeroGrad` as one program. */
  async step(optimizer: AnyOptimizer, ...inputs: Given<Inputs>): Promise<Result> {
    if (!(optimizer instanceof Optimizer))
      check.refuse("step: its first argument", "an optimizer", optimizer);
    // Or else a change of their modules' modes would go unnoticed.
    if (!optimizer.parameters().every((it) => this.#parameters.has(it)))
      throw new CoracleError(
        "invalid",
        "step: a parameter of the optimizer is not in the state; declare its module",
      );
    return this.#run(optimizer.handle, inputs);
  }

  async #run(optimizer: number | undefined, inputs: readonly unknown[]): Promise<Result> {
    if (this.#isRunning) throw new CoracleError("invalid", "compile: a call is running; await that first");
    const count = inputs.filter((it) => typeof it !== "number").length;
    const handleOf = (it: unknown) => handleOn("compile: each input", this.device, it);
    const handles = Uint32Array.from(inputs.slice(0, count), handleOf);
    const scalars = Float64Array.from(inputs.slice(count) as number[]);
    const flags = Uint8Array.from([recording.isOn, ...this.#modules.map((it) => it.training)], Number);
    this.#isRunning = true;
    try {
      const [results, ...counts] = await this.wasm.callCompiled(
        this.handle,
        optimizer,
        handles,
        scalars,
        flags,
        recording.isOn,
      );
      this.#counts = counts;
      return this.#tracer.adopt(results, this.device) as Result;
    } catch (error) {
      throw this.#tracer.cause(error);
    } finally {
      this.#isRunning = false;
    }
  }

  get [Symbol.toStringTag](): string {
    return "Compiled";
  }
}

/**
 * Has a function traced once for each set of input shapes. A later call runs that program, and builds no
 * graph. Whatever changes must be an input, a number after the inputs, or in the state; any other tensor or
 * number is a constant. The function cannot read a tensor.
 */
// biome-ignore lint/suspicious/noConfusingVoidType: a function may only change its state
export function compile<Inputs extends Tensor[], Result extends Tensors | void>(
  work: (...inputs: Inputs) => Result,
  options: CompileOptions = {},
): Compiled<Inputs, Result> {
  return new Compiled(work, options);
}
