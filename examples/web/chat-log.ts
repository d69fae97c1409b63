// The conversation of the chat page: what is shown, and what the model is told.

import type { Message } from "coracle/models";
import { element } from "./page.js";

const log = element("log");

export const messages: Message[] = [];
/** The reply that is being written. */
let reply: HTMLElement | undefined;

function add(className: Message["role"] | "cut", textContent: string): HTMLElement {
  const paragraph = log.appendChild(Object.assign(document.createElement("p"), { className, textContent }));
  log.scrollTop = log.scrollHeight;
  return paragraph;
}

export function beginReply(question: string): void {
  messages.push({ role: "user", content: question });
  add("user", question);
  reply = add("assistant", "");
}

export function extendReply(text: string): void {
  reply?.append(text);
  log.scrollTop = log.scrollHeight;
}

/** `cut` says why the reply is unfinished. If it has no text, its question is taken back and returned. */
export function endReply(cut?: string): string {
  const ended = reply;
  reply = undefined;
  if (!ended) return "";
  if (ended.textContent) {
    messages.push({ role: "assistant", content: ended.textContent });
    if (cut) add("cut", cut);
    return "";
  }
  ended.previousElementSibling?.remove();
  ended.remove();
  return messages.pop()?.content ?? "";
}

export function clearLog(): void {
  messages.length = 0;
  log.replaceChildren();
}
