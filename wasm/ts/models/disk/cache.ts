// One model in the cache that the `coracle` command and huggingface_hub share. `native/src/hub/cache.rs` has the layout.

import type { DownloadOptions } from "../../folders.js";
import { checkName, type DiskFolder, ifMissing, openFile, type RangedFile } from "./file.js";
import { cacheFolder, type Description, type Hub, type HubFile, isPlain, Refusal } from "./hub.js";
import { crypto, fs, path } from "./node.js";

/** Node cannot take the other programs' locks. So a draft has a name of its own, and only a whole file is renamed. */
async function writeWhole(target: string, write: (draft: string) => Promise<void>): Promise<void> {
  const draft = `${target}.${crypto.randomUUID()}.incomplete`;
  await fs.mkdir(path.dirname(target), { recursive: true });
  try {
    await write(draft);
    await fs.rename(draft, target);
  } finally {
    await fs.rm(draft, { force: true });
  }
}

/** A draft that nothing has written to for so long belongs to a program that was killed. */
const ABANDONED_MILLISECONDS = 10 * 60_000;

async function removeAbandonedDrafts(folder: string): Promise<void> {
  for (const name of (await fs.readdir(folder).catch(ifMissing)) ?? []) {
    if (!/\.[0-9a-f-]{36}\.incomplete$/.test(name)) continue;
    const draft = path.join(folder, name);
    const written = (await fs.stat(draft).catch(ifMissing))?.mtimeMs ?? Date.now();
    // One that another user left may not be ours to remove.
    if (Date.now() - written > ABANDONED_MILLISECONDS) await fs.rm(draft).catch(() => {});
  }
}

function causeOf(error: unknown): string {
  const { message, cause } = error as Error;
  return cause instanceof Error ? cause.message : message;
}

/**
 * Like the command, it keeps to the commit that is cached, and asks the hub only for what that lacks.
 * @internal
 */
export class CachedModel implements DiskFolder {
  readonly #root: string;
  #commit: string | undefined;
  /** Why the hub is not asked again. */
  #outage: string | undefined;
  /** The files that were taken to be absent, though the hub has not said so. */
  readonly #unknown = new Set<string>();

  constructor(
    readonly name: string,
    readonly hub: Hub,
    private readonly options: DownloadOptions,
  ) {
    this.#root = path.join(cacheFolder(), `models--${name.replace("/", "--")}`);
  }

  async #cachedCommit(): Promise<string | undefined> {
    const text = this.#commit ?? (await fs.readFile(this.#at("refs/main"), "utf8").catch(ifMissing))?.trim();
    this.#commit ??= isPlain(text) ? text : undefined;
    return this.#commit;
  }

  #at(...parts: string[]): string {
    return path.join(this.#root, ...parts);
  }

  async names(): Promise<string[]> {
    const commit = await this.#cachedCommit();
    const listing = commit && fs.readdir(this.#at("snapshots", commit), { recursive: true }).catch(ifMissing);
    return ((await listing) || []).map((name) => name.replaceAll(path.sep, "/"));
  }

  /** Whether a commit has a file, if any program has recorded that. */
  async #isListed(commit: string, file: string): Promise<boolean | undefined> {
    for (const folder of [".coracle", "trees"]) {
      const read = fs.readFile(this.#at(folder, `${commit}.json`), "utf8");
      const listing = await read.then(JSON.parse).catch(() => undefined);
      if (listing?.format_version === 1 && listing.files) return Object.hasOwn(listing.files, file);
    }
    return (await openFile(this.#at(".no_exist", commit, file))) ? false : undefined;
  }

  async open(file: string): Promise<RangedFile | undefined> {
    checkName(file);
    const cached = await this.#cachedCommit();
    const found = cached ? await openFile(this.#at("snapshots", cached, file)) : undefined;
    if (found) {
      this.#report(file, found.size, found.size);
      return found;
    }
    const isListed = cached ? await this.#isListed(cached, file) : undefined;
    if (isListed === false) return undefined;
    const answer = await this.#ask(file);
    if (typeof answer === "object") return this.#keep(file, answer.commit, answer.remote);
    if (answer === "withheld" || (answer === "doubtful" && isListed))
      throw new Error("the hub lists it, but does not serve it");
    if (!cached || isListed)
      throw new Error(`it is not cached, and the hub cannot be asked (${this.#outage})`);
    this.#unknown.add(file);
    return undefined;
  }

  /** A sentence on the files that it may lack, if there are any. */
  gaps(): string | undefined {
    if (this.#unknown.size === 0) return undefined;
    const cause = this.#outage === undefined ? "does not say" : `cannot be asked (${this.#outage})`;
    return `${this.name} may also have ${[...this.#unknown].join(", ")}, but the hub ${cause}`;
  }

  async #ask(file: string): Promise<Description | undefined> {
    if (this.#outage !== undefined) return undefined;
    return this.hub.describe(this.name, this.#commit ?? "main", file).catch((error) => {
      // A model that is cached needs no access.
      if (this.options.signal?.aborted || (error instanceof Refusal && !this.#commit)) throw error;
      this.#outage = causeOf(error);
      return undefined;
    });
  }

  async #keep(file: string, commit: string, remote: HubFile | undefined): Promise<RangedFile | undefined> {
    if (this.#commit === undefined) {
      this.#commit = commit;
      // Other programs take a model that has no snapshot for corrupt.
      await fs.mkdir(this.#at("snapshots", commit), { recursive: true });
      await writeWhole(this.#at("refs/main"), (draft) => fs.writeFile(draft, commit));
    }
    if (commit !== this.#commit)
      throw new Error(`the hub has another version than the cache; run \`coracle download ${this.name}\``);
    if (!remote) {
      // It only saves a request, so a cache that is read-only goes without.
      await writeWhole(this.#at(".no_exist", commit, file), (draft) => fs.writeFile(draft, "")).catch(
        () => {},
      );
      return undefined;
    }
    const [blob, link] = [this.#at("blobs", remote.etag), this.#at("snapshots", commit, file)];
    const isNew = (await openFile(blob))?.size !== remote.size;
    if (isNew) {
      await removeAbandonedDrafts(path.dirname(blob));
      const chunks = this.hub.download(remote, (done) => this.#report(file, done, remote.size));
      await writeWhole(blob, (draft) => fs.writeFile(draft, chunks, { flush: true }));
    }
    const target = path.relative(path.dirname(link), blob);
    // Where links are not allowed, the snapshot holds the file itself. Other snapshots may link to an old blob.
    const place = (draft: string) => (isNew ? fs.rename(blob, draft) : fs.copyFile(blob, draft));
    await writeWhole(link, (draft) => fs.symlink(target, draft).catch(() => place(draft)));
    this.#report(file, remote.size, remote.size);
    return openFile(link);
  }

  #report(file: string, done: number, total: number): void {
    // Out of the download's way, so that an exception in it shows as one.
    queueMicrotask(() => this.options.onProgress?.({ file, done, total, cacheError: undefined }));
  }
}
