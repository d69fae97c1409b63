// Runs the self-test, which on the CPU would freeze the page.

import load, { check } from "rust/check_page";

export interface Request {
  device: string;
  only: string;
}

export type Report =
  | { type: "line"; line: string }
  | { type: "done"; failed: number }
  | { type: "unloaded" | "error"; message: string };

const report: (report: Report) => void = (it) => postMessage(it);

addEventListener("message", async ({ data }: MessageEvent<Request>) => {
  try {
    await load();
  } catch (error) {
    return report({ type: "unloaded", message: (error as Error).message });
  }
  await check(data.device, data.only, (line: string) => report({ type: "line", line })).then(
    (failed) => report({ type: "done", failed }),
    ({ message }: Error) => report({ type: "error", message }),
  );
});
// A panic in Rust settles no promise.
addEventListener("unhandledrejection", ({ reason }) => report({ type: "error", message: reason.message }));
