// The chat page. `chat-worker.ts` runs the model.

import type { LayerResidency, Message } from "coracle/models";
import type { Report, Request } from "./chat-protocol.js";
import { chosenDevice, element, query, show, showStatus } from "./page.js";

const MIB = 2 ** 20;

const worker = new Worker(new URL("./chat-worker.js", import.meta.url), { type: "module" });
const send: (request: Request) => void = (it) => worker.postMessage(it);
const question = element<HTMLInputElement>("question");
const budget = element<HTMLInputElement>("budget");
const progress = element<HTMLProgressElement>("progress");
const log = element("log");

const messages: Message[] = [];
let reply: HTMLElement | undefined;
let state: "empty" | "loading" | "ready" | "answering" = "empty";
let loadedBudget: string | undefined;
let device = "";

function mebibytes(bytes: number): string {
  return `${Math.round(bytes / MIB)} MiB`;
}

function enter(next: typeof state): void {
  state = next;
  const hasModel = state === "ready" || state === "answering";
  element("welcome").hidden = hasModel || (state === "loading" && device !== "");
  progress.hidden = state !== "loading";
  question.disabled = !hasModel;
  element<HTMLButtonElement>("send").disabled = !hasModel;
  element<HTMLButtonElement>("load").disabled = state !== "empty";
  element<HTMLButtonElement>("forget").disabled = state === "loading" || state === "answering";
  show("send", state === "answering" ? "Stop" : "Send");
  // The slider may have moved while the worker was busy.
  if (state === "ready" && loadedBudget !== budget.value) load();
}

function load(): void {
  loadedBudget = budget.value;
  const model = query.get("model") ?? "HuggingFaceTB/SmolLM2-135M-Instruct";
  send({
    type: "load",
    settings: {
      model,
      hubUrl: query.get("hub") ?? undefined,
      device: chosenDevice,
      budget: Number(budget.value) * MIB,
    },
  });
  showStatus("Loading…");
  enter("loading");
}

function addMessage(role: Message["role"], text: string): HTMLElement {
  const bubble = log.appendChild(
    Object.assign(document.createElement("p"), { className: role, textContent: text }),
  );
  log.scrollTop = log.scrollHeight;
  return bubble;
}

function showLayers(layers: LayerResidency[]): void {
  const cells = layers.map(({ name, bytes, resident }) => {
    const cell = document.createElement("li");
    const number = /\d+$/.exec(name)?.[0];
    cell.textContent = number ?? name.replace(/^.*\./, "").replaceAll("_", " ");
    cell.className = number ? "" : "wide";
    cell.title = `${name}: ${Math.round((100 * resident) / bytes)}% resident`;
    cell.setAttribute("aria-label", cell.title);
    cell.style.setProperty("--resident", `${(100 * resident) / bytes}%`);
    return cell;
  });
  element("layers").replaceChildren(...cells);
}

function endReply(): void {
  if (reply?.textContent) messages.push({ role: "assistant", content: reply.textContent });
  else if (reply) {
    // With no answer, the question goes back to where it can be changed.
    question.value ||= messages.at(-1)?.content ?? "";
    messages.pop();
    reply.previousElementSibling?.remove();
    reply.remove();
  }
  reply = undefined;
}

worker.addEventListener("message", ({ data }: MessageEvent<Report>) => {
  switch (data.type) {
    case "progress":
      if (data.total) progress.value = data.done / data.total;
      else progress.removeAttribute("value");
      showStatus(`Loading ${data.file}: ${Math.round(data.done / 1e6)} MB`);
      break;
    case "loaded": {
      const isFirst = device === "";
      device = data.device;
      showLayers(data.layers);
      for (const id of ["speed", "peak", "streamed"]) show(id, "–");
      const warning = data.cacheError
        ? ` The download cannot be kept (${data.cacheError}), so a new budget repeats it.`
        : "";
      showStatus(`Running on ${device}.${warning}`);
      enter("ready");
      if (isFirst) question.focus();
      break;
    }
    case "piece":
      reply?.append(data.text);
      log.scrollTop = log.scrollHeight;
      if (data.speed) show("speed", data.speed.toFixed(data.speed < 1 ? 2 : 1));
      show("peak", mebibytes(data.peak));
      show("streamed", mebibytes(data.streamed));
      showLayers(data.layers);
      break;
    case "answered": {
      endReply();
      messages.splice(0, data.dropped);
      const remarks = [
        data.dropped > 0 && "The oldest messages no longer fit.",
        data.isCut && "The reply was cut short.",
      ];
      showStatus([`Running on ${device}.`, ...remarks.filter(Boolean)].join(" "));
      enter("ready");
      break;
    }
    case "forgotten":
    case "failed":
      endReply();
      showStatus(data.type === "failed" ? data.message : "The download is deleted.", data.type === "failed");
      if (data.type === "failed" && data.isLoaded) enter("ready");
      else {
        device = "";
        showLayers([]);
        enter("empty");
      }
  }
});
worker.addEventListener("error", () => showStatus("The worker could not start.", true));

element("load").addEventListener("click", load);
element("forget").addEventListener("click", () => send({ type: "forget" }));
budget.addEventListener("input", () => show("budget-text", `${budget.value} MiB`));
budget.addEventListener("change", () => enter(state));
element("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (state === "answering") send({ type: "stop" });
  if (state !== "ready" || !question.value.trim()) return;
  messages.push({ role: "user", content: question.value });
  addMessage("user", question.value);
  reply = addMessage("assistant", "");
  question.value = "";
  send({ type: "ask", messages });
  enter("answering");
});
show("budget-text", `${budget.value} MiB`);
