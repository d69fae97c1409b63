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
  | "context";

/** A failure of the runtime. An argument of the wrong type is a `TypeError` instead. */
export class CoracleError extends Error {
  override readonly name = "CoracleError";
  readonly kind: ErrorKind;
  /** If the kind is `budget`, the bytes in which the work would fit. */
  readonly sufficient: number | undefined;

  constructor(kind: ErrorKind, message: string, sufficient?: number) {
    super(message);
    this.kind = kind;
    this.sufficient = sufficient;
  }
}
