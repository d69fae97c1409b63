import * as coracle from "/coracle/models.js";
import { CHECKS, runAll } from "./checks.js";

/** A software adapter passes for a real one there, so that the page takes it. */
async function smallPage() {
  const disguise =
    'globalThis.GPUAdapterInfo && Object.defineProperty(GPUAdapterInfo.prototype, "isFallbackAdapter", { value: false })';
  const html = await (await fetch("/hello.html")).text();
  document.querySelector("iframe").srcdoc = html.replace(
    "<main>",
    `<base href="/"><script>${disguise}</script><main>`,
  );
  const read = () => document.querySelector("iframe").contentDocument?.querySelector("output")?.textContent;
  while (!read()?.includes("learnt")) await new Promise((resolve) => setTimeout(resolve, 100));
  return read();
}

async function run() {
  const report = {
    smallPage: await smallPage(),
    failures: await runAll(coracle, await coracle.init({ device: "cpu" })),
  };
  const gpu = await coracle.init({ device: "gpu" }).catch(() => undefined);
  report.hasWebGpu = Boolean(gpu);
  if (gpu) await CHECKS["modules name, tie, freeze and load their parameters"](coracle, gpu);
  const model = await coracle.loadModel("/tiny", { device: gpu ?? "cpu" });
  report.tokens = [];
  for await (const { token } of model.generate("Hi", { maxTokens: 8 })) report.tokens.push(token);
  return { ...report, cached: (await coracle.listCache()).length };
}

const report = await run().catch((error) => ({ failures: [`${error}\n${error.stack}`] }));
await fetch("/report", { method: "POST", body: JSON.stringify(report) });
