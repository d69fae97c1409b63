import * as check from "../check.js";
import { checkSignal } from "../folders.js";
import { Resource, type Slot } from "../resource.js";
import { type Loaded, type LoadOptions, load, Model, type ModelSource } from "./load.js";
import { explainMissing } from "./missing.js";
import { explained, loadSchemas, type Schemas } from "./schema.js";
import { Steps } from "./steps.js";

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
  /** Draws only from the tokens that are at least so many times as likely as the likeliest. */
  minP?: number;
  /** Above 1, tokens of the prompt and the reply become less likely. The model's files have the default. */
  repetitionPenalty?: number;
  /** It is taken off the logit of each token that the reply has already; from -2 to 2. */
  presencePenalty?: number;
  /** The same, for each time that the reply has it. */
  frequencyPenalty?: number;
  /** Adds from -100 to 100 to the logits of some tokens. */
  logitBias?: Readonly<Record<number, number>>;
  /** The reply ends before the first of these texts. */
  stop?: string | readonly string[];
  /** Has each piece tell its log probability, and those of so many of the likeliest tokens, up to 20. */
  logprobs?: number;
  /** Holds the reply to a JSON schema. */
  jsonSchema?: object;
  /** Makes the draws repeatable. */
  seed?: number;
  /** Continues a string as it is, without the chat template. */
  raw?: boolean;
  /** Ends the iteration at once, even during a long prompt, and without an error. */
  signal?: AbortSignal;
}

/** One step of a reply. */
export interface Piece {
  token: number;
  /** The text that the token completes. It is empty in the middle of a character. */
  text: string;
  /** On the last piece: `end` for an end token or a stop string, and `length` at `maxTokens` or a full context. */
  stop: "end" | "length" | undefined;
  /** With the option `logprobs`: the model's own, before the temperature and any penalty. */
  logprob?: number;
  topLogprobs?: { token: number; logprob: number }[];
}

/** In the order in which the wasm module numbers them. */
const SETTINGS = [
  "topK",
  "topP",
  "minP",
  "repetitionPenalty",
  "presencePenalty",
  "frequencyPenalty",
  "logprobs",
] as const;
const OPTIONS = [
  ...SETTINGS,
  "maxTokens",
  "temperature",
  "logitBias",
  "stop",
  "jsonSchema",
  "seed",
  "raw",
  "signal",
];

/** Each key, and then its value. */
function settingsOf(options: GenerateOptions): Float64Array {
  const { logitBias = {} } = options;
  if (logitBias?.constructor !== Object) check.refuse("generate: logitBias", "a plain object", logitBias);
  const biases = Object.entries(logitBias).flatMap(([token, bias]) => [
    check.count("generate: a token of logitBias", Number(token)),
    check.number("generate: a logit bias", bias),
  ]);
  const others = SETTINGS.flatMap((name, at) => {
    const checked = name === "topK" || name === "logprobs" ? check.limit : check.number;
    return options[name] === undefined ? [] : [-1 - at, checked(`generate: ${name}`, options[name])];
  });
  return new Float64Array([...biases, ...others]);
}

function pieceOf([token, text, isCut, ...scores]: [number, string, boolean | undefined, ...number[]]): Piece {
  const piece: Piece = { token, text, stop: isCut === undefined ? undefined : isCut ? "length" : "end" };
  if (scores.length === 0) return piece;
  const score = (at: number) => scores[at] ?? Number.NaN;
  const likely = (_: unknown, at: number) => ({ token: score(2 * at + 1), logprob: score(2 * at + 2) });
  return { ...piece, logprob: score(0), topLogprobs: Array.from({ length: scores.length >> 1 }, likely) };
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

/** A model that generates text. */
export class LanguageModel extends Model {
  /** The most tokens in a prompt and its reply. */
  readonly contextLength: number;
  readonly hasChatTemplate: boolean;
  /** The KV cache of the last reply. The next computes only what its prompt does not share. */
  #spare: Part | undefined;
  #schemas: Schemas | undefined;
  readonly #wasmFolder: Loaded["wasmFolder"];

  /** Use `loadModel`. */
  constructor(loaded: Loaded, contextLength: number, hasChatTemplate: boolean) {
    super(loaded);
    this.#wasmFolder = loaded.wasmFolder;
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
    check.options("generate", options, OPTIONS);
    const {
      maxTokens,
      temperature = 0,
      stop = [],
      jsonSchema,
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
    const stops = [stop].flat().map((it) => check.text("generate: a stop string", it));
    if (jsonSchema !== undefined) {
      this.#schemas ??= await loadSchemas(this.#wasmFolder, wasm.vocabulary(this.handle));
    }
    const handle = wasm.newSampling(
      check.number("generate: temperature", temperature),
      check.count("generate: seed", seed),
      settingsOf(options),
    );
    const sampling = new Part({ wasm, handle });
    const writer = this.#spare ?? new Part({ wasm, handle: wasm.newWriter(this.handle) });
    this.#spare = undefined;
    try {
      // A step that is left running may still ask it, so it is left to the garbage collector.
      const guide =
        jsonSchema === undefined
          ? undefined
          : explained(() => this.#schemas?.guide(JSON.stringify(jsonSchema)));
      const [ids, allowed] = [new Uint32Array(tokens), guide?.allowed.bind(guide)];
      await wasm.startReply(this.handle, writer.handle, ids, limit, sampling.handle, stops, allowed);
      const [steps, step] = [Steps.on(this.device), () => wasm.nextToken(writer.handle)];
      for (let isFirst = true; !signal?.aborted; isFirst = false) {
        const next = await (isFirst
          ? steps.takeFirst(step, signal, this.ownsDevice)
          : steps.take(step, signal));
        if (!next) return;
        yield pieceOf(next);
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
    this.#schemas?.free();
    this.#schemas = undefined;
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
  ).catch(async (error) => {
    throw await explainMissing(error, source, options);
  });
  return new LanguageModel(loaded, contextLength, hasChatTemplate);
}
