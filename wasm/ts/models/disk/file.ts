// Files on the disk, which are read by range.

import { fs } from "./node.js";

/**
 * As much of a `Blob` as wasm asks for. Node's own `openAsBlob` cuts sizes to 32 bits.
 * @internal
 */
export interface RangedFile {
  size: number;
  slice(start: number, end: number): { arrayBuffer(): Promise<ArrayBuffer> };
}

/**
 * A folder, as wasm opens it.
 * @internal
 */
export interface DiskFolder {
  name: string;
  open(file: string): Promise<RangedFile | undefined>;
  /** The files that are on the disk. */
  names(): Promise<string[]>;
}

/**
 * Lets a missing file be `undefined`, and no other failure.
 * @internal
 */
export function ifMissing(error: NodeJS.ErrnoException): undefined {
  if (error.code !== "ENOENT" && error.code !== "ENOTDIR") throw error;
}

/**
 * A file's name may come from a model's index, which is not to be trusted.
 * @internal
 */
export function checkName(file: string): void {
  if (file.split(/[/\\]/).some((part) => !part || part === ".." || part.includes(":")))
    throw new Error("its name leads out of the model's folder");
}

/** @internal */
export async function openFile(path: string): Promise<RangedFile | undefined> {
  const first = await fs.stat(path).catch(ifMissing);
  if (!first?.isFile()) return undefined;
  const read = async (start: number, end: number): Promise<ArrayBuffer> => {
    const file = await fs.open(path);
    try {
      const now = await file.stat();
      if (now.size !== first.size || now.mtimeMs !== first.mtimeMs) throw new Error("it has changed");
      const bytes = new Uint8Array(end - start);
      for (let done = 0; done < bytes.length; ) {
        const { bytesRead } = await file.read(bytes, done, bytes.length - done, start + done);
        if (bytesRead === 0) throw new Error("it ends early");
        done += bytesRead;
      }
      return bytes.buffer;
    } finally {
      await file.close();
    }
  };
  return { size: first.size, slice: (start, end) => ({ arrayBuffer: () => read(start, end) }) };
}
