/** What went wrong, for a program to act on. */
export type ErrorKind =
  | "invalid"
  | "index"
  | "budget"
  | "out-of-memory"
  | "no-adapter"
  | "device"
  | "lost"
  | "file"
  | "model"
  | "context"
  | "shader"
  | "matrix"
  | "anomaly"
  | "cancelled"
  | "panic";

/** A sufficient budget, or a line and a column. */
export type ErrorDetails = number | readonly [number, number];

/** A failure of the runtime. An argument of the wrong type is a `TypeError` instead. */
export class CoracleError extends Error {
  override readonly name = "CoracleError";
  readonly kind: ErrorKind;
  /** If the kind is `budget`, the bytes in which the work would fit. */
  readonly sufficient: number | undefined;
  /** If the kind is `shader`, where the mistake is in the op's WGSL. Both count from 1. */
  readonly line: number | undefined;
  readonly column: number | undefined;

  constructor(kind: ErrorKind, message: string, details?: ErrorDetails) {
    super(message);
    this.kind = kind;
    if (typeof details === "number") this.sufficient = details;
    else [this.line, this.column] = details ?? [];
  }
}

/**
 * A trap says only "unreachable". A panic tells its own message first, so what is left is most often
 * an allocation that failed. Any other exception stays as it is.
 * @internal
 */
export function explainTrap(error: unknown): unknown {
  if (!(error instanceof WebAssembly.RuntimeError)) return error;
  return new CoracleError(
    "panic",
    `coracle's wasm module stopped (${error.message}), most likely because its memory ran out; ` +
      "start again with a smaller input, or a smaller hostMemory",
  );
}
