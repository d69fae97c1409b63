// What the pages share.

import type { DeviceOptions } from "coracle";

/** The page's address can override settings, as in `?device=gpu`. */
export const query = new URLSearchParams(location.search);
export const chosenDevice = (query.get("device") ?? "auto") as DeviceOptions["device"];

export function element<Kind extends Element = HTMLElement>(id: string): Kind {
  return document.querySelector(`#${id}`) as Kind;
}

export function show(id: string, text: string | number): void {
  element(id).textContent = String(text);
}

export function showStatus(text: string, isFailure = false): void {
  show("status", text);
  element("status").classList.toggle("failed", isFailure);
}
