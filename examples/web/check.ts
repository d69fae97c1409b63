// The self-test, which is written in Rust: see `check_page.rs`.

import load, { check } from "rust/check_page";
import { element, loadWasm, log, query, runWithLog, showStatus } from "./page.js";

/** Why the GPU could not be checked at all. The report of the CPU repeats it. */
let gpuFailure: string | undefined;

async function checkOn(device: string): Promise<string> {
  log(navigator.userAgent);
  if (device === "cpu" && gpuFailure) log(`The GPU could not be checked: ${gpuFailure}`);
  await loadWasm(load);
  const failed = await check(device, query.get("only") ?? "", log).catch((error: Error) => {
    if (device === "cpu") throw error;
    gpuFailure = error.message;
    element("cpu").hidden = false;
    throw new Error(`The GPU could not be checked: ${gpuFailure}. You can check the CPU instead.`);
  });
  if (failed > 0) throw new Error(`Checks that failed: ${failed}.`);
  return device === "cpu" ? "All checks passed on the CPU." : "All checks passed.";
}

element("run").addEventListener("click", () => runWithLog(() => checkOn(query.get("device") ?? "gpu")));
element("cpu").addEventListener("click", () => runWithLog(() => checkOn("cpu")));
element("copy").addEventListener("click", async () => {
  try {
    // A page that is served without https has no clipboard, as it has no WebGPU.
    await navigator.clipboard.writeText(element("log").textContent);
    showStatus("The report is copied.");
  } catch {
    showStatus("This browser does not allow that; select the report and copy it.", true);
  }
});
