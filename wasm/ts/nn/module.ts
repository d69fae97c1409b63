import * as check from "../check.js";
import { CoracleError } from "../errors.js";
import { tidy } from "../scope.js";
import { handlesOn, namedTensors, type Tensor } from "../tensor.js";
import { Buffer, Cell, Parameter } from "./cells.js";

/** Something that takes one tensor and gives one. */
export interface Layer {
  forward(x: Tensor): Tensor;
}

/** Every cell and module within a value, under each of its names. */
function* walk(value: unknown, path: string, above: readonly unknown[]): Generator<[string, Cell | Module]> {
  if (value instanceof Cell || value instanceof Module) yield [path, value];
  const isPlain =
    typeof value === "object" && value !== null && Object.getPrototypeOf(value) === Object.prototype;
  const children =
    value instanceof Module
      ? value.children()
      : value instanceof Map
        ? [...value]
        : Array.isArray(value) || isPlain
          ? Object.entries(value)
          : [];
  for (const [name, child] of children) {
    // A part may refer back to what holds it.
    if (child !== value && !above.includes(child))
      yield* walk(child, path ? `${path}.${name}` : name, [...above, value]);
  }
}

/**
 * Something with parameters. Extend it, and put parameters, buffers and modules in public fields,
 * alone or in arrays, objects or maps. The fields' names make the names of the state dict.
 */
export class Module implements Disposable {
  /** Whether dropout is on, and batch norms use and gather the batch's statistics. */
  training = true;

  /** @internal */
  children(): [string, unknown][] {
    return Object.entries(this);
  }

  #members<Member>(type: abstract new (...values: never[]) => Member): [string, Member][] {
    return [...walk(this, "", [])].filter(
      (entry): entry is [string, Member & Cell] => entry[1] instanceof type,
    );
  }

  /**
   * The parameters and buffers, under all their names.
   * @internal
   */
  namedCells(): [string, Cell][] {
    return [...this.#members(Parameter), ...this.namedBuffers()];
  }

  /** Each parameter once, under its first name. */
  namedParameters(): [string, Parameter][] {
    const seen = new Set<Parameter>();
    return this.#members(Parameter).filter(([, parameter]) => !seen.has(parameter) && seen.add(parameter));
  }

  parameters(): Parameter[] {
    return this.namedParameters().map(([, parameter]) => parameter);
  }

  namedBuffers(): [string, Buffer][] {
    return this.#members(Buffer);
  }

  /** The present values of all parameters and buffers, as new tensors. */
  stateDict(): Record<string, Tensor> {
    return Object.fromEntries(this.namedCells().map(([name, cell]) => [name, cell.detach()]));
  }

  /**
   * Takes values with just the names and shapes of `stateDict`. A tied parameter needs only one of
   * its names. On an error nothing is changed.
   */
  loadStateDict(state: Record<string, Tensor>): void {
    const [cells, given] = [new Map(this.namedCells()), namedTensors("loadStateDict", state)];
    const covered = new Set(given.map(([name]) => cells.get(name)));
    const missing = [...cells].filter(([, cell]) => !covered.has(cell)).map(([name]) => name);
    const unexpected = given.map(([name]) => name).filter((name) => !cells.has(name));
    if (missing.length + unexpected.length > 0) {
      const how = `it lacks [${missing.join(", ")}], and has [${unexpected.join(", ")}] too many`;
      throw new CoracleError("invalid", `loadStateDict: the state is that of another model: ${how}`);
    }
    const pairs = given.map(([name, value]) => {
      const cell = cells.get(name) as Cell;
      handlesOn("loadStateDict", cell.device, [value]);
      if (
        `${value.shape}` !== `${cell.shape}` ||
        `${value.dtype.match(/[fc]/)}` !== `${cell.dtype.match(/[fc]/)}`
      ) {
        throw new CoracleError("invalid", `loadStateDict: ${name} is ${value}, and must be like ${cell}`);
      }
      return [cell, value] as const;
    });
    for (const [cell, value] of pairs) cell.set(value);
  }

  /** Itself, and all modules within it. */
  modules(): Module[] {
    return this.#members(Module).map(([, module]) => module);
  }

  /** Sets `training` here and in all parts. */
  train(training = true): this {
    for (const module of this.modules()) module.training = check.flag("train: its argument", training);
    return this;
  }

  /** `train(false)`. It does not stop the recording of gradients: `noGrad` does. */
  eval(): this {
    return this.train(false);
  }

  /** Freezes all parameters with `false`, and thaws them with `true`. */
  setRequiresGrad(requiresGrad: boolean): void {
    for (const parameter of this.parameters()) parameter.setRequiresGrad(requiresGrad);
  }

  zeroGrad(): void {
    for (const { wasm, handle } of this.parameters()) wasm.zeroParameterGrad(handle);
  }

  /** Frees its parameters and buffers. */
  dispose(): void {
    for (const [, cell] of this.namedCells()) cell.dispose();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

/** Layers and functions one after another. They are named by their positions, as in PyTorch. */
export class Sequential extends Module implements Layer {
  readonly layers: readonly (Layer | ((x: Tensor) => Tensor))[];

  constructor(...layers: (Layer | ((x: Tensor) => Tensor))[]) {
    super();
    for (const layer of layers) {
      if (typeof layer !== "function" && typeof layer?.forward !== "function") {
        check.refuse("Sequential: each argument", "a layer or a function", layer);
      }
    }
    this.layers = layers;
  }

  /** @internal */
  override children(): [string, unknown][] {
    return [...Object.entries(this.layers), ...super.children().filter(([name]) => name !== "layers")];
  }

  forward(x: Tensor): Tensor {
    const apply = (input: Tensor, layer: (typeof this.layers)[number]) =>
      typeof layer === "function" ? layer(input) : layer.forward(input);
    return tidy(() => this.layers.reduce(apply, x).clone());
  }
}
