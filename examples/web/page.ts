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

export function log(line: string): void {
  element("log").append(`${line}\n`);
}

/** Runs work that writes to the log and gives a status. Meanwhile all buttons are off. */
export async function runWithLog(work: () => Promise<string>): Promise<void> {
  const enable = (isOn: boolean) => {
    for (const button of Array.from(document.querySelectorAll("button"))) button.disabled = !isOn;
  };
  enable(false);
  show("log", "");
  showStatus("Running…");
  await work().then(showStatus, (error) => showStatus(error.message, true));
  enable(true);
}
