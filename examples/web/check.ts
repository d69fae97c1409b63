// The self-test, which is written in Rust: see `check_page.rs`.

import load, { check } from "rust/check_page";
import { element, log, query, runWithLog, showStatus } from "./page.js";

element("run").addEventListener("click", () =>
  runWithLog(async () => {
    await load();
    log(navigator.userAgent);
    const failed = await check(query.get("device") ?? "gpu", query.get("only") ?? "", log);
    if (failed > 0) throw new Error(`Checks that failed: ${failed}.`);
    return "All checks passed.";
  }),
);

element("copy").addEventListener("click", () =>
  navigator.clipboard.writeText(element("log").textContent).then(
    () => showStatus("The report is copied."),
    () => showStatus("This browser does not allow that; select the report and copy it.", true),
  ),
);
