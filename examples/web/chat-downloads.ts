// Tells the visitor of the chat page whether a model has to be downloaded.

export const USUAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const USUAL_SIZE = "270 MB";

/** The cache knows how much it holds of a model, and this key how much that was when the model loaded. */
function keyOf(model: string): string {
  return `coracle-chat-bytes ${model}`;
}

export function megabytes(bytes: number): string {
  return `${(bytes / 1e6).toFixed(bytes < 1e7 ? 1 : 0)} MB`;
}

export function noteWholeSize(model: string, bytes: number): void {
  try {
    localStorage.setItem(keyOf(model), String(bytes));
  } catch {
    // A browser that forbids storage keeps no model either.
  }
}

export function describeDownload(model: string, cachedBytes: number): string {
  if (cachedBytes === 0) {
    const size = model === USUAL_MODEL ? ` of ${USUAL_SIZE}` : "";
    return `It is a download${size}, which is kept for your next visit.`;
  }
  const wholeBytes = Number(localStorage.getItem(keyOf(model)) ?? Infinity);
  return cachedBytes >= wholeBytes
    ? `The model is here already: this browser has kept its ${megabytes(cachedBytes)}.`
    : `This browser has ${megabytes(cachedBytes)} of the model, and downloads only what is missing.`;
}
