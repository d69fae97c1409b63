// Runs the model, so that the page stays responsive.

import {
  CoracleError,
  clearCache,
  Device,
  type LanguageModel,
  listCache,
  loadModel,
  type Message,
} from "coracle/models";
import type { Report, Request, Settings } from "./chat-protocol.js";

const report: (report: Report) => void = (it) => postMessage(it);

let model: LanguageModel | undefined;
let stopping = new AbortController();

function unload(): void {
  model?.dispose();
  model = undefined;
}

/** A name that is half typed, or a cache that cannot be read, counts as nothing. */
async function cachedBytes(name: string, hubUrl: string | undefined): Promise<number> {
  const [cached] = await listCache({ model: name, hubUrl }).catch(() => []);
  return cached?.bytes ?? 0;
}

/** The weights come from the cache after the first time, so a new budget takes only a moment. */
async function load({ model: source, budget, ...options }: Settings): Promise<void> {
  unload();
  const { signal } = stopping;
  let lastReport = 0;
  let cacheError: string | undefined;
  try {
    model = await loadModel(source, {
      ...options,
      gpuMemory: budget,
      signal,
      onProgress({ file, done, total, ...rest }) {
        cacheError ??= rest.cacheError;
        if (performance.now() - lastReport < 50 && done !== total) return;
        lastReport = performance.now();
        report({ type: "progress", file, done, total });
      },
    });
  } catch (error) {
    if (signal.aborted) return report({ type: "abandoned" });
    throw error;
  }
  report({
    type: "loaded",
    device: String(model.device),
    cacheError,
    cachedBytes: typeof source === "string" ? await cachedBytes(source, options.hubUrl) : 0,
    layers: model.residency(),
  });
}

async function answer(loaded: LanguageModel, messages: Message[], dropped = 0): Promise<void> {
  let [count, started, uploaded, isCut] = [0, 0, loaded.device.stats().uploaded, false];
  try {
    for await (const { text, stop } of loaded.generate(messages.slice(dropped), {
      signal: stopping.signal,
    })) {
      // The first token waits for the whole prompt, so the clock starts after it.
      if (count++ === 0) started = performance.now();
      const stats = loaded.device.stats();
      const speed = count > 1 ? ((count - 1) * 1000) / (performance.now() - started) : undefined;
      report({
        type: "piece",
        text,
        speed,
        peak: stats.peak,
        streamed: stats.uploaded - uploaded,
        layers: loaded.residency(),
      });
      uploaded = stats.uploaded;
      isCut = stop === "length";
    }
  } catch (error) {
    const isFull = error instanceof CoracleError && error.kind === "context";
    if (isFull && count === 0 && dropped + 1 < messages.length) return answer(loaded, messages, dropped + 2);
    if (!isFull || count === 0) throw error;
    isCut = true;
  }
  report({ type: "answered", dropped, isCut });
}

async function serve(request: Request): Promise<void> {
  if (request.type === "probe") {
    const device = await Device.open({ device: request.device });
    device.dispose();
    report({ type: "probed", isCpu: device.kind === "cpu" });
  }
  if (request.type === "look") {
    report({ type: "cached", model: request.model, bytes: await cachedBytes(request.model, request.hubUrl) });
  }
  if (request.type === "load" || request.type === "ask") stopping = new AbortController();
  if (request.type === "load") await load(request.settings);
  if (request.type === "ask" && model) await answer(model, request.messages);
  if (request.type === "stop") stopping.abort();
  if (request.type === "forget") {
    unload();
    await clearCache();
    report({ type: "forgotten" });
  }
}

addEventListener("message", ({ data }: MessageEvent<Request>) => {
  serve(data).catch((error: Error) => {
    if (error instanceof CoracleError && ["device", "file"].includes(error.kind)) unload();
    report({ type: "failed", message: error.message, isLoaded: model !== undefined });
  });
});
