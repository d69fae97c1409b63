// Runs recorded cases through the public JS API. The format is that of `cargo xtask conformance`.

import { moreAdapters } from "./conformance-more.js";

// In a page, the address of this script says which entry of the package it runs them through.
const [coracle, SIGNATURES] = globalThis.underTest ?? [
  await import(`/coracle/${new URL(import.meta.url).search.slice(1)}.js`),
  await (await fetch("/generated/signatures.json")).json(),
];

const { Tensor, full, grad, tensor, where } = coracle;
const FUNCTIONS = { ...coracle, ...coracle.linalg, ...coracle.fft };

const camelCase = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());

/** JSON.parse would make 2.0 an integer, and so lose the dtype of a result. */
function parse(line) {
  return JSON.parse(line, (key, value, { source }) =>
    ["other", "exponent", "input"].includes(key) && Number.isInteger(value) && /[.e]/.test(source)
      ? { float: source, isOperand: true }
      : value,
  );
}

function elements({ dtype, data }) {
  const { buffer } = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const arrays = { f64: Float64Array, i32: Int32Array, i64: BigInt64Array, bool: Uint8Array };
  return new (arrays[dtype] ?? Float32Array)(buffer);
}

/** With `isStrided`, a view with an offset, gaps, and its dimensions stored in reverse. */
function load(json, isStrided) {
  if (json.dtype === "c64")
    return load({ ...json, dtype: "f32", shape: [...json.shape, 2] }, isStrided).viewAsComplex();
  const values = elements(json);
  if (!isStrided) return tensor(values, { shape: json.shape, dtype: json.dtype });
  const stored = new values.constructor(2 * values.length).fill(
    { f32: NaN, f64: NaN, i64: 1n }[json.dtype] ?? 1,
  );
  for (const [index, value] of values.entries()) {
    let [rest, place] = [index, 0];
    for (const size of json.shape.toReversed())
      [rest, place] = [Math.floor(rest / size), place * size + (rest % size)];
    stored[2 * place + 1] = value;
  }
  const reversed = json.shape.map((_, dim) => dim).reverse();
  return tensor(stored, { shape: [...json.shape.toReversed(), 2], dtype: json.dtype })
    .select(-1, 1)
    .permute(reversed);
}

/** Calls an op with arguments by name. One that it does not take is an error. */
function call(name, { input, ...named }) {
  const signature = SIGNATURES.find((it) => it.name === name);
  if (!signature) throw new Error(`the op ${name} is unknown`);
  const positional = signature.positional.map((key) => (key === "input" || key === "a" ? input : named[key]));
  const options = Object.entries(named).filter(([key]) => !signature.positional.includes(key));
  const values = options.length > 0 ? [...positional, Object.fromEntries(options)] : positional;
  return signature.isMethod ? input[name](...values) : FUNCTIONS[name](...values);
}

const scaled = (other, alpha) => (alpha === undefined ? other : asTensor(other).mul(alpha));
const asTensor = (it) =>
  it instanceof Tensor ? it : full([], it, { dtype: Number.isInteger(it) ? "i32" : "f32" });
const asNumber = (it) => (it instanceof Tensor ? it.item() : it);
const MORE_ADAPTERS = moreAdapters(coracle, call, asTensor);
const isEmpty = (list) => Array.isArray(list) && list.length === 0;
const maxPool =
  (name) =>
  ({ returnIndices, ...rest }) =>
    call(returnIndices ? `${name}WithIndices` : name, rest);
// Ours are always stable.
const sorting =
  (name) =>
  ({ stable: _, ...rest }) =>
    call(name, rest);
// PyTorch takes an empty list to mean no dimension here.
const logical = (name) => (args) => (isEmpty(args.dim) ? args.input.ne(0) : call(name, args));

/** Where the JS API has another form than PyTorch's. */
const ADAPTERS = {
  add: ({ alpha, other, ...rest }) => call("add", { ...rest, other: scaled(other, alpha) }),
  sub: ({ alpha, other, ...rest }) => call("sub", { ...rest, other: scaled(other, alpha) }),
  indexAdd: ({ alpha, src, ...rest }) => call("indexAdd", { ...rest, src: scaled(src, alpha) }),
  where: ({ condition, input, other }) => where(condition, input, other),
  embedding: ({ indices, ...rest }) => call("embedding", { ...rest, input: indices }),
  searchsorted: ({ boundaries, input, ...rest }) =>
    call("searchsorted", { ...rest, input: boundaries, values: asTensor(input) }),
  narrow: async ({ start, ...rest }) => call("narrow", { ...rest, start: await asNumber(start) }),
  squeeze: (args) => (isEmpty(args.dim) ? args.input : call("squeeze", args)),
  split: ({ size, ...rest }) =>
    Array.isArray(size) ? call("splitWithSizes", { ...rest, sizes: size }) : call("split", { ...rest, size }),
  repeatInterleave: (args) =>
    call(args.repeats instanceof Tensor ? "repeatInterleaveBy" : "repeatInterleave", args),
  oneHot: async ({ numClasses = -1, ...rest }) =>
    call("oneHot", {
      ...rest,
      numClasses: numClasses < 0 ? (await rest.input.amax().item()) + 1 : numClasses,
    }),
  unique: async ({ returnInverse, returnCounts, ...rest }) =>
    (await call("unique", rest)).filter((_, at) => [true, returnInverse, returnCounts][at]),
  adaptiveAvgPool2d: ({ outputSize, ...rest }) =>
    call("adaptiveAvgPool2d", { ...rest, outputSize: [outputSize].flat().map((it) => it ?? -1) }),
  // The momentum affects only the running statistics, which are no output.
  batchNorm: ({ training, momentum: _, runningMean, runningVar, ...rest }) =>
    training ? call("batchNormTrain", rest)[0] : call("batchNorm", { ...rest, runningMean, runningVar }),
  interpolate({ recomputeScaleFactor, ...rest }) {
    if (!recomputeScaleFactor || rest.size) return call("interpolate", rest);
    const factors = [rest.scaleFactor].flat();
    return call("interpolate", {
      ...rest,
      size: rest.input.shape.slice(2).map((size, at) => Math.floor(size * factors[at % factors.length])),
    });
  },
  // Heads are grouped whenever their numbers differ.
  scaledDotProductAttention: ({ enableGqa: _, ...rest }) => call("scaledDotProductAttention", rest),
  ...Object.fromEntries([
    ...["maxPool1d", "maxPool2d", "maxPool3d"].map((name) => [name, maxPool(name)]),
    ...["sort", "argsort"].map((name) => [name, sorting(name)]),
    ...["all", "any"].map((name) => [name, logical(name)]),
  ]),
};

async function compare(label, got, want, { atol, rtol }) {
  // Outside the family of that name, a file has PyTorch's int64 as i32.
  const dtype = got.dtype === "i64" && want.dtype === "i32" ? "i64" : want.dtype;
  if (String(got) !== `Tensor(${dtype} [${want.shape.join(", ")}])`)
    throw new Error(`${label} is ${got}, not ${want.dtype} [${want.shape}]`);
  const values = Array.from(await got.data(), want.dtype === "i64" ? BigInt : Number);
  const wanted = elements(want);
  const slack = (it) => (/^[fc]/.test(want.dtype) && Number.isFinite(it) ? atol + rtol * Math.abs(it) : 0);
  const at = wanted.findIndex(
    (it, at) => !(Object.is(values[at], it) || Math.abs(Number(values[at] - it)) <= slack(it)),
  );
  if (at >= 0) throw new Error(`${label} has ${values[at]} at ${at}, not ${wanted[at]}`);
}

async function check(recorded, isStrided) {
  const [gradients, leaves, args] = [Object.entries(recorded.grad ?? {}), {}, {}];
  function decode(name, json) {
    if (Array.isArray(json)) return json.map((item, at) => decode(`${name}.${at}`, item));
    if (json?.isOperand) return full([], Number(json.float));
    if (json?.float) return Number(json.float.replace("inf", "Infinity"));
    if (!json?.dtype) return json;
    const loaded = load(json, isStrided);
    leaves[name] = recorded.grad?.[name] ? loaded.withGrad() : loaded;
    return leaves[name];
  }
  for (const [name, json] of Object.entries(recorded.args)) args[camelCase(name)] = decode(name, json);

  const name = camelCase(recorded.op);
  const outputs = [await (ADAPTERS[name] ?? MORE_ADAPTERS[name] ?? call.bind(null, name))(args)].flat();
  if (outputs.length !== recorded.out.length)
    throw new Error(`it gave ${outputs.length} outputs, not ${recorded.out.length}`);
  const checks = outputs.map((output, at) => [`output ${at}`, output, recorded.out[at]]);
  if (gradients.length > 0) {
    const gradOutputs = recorded.cotangent.filter(Boolean).map((json) => load(json, isStrided));
    const found = grad(
      outputs.filter((_, at) => recorded.cotangent[at]),
      gradients.map(([key]) => leaves[key]),
      { gradOutputs },
    );
    checks.push(...gradients.map(([key, want], at) => [`the gradient of ${key}`, found[at], want]));
  }
  await coracle.evaluate(checks.map(([, got]) => got));
  for (const [label, got, want] of checks) await compare(label, got, want, recorded);
}

/** Returns the failures. Each case runs with dense inputs, and if asked with strided ones too. */
export async function run(lines, alsoStrided) {
  const failures = [];
  for (const recorded of lines.map(parse)) {
    for (const isStrided of alsoStrided ? [false, true] : [false]) {
      await check(recorded, isStrided).catch((error) =>
        failures.push(`${recorded.id}${isStrided ? " (strided)" : ""}: ${error.message}`),
      );
    }
  }
  return failures;
}
