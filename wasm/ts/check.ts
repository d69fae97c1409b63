// Checks of arguments. wasm-bindgen would turn a wrong one into a number without a word.

function show(value: unknown): string {
  if (Array.isArray(value)) return value.length > 8 ? "a long array" : `[${value.map(show).join(", ")}]`;
  if (typeof value === "string") return JSON.stringify(value);
  if (typeof value === "function") return "a function";
  if (typeof value !== "object" || value === null) return String(value);
  return value instanceof Promise ? "a Promise; await it" : `a ${value.constructor?.name ?? "Object"}`;
}

export function refuse(name: string, wanted: string, value: unknown): never {
  throw new TypeError(`${name} must be ${wanted}, not ${show(value)}`);
}

export function number(name: string, value: unknown): number {
  return typeof value === "number" ? value : refuse(name, "a number", value);
}

export function integer(name: string, value: unknown): number {
  return Number.isInteger(value) ? (value as number) : refuse(name, "an integer", value);
}

export function count(name: string, value: unknown): number {
  return integer(name, value) >= 0 ? (value as number) : refuse(name, "0 or more", value);
}

/** A count for a 32-bit parameter, which would wrap around. `Infinity` is allowed. */
export function limit(name: string, value: unknown): number {
  return Math.min(value === Infinity ? value : count(name, value), 2 ** 32 - 1);
}

export function flag(name: string, value: unknown): boolean {
  return typeof value === "boolean" ? value : refuse(name, "true or false", value);
}

export function text(name: string, value: unknown): string {
  return typeof value === "string" ? value : refuse(name, "a string", value);
}

export function oneOf(name: string, value: unknown, words: readonly string[]): number {
  const place = words.indexOf(value as string);
  return place >= 0 ? place : refuse(name, `one of ${words.map(show).join(", ")}`, value);
}

/** Refuses unknown keys, since a misspelt option would otherwise do nothing. */
export function options(name: string, value: unknown, keys: readonly string[]): void {
  if (Object.prototype.toString.call(value) !== "[object Object]")
    refuse(`${name}: the options`, "an object", value);
  for (const key of Object.keys(value as object)) oneOf(`${name}: an option`, key, keys);
}
