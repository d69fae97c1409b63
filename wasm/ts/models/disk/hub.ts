// The Hugging Face hub, as the variables of its own tools configure it.

import type { DownloadOptions } from "../../folders.js";
import { crypto, fs, os, path, process } from "./node.js";

/**
 * What the hub says of one file.
 * @internal
 */
export interface HubFile {
  address: string;
  etag: string;
  size: number;
}

/**
 * Whether a commit has a file. Some mirrors cannot tell, and some list a file that they do not serve.
 * @internal
 */
export type Description = { commit: string; remote: HubFile | undefined } | "doubtful" | "withheld";

interface Listing {
  commit: string;
  files: Set<string>;
}

/**
 * The hub answered, and said no. Any other failure may pass.
 * @internal
 */
export class Refusal extends Error {}

const MAX_REDIRECTS = 10;
/** Failures in a row that bring a file no further. */
const MAX_FRUITLESS_TRIES = 3;
const PATIENCE_MILLISECONDS = 30_000;

function variable(name: string): string | undefined {
  return process.env[name]?.trim() || undefined;
}

/** No shell has put in the values of `~` and `$NAME`, if the path comes from an .env file. */
function pathVariable(name: string): string | undefined {
  return variable(name)
    ?.replace(/^~(?=$|[/\\])/, os.homedir())
    .replace(/\$(\w+)|\$\{(\w+)\}/g, (whole, bare, braced) => process.env[bare ?? braced] ?? whole);
}

function isOn(name: string): boolean {
  return /^(1|on|yes|true)$/i.test(variable(name) ?? "");
}

function home(): string {
  const caches = pathVariable("XDG_CACHE_HOME") ?? path.join(os.homedir(), ".cache");
  return pathVariable("HF_HOME") ?? path.join(caches, "huggingface");
}

/** @internal */
export function cacheFolder(): string {
  return pathVariable("HF_HUB_CACHE") ?? pathVariable("HUGGINGFACE_HUB_CACHE") ?? path.join(home(), "hub");
}

/** @internal */
export function hubEndpoint(): string {
  return (variable("HF_ENDPOINT") ?? "https://huggingface.co").replace(/\/+$/, "");
}

async function token(): Promise<string | undefined> {
  if (isOn("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return undefined;
  const saved = pathVariable("HF_TOKEN_PATH") ?? path.join(home(), "token");
  // In a folder that is shared, the token may be another user's, and unreadable.
  return variable("HF_TOKEN") ?? (await fs.readFile(saved, "utf8").catch(() => undefined))?.trim();
}

/**
 * A commit or an etag becomes a file's name.
 * @internal
 */
export function isPlain(name: string | null | undefined): name is string {
  return /^[a-z0-9-]+$/i.test(name ?? "");
}

/** A large file's tag is its SHA-256, and a small one's its id in Git. Any other says nothing of the contents. */
function hasherFor({ etag, size }: HubFile) {
  if (/^[0-9a-f]{64}$/.test(etag)) return crypto.createHash("sha256");
  return /^[0-9a-f]{40}$/.test(etag) ? crypto.createHash("sha1").update(`blob ${size}\0`) : undefined;
}

/** @internal */
export class Hub {
  #listing: Promise<Listing | undefined> | undefined;

  private constructor(
    readonly endpoint: string,
    readonly headers: Headers,
    private readonly signal: AbortSignal | undefined,
  ) {}

  static async fromEnvironment(options: DownloadOptions): Promise<Hub> {
    const [headers, secret] = [new Headers(options.headers), await token()];
    if (secret && !headers.has("authorization")) headers.set("authorization", `Bearer ${secret}`);
    return new Hub(hubEndpoint(), headers, options.signal);
  }

  get isOffline(): boolean {
    return isOn(variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE");
  }

  /**
   * Each answer on the way, and the last one's address. Redirects are followed here, since the first answer
   * names the commit, and since no header may go on to another origin.
   */
  async #request(method: string, address: string, from: number, signal: AbortSignal): Promise<Response[]> {
    if (this.isOffline) throw new Error("HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE is set");
    const answers: Response[] = [];
    for (let url = new URL(address); answers.length <= MAX_REDIRECTS; ) {
      const headers = new Headers(url.origin === new URL(this.endpoint).origin ? this.headers : []);
      headers.set("accept-encoding", "identity");
      if (from > 0) headers.set("range", `bytes=${from}-`);
      const answer = await fetch(url, { method, headers, signal, redirect: "manual" });
      answers.push(answer);
      const location = answer.headers.get("location");
      // The hub has told all about a large file by the time that it points to its storage.
      const isDescribed = method === "HEAD" && answer.headers.has("x-linked-size");
      if (!location || answer.status < 300 || answer.status >= 400 || isDescribed) return answers;
      await answer.body?.cancel();
      url = new URL(location, url);
    }
    throw new Refusal("it redirects without end");
  }

  #orAborted(other: AbortSignal): AbortSignal {
    return AbortSignal.any(this.signal ? [this.signal, other] : [other]);
  }

  #patience(): AbortSignal {
    return this.#orAborted(AbortSignal.timeout(PATIENCE_MILLISECONDS));
  }

  /** Not every mirror has both forms of the question. */
  async #list(id: string, revision: string): Promise<Listing | undefined> {
    for (const suffix of ["", `/revision/${revision}`]) {
      const address = `${this.endpoint}/api/models/${id}${suffix}`;
      const answer = (await this.#request("GET", address, 0, this.#patience())).at(-1) as Response;
      const { sha, siblings } = (await answer.json().catch(() => undefined)) ?? {};
      if (isPlain(sha) && Array.isArray(siblings) && (revision === "main" || revision === sha))
        return { commit: sha, files: new Set(siblings.map((it) => it?.rfilename)) };
    }
    return undefined;
  }

  async describe(id: string, revision: string, file: string): Promise<Description> {
    const at = (commit: string) =>
      `${this.endpoint}/${id}/resolve/${commit}/${file.split("/").map(encodeURIComponent).join("/")}`;
    const answers = await this.#request("HEAD", at(revision), 0, this.#patience());
    const header = (name: string) => answers.map((it) => it.headers.get(name)).find(Boolean);
    const [last, commit] = [answers.at(-1) as Response, header("x-repo-commit")];
    if (last.status === 404) {
      if (last.headers.get("x-error-code") === "EntryNotFound" && isPlain(commit))
        return { commit, remote: undefined };
      // Any other 404 may come from a proxy, and other programs would believe for good what is noted of it.
      this.#listing ??= this.#list(id, revision);
      const listing = await this.#listing;
      if (listing)
        return listing.files.has(file) ? "withheld" : { commit: listing.commit, remote: undefined };
      if (revision !== "main") return "doubtful";
    }
    if ([401, 403, 404].includes(last.status)) {
      const advice = "check the name, or set HF_TOKEN if the model is private or gated";
      throw new Refusal(`there is no such model, or no access to it (${last.status}); ${advice}`);
    }
    if (last.status >= 400) throw new Error(`the hub answered ${last.status}`);
    const etag = (header("x-linked-etag") ?? last.headers.get("etag"))?.replace(/^W\/|"/g, "");
    const size = Number(header("x-linked-size") ?? last.headers.get("content-length") ?? Number.NaN);
    if (!isPlain(commit) || !isPlain(etag) || !Number.isSafeInteger(size))
      throw new Refusal(`${this.endpoint} does not answer as a hub does; check HF_ENDPOINT`);
    return { commit, remote: { address: at(commit), etag, size } };
  }

  /** The chunks of a file from some byte on, over one connection. */
  async *#chunks(file: HubFile, from: number): AsyncGenerator<Uint8Array> {
    const silence = new AbortController();
    const giveUp = () => silence.abort(new Error("the hub has gone silent"));
    let timer = setTimeout(giveUp, PATIENCE_MILLISECONDS);
    try {
      const answer = (await this.#request("GET", file.address, from, this.#orAborted(silence.signal))).at(-1);
      if (!answer?.ok || !answer.body) throw new Error(`the hub answered ${answer?.status}`);
      // A server without ranges sends all of it again.
      let known = answer.status === 206 ? 0 : from;
      for await (const chunk of answer.body as unknown as AsyncIterable<Uint8Array>) {
        clearTimeout(timer);
        yield chunk.subarray(known);
        known = Math.max(0, known - chunk.length);
        timer = setTimeout(giveUp, PATIENCE_MILLISECONDS);
      }
    } finally {
      clearTimeout(timer);
    }
  }

  /** All chunks of a file. It resumes after a break, and fails at the end if the hash is wrong. */
  async *download(file: HubFile, report: (done: number) => void): AsyncGenerator<Uint8Array> {
    const hasher = hasherFor(file);
    for (let done = 0, fruitless = 0; done < file.size; ) {
      const before = done;
      try {
        for await (const chunk of this.#chunks(file, done)) {
          hasher?.update(chunk);
          done += chunk.length;
          yield chunk;
          report(done);
        }
        if (done !== file.size) throw new Error("it is not as long as the hub said");
      } catch (error) {
        fruitless = done > before ? 0 : fruitless + 1;
        if (this.signal?.aborted || done > file.size || fruitless === MAX_FRUITLESS_TRIES) throw error;
        await new Promise((wake) => setTimeout(wake, 300 * fruitless));
      }
    }
    if (hasher && hasher.digest("hex") !== file.etag)
      throw new Error("it arrived corrupt: its hash is wrong");
  }
}
