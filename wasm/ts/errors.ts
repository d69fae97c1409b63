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
