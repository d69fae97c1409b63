import * as check from "../check.js";
import { checkSignal } from "../folders.js";
import { Resource, type Slot } from "../resource.js";
import { type Loaded, type LoadOptions, load, Model, type ModelSource } from "./load.js";

export interface Message {
  role: "system" | "user" | "assistant";
  content: string;
}

export interface GenerateOptions {
  /** By default what the model's files say, or 256. */
  maxTokens?: number;
  /** How random the choice of each token is. The default, 0, always takes the likeliest. */
  temperature?: number;
  /** Draws only from so many of the likeliest tokens, or with 0 from all. The model's files have the default. */
  topK?: number;
  /** Draws only from the fewest tokens whose probabilities reach this. The model's files have the default. */
  topP?: number;
  /** Makes the draws repeatable. */
  seed?: number;
  /** Continues a string as it is, without the chat template. */
  raw?: boolean;
  /** Ends the iteration, without an error. */
  signal?: AbortSignal;
}

/** One step of a reply. */
export interface Piece {
  token: number;
  /** The text that the token completes. It is empty in the middle of a character. */
  text: string;
  /** On the last piece: `end` for an end token or a stop string, and `length` at `maxTokens` or a full context. */
  stop: "end" | "length" | undefined;
}

export interface LayerResidency {
  /** Such as `model.layers.3` or `model.embed_tokens`. */
  name: string;
  bytes: number;
  /** What stays in the device's memory. The rest is streamed for each token. */
  resident: number;
}

/** A KV cache or a way of sampling. */
class Part extends Resource {
  constructor(slot: Slot) {
    super(slot);
  }

  get [Symbol.toStringTag](): string {
    return "Model";
  }
}

/** `undefined` as soon as the signal is aborted. The work goes on, and its outcome is dropped. */
function unlessAborted<Result>(
  work: Promise<Result>,
  signal: AbortSignal | undefined,
): Promise<Result | undefined> {
  return new Promise((resolve, reject) => {
    const stop = () => resolve(undefined);
    signal?.addEventListener("abort", stop);
    work.then(resolve, reject).finally(() => signal?.removeEventListener("abort", stop));
  });
}

/** A model that generates text. */
export class LanguageModel extends Model {
  /** The most tokens in a prompt and its reply. */
  readonly contextLength: number;
  readonly hasChatTemplate: boolean;
  /** The KV cache of the last reply. The next computes only what its prompt does not share. */
  #spare: Part | undefined;

  /** Use `loadModel`. */
  constructor(loaded: Loaded, contextLength: number, hasChatTemplate: boolean) {
    super(loaded);
    this.contextLength = contextLength;
    this.hasChatTemplate = hasChatTemplate;
  }

  /** The tokens of a text as it is, or of the prompt that asks for the next message of a chat. */
  encode(input: string | readonly Message[]): number[] {
    if (!Array.isArray(input)) return [...this.wasm.encode(this.handle, check.text("a prompt", input))];
    const texts = Array.from(input, (it) => [
      check.text("a message's role", it?.role),
      check.text("a message's content", it?.content),
    ]);
    return [...this.wasm.encodeChat(this.handle, texts.flat())];
  }

  /** The text of some tokens, without the special ones. */
  decode(tokens: Iterable<number>): string {
    return this.wasm.decode(
      this.handle,
      Uint32Array.from(tokens, (token) => check.limit("decode: a token", token)),
    );
  }

  /** Answers a question, or the last message of a chat. Replies may run side by side. */
  async *generate(
    prompt: string | readonly Message[],
    options: GenerateOptions = {},
  ): AsyncGenerator<Piece, void, undefined> {
    check.options("generate", options, ["maxTokens", "temperature", "topK", "topP", "seed", "raw", "signal"]);
    const {
      maxTokens,
      temperature = 0,
      topK,
      topP,
      seed = Math.floor(Math.random() * 2 ** 53),
      raw = false,
      signal,
    } = options;
    checkSignal("generate", signal);
    const { wasm } = this;
    const isRaw = check.flag("generate: raw", raw);
    if (isRaw) check.text("generate: a raw prompt", prompt);
    const tokens = this.encode(
      typeof prompt === "string" && !isRaw ? [{ role: "user", content: prompt }] : prompt,
    );
    const limit =
      maxTokens === undefined
        ? (wasm.maxReplyLength(this.handle, tokens.length) ?? 256)
        : check.limit("generate: maxTokens", maxTokens);
    const handle = wasm.newSampling(
      check.number("generate: temperature", temperature),
      topK === undefined ? undefined : check.limit("generate: topK", topK),
      topP === undefined ? undefined : check.number("generate: topP", topP),
      check.count("generate: seed", seed),
    );
    const sampling = new Part({ wasm, handle });
    const writer = this.#spare ?? new Part({ wasm, handle: wasm.newWriter(this.handle) });
    this.#spare = undefined;
    try {
      await wasm.startReply(this.handle, writer.handle, new Uint32Array(tokens), limit, sampling.handle);
      while (!signal?.aborted) {
        const next = await unlessAborted(wasm.nextToken(this.handle, writer.handle), signal);
        if (!next) return;
        yield { token: next[0], text: next[1], stop: next[2] };
        // The CPU device never waits, so nothing else on this thread would get a turn.
        if (this.device.kind === "cpu") await nextTask();
      }
    } finally {
      sampling.dispose();
      if (this.#spare || this.isDisposed) this.device.freeing(() => writer.dispose());
      else this.#spare = writer;
    }
  }

  /** Where the weights are, layer by layer. */
  residency(): LayerResidency[] {
    const layers = new Map<string, LayerResidency>();
    for (const [weight, bytes, resident] of this.wasm.residency(this.handle)) {
      const name = /^.*?\.\d+(?=\.)|^.*(?=\.)/.exec(weight)?.[0] ?? weight;
      const sum = layers.get(name);
      layers.set(name, { name, bytes: bytes + (sum?.bytes ?? 0), resident: resident + (sum?.resident ?? 0) });
    }
    return [...layers.values()].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  }

  override dispose(): void {
    this.device.freeing(() => this.#spare?.dispose());
    super.dispose();
  }
}

/** Unlike a timer, it is not slowed in a hidden tab. */
function nextTask(): Promise<void> {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = () => resolve(port1.close());
    port2.postMessage(undefined);
  });
}

/**
 * Loads a language model. Downloaded weights are kept for the next visit, and are paged from there:
 * they are never whole in wasm memory. `contextLength` bounds the memory of the KV cache, and
 * `adapter` is the folder of a LoRA adapter.
 */
export async function loadModel(
  source: ModelSource,
  options: LoadOptions & { contextLength?: number; adapter?: ModelSource } = {},
): Promise<LanguageModel> {
  const context = check.limit("loadModel: contextLength", options?.contextLength ?? Infinity);
  const [loaded, contextLength, hasChatTemplate] = await load(
    "loadModel",
    source,
    options,
    ["contextLength", "adapter"],
    (wasm, settings, weights, device, adapter) =>
      wasm.loadLanguageModel(settings, weights, device, adapter, context),
  );
  return new LanguageModel(loaded, contextLength, hasChatTemplate);
}
