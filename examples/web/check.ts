// The self-test, which is written in Rust: see `check_page.rs`.

import type { Report } from "./check-worker.js";
import { element, log, missingWasm, query, runWithLog, showStatus } from "./page.js";

/** Why the GPU could not be checked at all. The report of the CPU repeats it. */
let gpuFailure: string | undefined;

/** Logs the lines of the report, and gives its last word. */
function checkInWorker(device: string): Promise<Exclude<Report, { type: "line" }>> {
  const worker = new Worker(new URL("./check-worker.js", import.meta.url), { type: "module" });
  worker.postMessage({ device, only: query.get("only") ?? "" });
  return new Promise<Exclude<Report, { type: "line" }>>((resolve, reject) => {
    worker.onmessage = ({ data }: MessageEvent<Report>) =>
      data.type === "line" ? log(data.line) : resolve(data);
    worker.onerror = ({ message }) =>
      reject(new Error(message || "A script of this page could not be loaded."));
  }).finally(() => worker.terminate());
}

async function checkOn(device: string): Promise<string> {
  log(navigator.userAgent);
  if (device === "cpu" && gpuFailure) log(`The GPU could not be checked: ${gpuFailure}`);
  const outcome = await checkInWorker(device);
  if (outcome.type === "unloaded") throw missingWasm(outcome.message);
  if (outcome.type !== "done") {
    if (device === "cpu") throw new Error(outcome.message);
    gpuFailure = outcome.message;
    element("cpu").hidden = false;
    throw new Error(`The GPU could not be checked: ${gpuFailure}. You can check the CPU instead.`);
  }
  if (outcome.failed > 0) throw new Error(`Checks that failed: ${outcome.failed}.`);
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
