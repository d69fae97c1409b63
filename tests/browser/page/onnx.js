// The checks of `onnx.test.js`.

const DTYPES = { float: "f32", double: "f64", int64: "i64", int32: "i32", uint8: "u8" };

function decode({ values }) {
  return new Float64Array(Uint8Array.from(atob(values), (it) => it.charCodeAt(0)).buffer);
}

function same(got, want) {
  if (JSON.stringify(got) !== JSON.stringify(want))
    throw new Error(`${JSON.stringify(got)} is not ${JSON.stringify(want)}`);
}

async function refuses(work, words) {
  const message = await work().then(() => "it succeeded", String);
  if (!message.includes(words)) throw new Error(`${message} lacks ${words}`);
}

export async function largestError({ loadOnnx, tensor }, url, { inputs, outputs }) {
  const model = await loadOnnx(url);
  const given = model.inputs.map(({ name, type }) => [
    name,
    tensor(decode(inputs[name][0]), { shape: inputs[name][0].shape, dtype: DTYPES[type] }),
  ]);
  const results = await model.run(Object.fromEntries(given));
  let error = 0;
  for (const [at, { name }] of model.outputs.entries()) {
    same(results[name].shape, outputs[at].shape);
    const [got, want] = [await results[name].data(), decode(outputs[at])];
    error = want.reduce((most, it, at) => Math.max(most, Math.abs(it - Number(got[at]))), error);
  }
  const { peak } = model.device.stats();
  model.dispose();
  return { error, peak };
}

/** The model multiplies by the weight [[1, 2], [3, 4]], which lies in `data/weights.bin`. */
export async function usage({ autocast, clearCache, listCache, loadOnnx, noGrad, optim, tensor }, url) {
  const fetched = async (address) => (await fetch(new URL(address, new URL(url, location.href)))).blob();
  const files = { "net.onnx": await fetched(url), "data/weights.bin": await fetched("data/weights.bin") };
  const x = tensor([[1, 10]]);
  for (const source of [url, files]) {
    const model = await loadOnnx(source);
    same(model.inputs, [{ name: "x", type: "float", shape: ["N", 2] }]);
    same(await (await model.run({ x })).y.toArray(), [[31, 42]]);

    const rough = await autocast("bf16", () => model.run({ x: tensor([[257, 0]]) }));
    same(await rough.y.toArray(), [[256, 512]]);

    model.setRequiresGrad(true);
    same((await noGrad(() => model.run({ x }))).y.requiresGrad, false);
    const optimizer = new optim.SGD(model.parameters(), { lr: 0.5 });
    (await model.run({ x })).y.sum().backward();
    await optimizer.step();
    same(await model.stateDict().w.toArray(), [
      [0.5, 1.5],
      [-2, -1],
    ]);
    same(await (await model.run({ x })).y.toArray(), [[-19.5, -8.5]]);

    await refuses(() => model.run({ z: x }), "x: float [N, 2]");
    await refuses(() => model.run({ x: [1, 2] }), "TypeError");
    model.dispose();
    await refuses(() => model.run({ x }), "after dispose");
  }
  same((await listCache()).length, 1);
  await clearCache(url);
  same(await listCache(), []);
  await refuses(() => loadOnnx(URL.createObjectURL(files["net.onnx"])), "the file itself");
  await refuses(() => loadOnnx(files["net.onnx"]), "data/weights.bin, which is missing");
  await refuses(() => loadOnnx(new Uint8Array([1, 2, 3])), "no ONNX model");
  await refuses(() => loadOnnx("/onnx/gone.onnx"), "no file gone.onnx");
  await refuses(() => loadOnnx({}), "must end in .onnx");
  await refuses(() => loadOnnx(url, { signal: AbortSignal.abort() }), "AbortError");
}
