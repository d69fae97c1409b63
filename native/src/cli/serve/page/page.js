// The server embeds this file as it is, so its types are in comments.

/** @typedef {{ role: string, content: string }} Message */
/** @typedef {{ delta: { content?: string, reasoning_content?: string }, finish_reason: string | null }} Choice */
/**
 * @typedef {{ device: string, budget: number | null, in_use: number, paged_in: number, tokens: number,
 *   running: number, waiting: number, blocks: [number, number][] }} Picture
 */

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} kind
 */
function element(id, kind) {
  const found = document.getElementById(id);
  if (!(found instanceof kind)) throw new Error(`the page has no #${id}`);
  return found;
}

const form = element("form", HTMLFormElement);
const field = element("message", HTMLTextAreaElement);
const log = element("log", HTMLElement);
const notice = element("notice", HTMLElement);
const send = element("send", HTMLButtonElement);
const stopButton = element("stop", HTMLButtonElement);

/** @type {Message[]} */
let messages = [];
/** @type {AbortController | undefined} */
let reply;
/** @type {Picture | undefined} */
let lastPicture;
let bytesPerToken = 0;

/**
 * @param {string} path
 * @param {RequestInit} [options]
 */
async function request(path, options) {
  const headers = { Authorization: `Bearer ${element("key", HTMLInputElement).value}` };
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) element("key-field", HTMLElement).hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

/**
 * @param {Response} response
 * @returns {AsyncGenerator<Choice>}
 */
async function* choices(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read = await reader?.read(); read && !read.done; read = await reader?.read()) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((it) => it.startsWith("data: {"))) {
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield* event.choices;
    }
  }
}

/**
 * @param {string} className
 * @param {string} textContent
 */
function paragraph(className, textContent = "") {
  return log.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
}

/** @param {AbortController | undefined} running */
function setReply(running) {
  reply = running;
  send.disabled = Boolean(running);
  stopButton.disabled = !running;
}

/** @param {string} content */
async function ask(content) {
  const chat = messages;
  const [question, reasoning, answer] = [
    paragraph("user", content),
    paragraph("reasoning"),
    paragraph("answer"),
  ];
  const body = JSON.stringify({ messages: [...chat, { role: "user", content }], stream: true });
  const stopper = new AbortController();
  /** Why the reply is unfinished, if it is. */
  let cut = "";
  setReply(stopper);
  [notice.textContent, field.value] = ["", ""];
  field.focus();
  try {
    const response = await request("v1/chat/completions", { method: "POST", body, signal: stopper.signal });
    for await (const { delta, finish_reason } of choices(response)) {
      reasoning.textContent += delta.reasoning_content ?? "";
      answer.textContent += delta.content ?? "";
      if (finish_reason === "length") cut = "The reply was cut at its limit.";
      log.scrollTop = log.scrollHeight;
    }
  } catch (error) {
    cut = stopper.signal.aborted ? "You stopped the reply." : "An error ended the reply.";
    if (!stopper.signal.aborted) notice.textContent = error instanceof Error ? error.message : String(error);
  }
  if (answer.textContent || reasoning.textContent) {
    chat.push({ role: "user", content }, { role: "assistant", content: answer.textContent ?? "" });
    // The log may have been cleared meanwhile.
    if (cut && answer.isConnected) paragraph("cut", cut);
    log.scrollTop = log.scrollHeight;
  } else {
    for (const shown of [question, reasoning, answer]) shown.remove();
    field.value ||= content;
  }
  setReply(undefined);
}

/** @param {number} bytes */
function size(bytes) {
  return `${(bytes / 2 ** 20).toFixed(1)} MiB`;
}

/** @param {Picture} picture */
function draw(picture) {
  const bars = picture.blocks.map(([resident, total], at) => {
    const bar = document.createElement("div");
    bar.title = `${at ? `Layer ${at}` : "Embedding and head"}: ${size(resident)} of ${size(total)} on the device`;
    bar.style.setProperty("--resident", `${(100 * resident) / (total || 1)}%`);
    return bar;
  });
  element("blocks", HTMLElement).replaceChildren(...bars);
  if (lastPicture && picture.tokens > lastPicture.tokens) {
    bytesPerToken = (picture.paged_in - lastPicture.paged_in) / (picture.tokens - lastPicture.tokens);
  }
  lastPicture = picture;
  element("figures", HTMLElement).textContent = [
    picture.device,
    `${size(picture.in_use)}${picture.budget ? ` of ${size(picture.budget)}` : ""} in use`,
    `${size(bytesPerToken)} paged in for each token`,
    `${picture.running} running, ${picture.waiting} waiting`,
  ].join(" · ");
}

async function watch() {
  try {
    if (!lastPicture) {
      element("model", HTMLElement).textContent = (await (await request("v1/models")).json()).data[0].id;
    }
    draw(await (await request("pager")).json());
  } catch (error) {
    element("figures", HTMLElement).textContent = error instanceof Error ? error.message : String(error);
  }
  setTimeout(watch, reply ? 250 : 1000);
}

form.onsubmit = (event) => {
  event.preventDefault();
  if (!reply && field.value.trim()) ask(field.value);
};
// The second click of a double click finds Send turned off, and would take the focus from the field.
form.onmousedown = (event) => {
  if (event.target !== field) event.preventDefault();
};
stopButton.onclick = () => {
  reply?.abort();
  field.focus();
};
field.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  form.requestSubmit();
};
element("clear", HTMLButtonElement).onclick = () => {
  reply?.abort();
  messages = [];
  log.replaceChildren();
};
watch();
