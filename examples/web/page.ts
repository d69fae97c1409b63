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

/** Has the button `open` show the picker `file`, and hands on what is picked. */
export function onFilesPicked(take: (files: [File, ...File[]]) => void): void {
  const picker = element<HTMLInputElement>("file");
  element("open").addEventListener("click", () => picker.click());
  picker.addEventListener("change", () => {
    const [first, ...rest] = Array.from(picker.files ?? []);
    // Otherwise picking the same file again would be no change.
    picker.value = "";
    if (first) take([first, ...rest]);
  });
}

/** An error in a visitor's words. The `cause`, which may list every tensor, goes to the console. */
export function wrongFile(file: File, problem: string, cause: unknown): Error {
  console.warn(cause);
  return new Error(`${file.name} ${problem}. Pick a file that this page saved.`);
}

export function missingWasm(cause: string): Error {
  return new Error(`The wasm file of this page could not be loaded (${cause}).`);
}

/** A panic in Rust settles no promise. It shows as an error that nothing catches. */
function uncaughtError(): Promise<never> {
  return new Promise((_, reject) => {
    window.onerror = (message) => reject(new Error(String(message)));
    window.onunhandledrejection = ({ reason }) => reject(reason);
  });
}

/** Runs work that writes to the log and gives a status. Meanwhile all buttons are off. An error goes to both. */
export async function runWithLog(work: () => Promise<string>): Promise<void> {
  const enable = (isOn: boolean) => {
    for (const button of Array.from(document.querySelectorAll("button"))) button.disabled = !isOn;
  };
  enable(false);
  show("log", "");
  showStatus("Running…");
  await Promise.race([work(), uncaughtError()]).then(showStatus, (error: Error) => {
    log(error.message);
    showStatus(error.message, true);
  });
  enable(true);
}
