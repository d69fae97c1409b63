// Runs `page.ts` in one headless Chromium. `cargo xtask web --bench` builds and starts it.

import { parseArgs } from "node:util";
import { chromium } from "playwright-core";

const { values } = parseArgs({
  options: { rounds: { type: "string", default: "5" }, only: { type: "string", default: "" } },
});
const browser = await chromium.launch({
  executablePath: process.env.CORACLE_CHROMIUM,
  args: ["--enable-unsafe-webgpu"],
});
try {
  const page = await browser.newPage();
  // Every request is answered from disk. Only a secure origin such as localhost has WebGPU.
  await page.route("**/*", (route) => {
    const path = new URL(route.request().url()).pathname;
    if (path === "/") return route.fulfill({ contentType: "text/html", body: "<!doctype html>" });
    const file = path
      .replace(/^\/ort/, "bench/web/node_modules/onnxruntime-web/dist")
      .replace(/^\/coracle/, "wasm/pkg");
    return route.fulfill({ path: file.replace(/^\//, "target/web-bench/") }).catch(() => route.abort());
  });
  page.on("console", (message) => message.type() === "info" && console.log(message.text()));
  await page.goto("http://localhost/");
  const adapter = await page.evaluate(
    "navigator.gpu.requestAdapter().then((it) => it.info.vendor + ' ' + it.info.architecture)",
  );
  console.log(`Chromium ${browser.version()}, ${adapter}\n`);
  await page.evaluate(
    `import("/page.js").then((it) => it.benchmark(${Number(values.rounds)}, ${JSON.stringify(values.only)}))`,
  );
} finally {
  await browser.close();
}
