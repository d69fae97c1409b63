/// <reference lib="esnext.disposable" preserve="true" />

import { CoracleError } from "./errors.js";
import type { Wasm } from "./runtime.js";

// Compilers that turn `using` into older syntax need the symbol, and Safari lacks it.
(Symbol as { dispose: symbol }).dispose ??= Symbol.for("Symbol.dispose");

/** An object in wasm memory. */
export interface Slot {
  /** @internal */
  readonly wasm: Wasm;
  /** @internal */
  readonly handle: number;
}

function freeCollected({ wasm, handle }: Slot): void {
  try {
    wasm.free(handle);
  } catch {
    // The module has panicked, which its callers are told. Nothing could catch it here, and Node would end.
  }
}

const finalizers =
  typeof FinalizationRegistry === "function" ? new FinalizationRegistry(freeCollected) : undefined;

/**
 * Something that holds memory which the garbage collector cannot see. Free it with `dispose` or
 * `using`. Otherwise that happens some time after it is collected.
 */
export abstract class Resource implements Disposable {
  readonly #slot: Slot;
  #isDisposed = false;

  protected constructor(slot: Slot) {
    this.#slot = slot;
    finalizers?.register(this, slot, slot);
  }

  get isDisposed(): boolean {
    return this.#isDisposed;
  }

  /** @internal */
  get wasm(): Wasm {
    return this.#slot.wasm;
  }

  /** @internal */
  get handle(): number {
    if (this.#isDisposed) {
      throw new CoracleError(
        "invalid",
        `a ${this[Symbol.toStringTag]} was used after dispose, using or tidy freed it`,
      );
    }
    return this.#slot.handle;
  }

  abstract get [Symbol.toStringTag](): string;

  /** Frees it. Work that was started with it is not disturbed, and a second call does nothing. */
  dispose(): void {
    if (this.#isDisposed) return;
    this.#isDisposed = true;
    finalizers?.unregister(this.#slot);
    this.wasm.free(this.#slot.handle);
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}
