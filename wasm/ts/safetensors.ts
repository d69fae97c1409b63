// The safetensors format: eight bytes of header length, a JSON header, and the tensors' data.
// The Rust reader would bring a JSON parser, and make the wasm files a quarter larger.

import * as check from "./check.js";
import { tensor } from "./create.js";
import { type Device, deviceOr } from "./device.js";
import { CoracleError } from "./errors.js";
import { DType } from "./generated/words.js";
import { checkTensor, Tensor } from "./tensor.js";

/** A file, its bytes, or its address. */
export type FileSource = Blob | BufferSource | string | URL;

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

interface Header {
  file: Blob;
  /** Where the data begins. */
  start: number;
  entries: [string, Entry][];
  metadata: Record<string, string>;
}

/** The format's own limit. */
const MAX_HEADER_BYTES = 100_000_000;
const MAX_RANK = 32;

/** The types that coracle lacks. */
const CONVERTED = {
  F64: Float64Array,
  U64: BigUint64Array,
  I16: Int16Array,
  U16: Uint16Array,
  I8: Int8Array,
};

function elementSize(dtype: string): number {
  return Number(/\d+/.exec(dtype)?.[0] ?? 8) / 8;
}

function isCounts(list: unknown): list is number[] {
  return Array.isArray(list) && list.every((it) => Number.isSafeInteger(it) && it >= 0);
}

function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !Array.isArray(value);
}

async function open(source: FileSource): Promise<Blob> {
  if (source instanceof Blob) return source;
  if (typeof source !== "string" && !(source instanceof URL)) return new Blob([source]);
  const response = await fetch(source);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return response.blob();
}

async function readHeader(file: Blob): Promise<Header> {
  function ensure(holds: unknown, problem: string): asserts holds {
    if (!holds) throw new Error(`the file is damaged (${problem}); download or export it again`);
  }
  ensure(file.size >= 8, "it is truncated");
  const start = 8 + Number(new DataView(await file.slice(0, 8).arrayBuffer()).getBigUint64(0, true));
  ensure(
    start <= MAX_HEADER_BYTES,
    "it has no safetensors header, and may be a web page or a Git LFS pointer",
  );
  ensure(start <= file.size, "it is truncated");
  const bytes = await file.slice(8, start).arrayBuffer();
  let header: unknown;
  try {
    header = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(bytes));
  } catch {}
  ensure(isObject(header), "its header is corrupt");
  const { __metadata__: given, ...tensors } = header;
  const metadata = given ?? {};
  ensure(
    isObject(metadata) && Object.values(metadata).every((it) => typeof it === "string"),
    "its metadata is corrupt",
  );

  const entries = Object.entries(tensors) as [string, Entry][];
  for (const [name, it] of entries) {
    const isSound =
      typeof it?.dtype === "string" &&
      isCounts(it.shape) &&
      isCounts(it.data_offsets) &&
      it.data_offsets.length === 2;
    ensure(isSound, `its header is corrupt at ${name}`);
    ensure(it.shape.length <= MAX_RANK, `${name} has over ${MAX_RANK} dimensions`);
  }
  // The tensors must tile the data exactly.
  entries.sort(([, { data_offsets: a }], [, { data_offsets: b }]) => a[0] - b[0] || a[1] - b[1]);
  let end = 0;
  for (const [name, { dtype, shape, data_offsets }] of entries) {
    ensure(data_offsets[0] === end, `its header is corrupt at ${name}`);
    end += shape.reduce((product, size) => product * size, elementSize(dtype));
    ensure(data_offsets[1] === end, `its header is corrupt at ${name}`);
  }
  ensure(
    start + end === file.size,
    start + end > file.size ? "it is truncated" : "bytes follow its last tensor",
  );
  return { file, start, entries, metadata: metadata as Record<string, string> };
}

/**
 * Opens a safetensors file. Each tensor stays in it until an op needs it, so the file may be larger
 * than wasm memory, and must not change. f64 is read at once as f32, with a warning, u64 as i64, and
 * short integers as i32. A tensor that cannot be loaded throws only when it is asked for.
 */
export async function loadSafetensors(
  source: FileSource,
  options: { device?: Device } = {},
): Promise<{ tensors: Record<string, Tensor>; metadata: Record<string, string> }> {
  check.options("loadSafetensors", options, ["device"]);
  const device = deviceOr("loadSafetensors: device", options.device);
  const isAddress = typeof source === "string" || source instanceof URL;
  if (!(isAddress || source instanceof Blob || source instanceof ArrayBuffer || ArrayBuffer.isView(source))) {
    check.refuse("a file", "a Blob, bytes or a URL", source);
  }
  const name = isAddress ? String(source) : ((source as File).name ?? "the safetensors file");
  const failure = (place: string, error: unknown) =>
    new CoracleError("file", `${place}: ${(error as Error).message}`);
  const { file, start, entries, metadata } = await open(source)
    .then(readHeader)
    .catch((error) => Promise.reject(failure(name, error)));

  async function load({ dtype, shape, data_offsets: [from, to] }: Entry): Promise<Tensor> {
    const own = DType.find((it) => it.toUpperCase() === dtype);
    if (own) return Tensor.inFile(name, file, start + from, shape, own, device);
    if (!Object.hasOwn(CONVERTED, dtype))
      throw new Error(`its dtype ${dtype} is not supported; use 16- or 32-bit weights`);
    if (dtype === "F64") console.warn(`${name} holds f64 numbers, which are rounded to f32`);
    return tensor(new CONVERTED[dtype as "F64"](await file.slice(start + from, start + to).arrayBuffer()), {
      shape,
      device,
      ...(dtype === "F64" && { dtype: "f32" }),
    });
  }
  const tensors = {};
  for (const [key, entry] of entries) {
    const property = await load(entry).then(
      (value) => ({ value, writable: true }),
      (error) => ({
        get() {
          throw failure(`${name}: ${key}`, error);
        },
      }),
    );
    Object.defineProperty(tensors, key, { ...property, enumerable: true, configurable: true });
  }
  return { tensors, metadata };
}

/** A safetensors file with these tensors, as they are at the call. */
export async function saveSafetensors(
  tensors: Record<string, Tensor>,
  metadata: Record<string, string> = {},
): Promise<Blob> {
  if (!isObject(metadata)) check.refuse("saveSafetensors: the metadata", "an object", metadata);
  for (const [key, text] of Object.entries(metadata))
    check.text(`saveSafetensors: the metadata ${key}`, text);
  // Widest first, so that every tensor is aligned.
  const named = namedTensors("saveSafetensors", tensors).sort(
    ([, a], [, b]) => elementSize(b.dtype) - elementSize(a.dtype),
  );
  if (Object.hasOwn(tensors, "__metadata__"))
    throw new CoracleError("invalid", "saveSafetensors: the name __metadata__ is taken");
  let end = 0;
  const entries = named.map(([name, { dtype, shape, numel }]) => {
    const start = end;
    end += numel * elementSize(dtype);
    return [name, { dtype: dtype.toUpperCase(), shape, data_offsets: [start, end] }];
  });
  const header = new Blob([JSON.stringify({ __metadata__: metadata, ...Object.fromEntries(entries) })]);
  const padding = " ".repeat(-header.size & 7);
  const data = await Promise.all(named.map(([, it]) => it.wasm.readTensor(it.handle)));
  return new Blob([BigUint64Array.of(BigInt(header.size + padding.length)), header, padding, ...data]);
}

/** @internal */
export function namedTensors(name: string, tensors: Record<string, Tensor>): [string, Tensor][] {
  check.options(name, tensors, Object.keys(tensors ?? {}));
  return Object.entries(tensors).map(([key, value]) => [key, checkTensor(`${name}: ${key}`, value)]);
}
