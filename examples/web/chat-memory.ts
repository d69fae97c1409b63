// The chat page's card about memory: the budget, the figures and the layers.

import type { LayerResidency } from "coracle/models";
import { element, show } from "./page.js";

const MIB = 2 ** 20;
/** The slider's stops, in MiB. One more, at its end, leaves the budget to the library. */
const BUDGETS = [64, 96, 128, 160, 192, 224, 256, 320, 384, 512, 768, 1024];
/** The usual model does not fit, so that there is paging to see. */
const GPU_BUDGET = 192;

export const slider = element<HTMLInputElement>("budget");

function mebibytes(bytes: number): string {
  return `${Math.round(bytes / MIB)} MiB`;
}

export function chosenBudget(): number | undefined {
  const size = BUDGETS[slider.valueAsNumber];
  return size && size * MIB;
}

function showBudget(): void {
  const budget = chosenBudget();
  const text = budget ? mebibytes(budget) : "automatic";
  show("budget-text", text);
  slider.setAttribute("aria-valuetext", text);
}

/** Paging makes the CPU many times slower, so there it is left to those who ask for it. */
export function suggestBudget(isCpu: boolean): void {
  slider.max = String(BUDGETS.length);
  slider.valueAsNumber = isCpu ? BUDGETS.length : BUDGETS.indexOf(GPU_BUDGET);
  showBudget();
}

export function showFigures(speed: number | undefined, peak: number, streamed: number): void {
  if (speed) show("speed", speed.toFixed(speed < 1 ? 2 : 1));
  show("peak", mebibytes(peak));
  show("streamed", mebibytes(streamed));
}

export function clearFigures(): void {
  for (const id of ["speed", "peak", "streamed"]) show(id, "–");
}

export function showLayers(layers: LayerResidency[]): void {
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

slider.addEventListener("input", showBudget);
