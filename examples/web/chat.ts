// The chat page. `chat-worker.ts` runs the model.

import { describeDownload, megabytes, noteWholeSize, USUAL_MODEL } from "./chat-downloads.js";
import { beginReply, clearLog, endReply, extendReply, messages } from "./chat-log.js";
import { chosenBudget, clearFigures, showFigures, showLayers, slider, suggestBudget } from "./chat-memory.js";
import type { Report, Request, Settings } from "./chat-protocol.js";
import { chosenDevice, element, onFilesPicked, query, show, showStatus } from "./page.js";

type State = "starting" | "empty" | "loading" | "ready" | "answering" | "stopping";

/** The states in which each control can be used. */
const ENABLED_IN: Record<string, State[]> = {
  load: ["empty", "ready"],
  open: ["empty", "ready"],
  forget: ["empty", "ready"],
  question: ["ready", "answering", "stopping"],
  send: ["ready"],
  stop: ["loading", "answering"],
  budget: ["empty", "loading", "ready", "answering", "stopping"],
};

const worker = new Worker(new URL("./chat-worker.js", import.meta.url), { type: "module" });
const send: (request: Request) => void = (it) => worker.postMessage(it);
const hubUrl = query.get("hub") ?? undefined;
const modelField = element<HTMLInputElement>("model");
const question = element<HTMLInputElement>("question");
const progress = element<HTMLProgressElement>("progress");

let state: State = "starting";
/** What the worker was last told to load. */
let settings: Settings | undefined;
/** Where the model runs. It is empty until a model has loaded, and stays while only the budget changes. */
let device = "";

function enter(next: State): void {
  state = next;
  for (const [id, states] of Object.entries(ENABLED_IN))
    element<HTMLButtonElement>(id).disabled = !states.includes(state);
  progress.hidden = state !== "loading";
  // The slider may have moved while the worker was busy.
  if (state === "ready" && settings && settings.budget !== chosenBudget()) load(settings.model);
}

function load(model: Settings["model"]): void {
  settings = { model, hubUrl, device: chosenDevice, budget: chosenBudget() };
  send({ type: "load", settings });
  showStatus("Loading…");
  enter("loading");
}

function switchTo(model: Settings["model"]): void {
  device = "";
  load(model);
}

/** Visitors paste the address of a model's page on the hub, where its files are not. */
function typedModel(): string {
  const typed = modelField.value.trim();
  return (
    /^(?:(?:https?:\/\/)?huggingface\.co\/)?(\w[\w.-]*\/\w[\w.-]*)(?:\/|\/tree\/main\/?)?$/.exec(
      typed,
    )?.[1] ?? typed
  );
}

function lookInCache(): void {
  const model = typedModel();
  if (model) send({ type: "look", model, hubUrl });
  else show("download", "");
}

function showRunning(...remarks: (string | false | undefined)[]): void {
  showStatus([`Running on ${device}.`, ...remarks.filter(Boolean)].join(" "));
}

/** A question that got no answer goes back to where it can be changed. */
function finishReply(cut?: string): void {
  const unanswered = endReply(cut);
  question.value ||= unanswered;
}

function greetModel(model: Settings["model"], cachedBytes: number): void {
  clearLog();
  question.focus();
  if (typeof model !== "string") {
    modelField.value = "";
    show("download", `The model is read from ${namesOf(model)}.`);
    return;
  }
  // So that a reload finds the same model.
  query.set("model", model);
  history.replaceState(null, "", `?${query}`);
  if (cachedBytes > 0) noteWholeSize(model, cachedBytes);
  lookInCache();
}

function loseModel(status: string, isFailure = false): void {
  device = "";
  showLayers([]);
  showStatus(status, isFailure);
  lookInCache();
  enter("empty");
}

function namesOf(files: File[]): string {
  return files.length > 2
    ? `${files[0]?.name} and ${files.length - 1} more files`
    : files.map((it) => it.name).join(" and ");
}

function explainFailure(message: string): string {
  if (state !== "loading" || !settings) return message;
  if (typeof settings.model === "string") {
    const advice = "Give a name such as owner/model, or the URL of a folder with a model's files.";
    return message.includes("has no config.json")
      ? `There is no such model as ${settings.model}. ${advice}`
      : message;
  }
  const advice = "Pick a GGUF file, or all the files of a model's folder at once.";
  return `No model could be loaded from ${namesOf(settings.model)}. ${advice} (${message})`;
}

worker.addEventListener("message", ({ data }: MessageEvent<Report>) => {
  switch (data.type) {
    case "probed":
      suggestBudget(data.isCpu);
      showStatus("");
      enter("empty");
      break;
    case "cached":
      if (data.model === typedModel()) show("download", describeDownload(data.model, data.bytes));
      break;
    case "progress":
      if (state !== "loading") break;
      if (data.total) progress.value = data.done / data.total;
      else progress.removeAttribute("value");
      showStatus(`Loading ${data.file}: ${megabytes(data.done)}`);
      break;
    case "loaded": {
      const isNew = device === "";
      device = data.device;
      showLayers(data.layers);
      clearFigures();
      showRunning(
        data.cacheError && `The download cannot be kept (${data.cacheError}), so a new budget repeats it.`,
      );
      enter("ready");
      if (isNew && settings) greetModel(settings.model, data.cacheError ? 0 : data.cachedBytes);
      break;
    }
    case "piece":
      extendReply(data.text);
      showFigures(data.speed, data.peak, data.streamed);
      showLayers(data.layers);
      break;
    case "answered":
      finishReply(data.isCut ? "The reply was cut at its limit." : undefined);
      messages.splice(0, data.dropped);
      showRunning(
        data.dropped > 0 && "The oldest messages no longer fit.",
        state === "stopping" && "Stopped.",
      );
      enter("ready");
      break;
    case "abandoned":
      loseModel("Stopped.");
      break;
    case "forgotten":
      loseModel("The downloads are deleted.");
      break;
    case "failed":
      finishReply("An error ended the reply.");
      if (data.isLoaded) {
        showStatus(data.message, true);
        enter("ready");
      } else loseModel(explainFailure(data.message), true);
  }
});
worker.addEventListener("error", () => showStatus("A script of this page could not be loaded.", true));

element("choose").addEventListener("submit", (event) => {
  event.preventDefault();
  switchTo(typedModel());
});
modelField.addEventListener("input", lookInCache);
onFilesPicked(switchTo);
element("forget").addEventListener("click", () => send({ type: "forget" }));
slider.addEventListener("change", () => enter(state));

element("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  if (state !== "ready" || !question.value.trim()) return;
  beginReply(question.value);
  question.value = "";
  question.focus();
  send({ type: "ask", messages });
  enter("answering");
});
// The second click of a double click finds Send turned off, and would take the focus from the field.
element("ask").addEventListener("mousedown", (event) => {
  if (event.target !== question) event.preventDefault();
});
element("stop").addEventListener("click", () => {
  send({ type: "stop" });
  if (state !== "answering") return;
  // The reply ends here, without the pieces that are still on their way.
  finishReply("You stopped the reply.");
  showStatus("Stopping…");
  enter("stopping");
  question.focus();
});

modelField.value = query.get("model") ?? USUAL_MODEL;
suggestBudget(false);
send({ type: "probe", device: chosenDevice });
lookInCache();
