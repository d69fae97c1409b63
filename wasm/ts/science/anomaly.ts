import { type Device, deviceOr } from "../device.js";
import { hooks } from "../ops.js";
import { checkSynchronous } from "../scope.js";
import { scienceOf } from "./runtime.js";

/** Where the program called the op that is starting. */
function caller(): string {
  const frames = (new Error().stack ?? "").split("\n").filter((it) => /:\d+:\d+/.test(it));
  const places = frames.map((it) => /[^\s(@]+:\d+:\d+/.exec(it)?.[0]);
  const outside = places.find((it) => !it?.startsWith(import.meta.url.replace(/[^/]*$/, "")));
  // A bundle has both the program and the package, so its frames cannot be told apart.
  return outside ?? `one of ${places.slice(3, 7).join(", ")}`;
}

/**
 * Calls `work` at once, and then runs its ops. If one makes a NaN, forwards or in a backward pass, an error of the
 * kind `anomaly` names the first and where it was called. It does not look into a function that is traced.
 */
export async function detectAnomaly<Result>(work: () => Result, device?: Device): Promise<Result> {
  checkSynchronous("detectAnomaly", work);
  let outcome: { result: Result } | { error: unknown } = { error: undefined };
  // An exception must not unwind through wasm.
  const watched = (setPlace: (place: string) => void) => {
    hooks.beforeOp = () => setPlace(caller());
    try {
      outcome = { result: work() };
    } catch (error) {
      outcome = { error };
    }
    delete hooks.beforeOp;
  };
  const checks = scienceOf("detectAnomaly", deviceOr("detectAnomaly: device", device)).detectAnomaly(watched);
  if ("error" in outcome) {
    checks.catch(() => {});
    throw outcome.error;
  }
  await checks;
  return (outcome as { result: Result }).result;
}
