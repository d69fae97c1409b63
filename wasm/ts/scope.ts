import { refuse } from "./check.js";
import { Resource } from "./resource.js";

/** What each running `tidy` will dispose of, outermost first. */
const scopes: Set<Resource>[] = [];

/** @internal */
export const recording = { isOn: true };

/** @internal */
export function track(resource: Resource): void {
  scopes.at(-1)?.add(resource);
}

/** A scope ends at the first `await`, since JavaScript cannot tell whose turn comes after it. */
export function checkSynchronous(name: string, work: unknown): void {
  if (typeof work !== "function") refuse(`${name}: its argument`, "a function", work);
  if (work.constructor.name.startsWith("Async")) throw new TypeError(`${name} cannot take an async function`);
}

function resourcesIn(value: unknown, found = new Set<unknown>()): Set<unknown> {
  if (typeof value === "object" && value !== null && !found.has(value) && !ArrayBuffer.isView(value)) {
    found.add(value);
    if (value instanceof Resource) return found;
    const items = value instanceof Map || value instanceof Set ? value.values() : Object.values(value);
    for (const item of items) resourcesIn(item, found);
  }
  return found;
}

/**
 * Runs `work`, and disposes of the tensors that it made, except those in what it returns. It may
 * return the promise of a read: `await tidy(() => x.mul(2).sum().item())`.
 *
 * This also makes work faster, since a result that no tensor refers to need not be stored.
 */
export function tidy<Result>(work: () => Result): Result {
  checkSynchronous("tidy", work);
  const made = new Set<Resource>();
  let result: Result | undefined;
  scopes.push(made);
  try {
    result = work();
    return result;
  } finally {
    scopes.pop();
    const returned = resourcesIn(result);
    for (const resource of made) {
      if (returned.has(resource)) track(resource);
      else resource.dispose();
    }
  }
}

/** Exempts the tensors in a value from every `tidy` that is running. */
export function keep<Value>(value: Value): Value {
  for (const resource of resourcesIn(value)) {
    for (const scope of scopes) scope.delete(resource as Resource);
  }
  return value;
}

/** Runs `work` with no op recorded, so that its results need no gradient. */
export function noGrad<Result>(work: () => Result): Result {
  checkSynchronous("noGrad", work);
  const before = recording.isOn;
  recording.isOn = false;
  try {
    return work();
  } finally {
    recording.isOn = before;
  }
}
