// ONNX models, against what ONNX Runtime computes.

import assert from "node:assert/strict";
import { basename, dirname, join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { IS_FULL, NEEDS_FULL, NEEDS_REFERENCE, native, temporaryFolder } from "./support/machine.js";
import { cases, python } from "./support/onnx.js";

const MINILM = "Xenova/all-MiniLM-L6-v2";

/** A function that calls one of the page's checks. */
async function inPage(t, folder, options, needsScience = false) {
  const page = await (await browse(t, { folders: { "/onnx/": folder } })).open();
  return (name, ...values) =>
    page.evaluate(
      async ([options, needsScience, name, values]) => {
        if (needsScience) await import("/coracle/science.js");
        const coracle = await import("/coracle/onnx.js");
        globalThis.opened ??= await coracle.init(options);
        return (await import("/tests/page/onnx.js"))[name](coracle, ...values);
      },
      [options, needsScience, name, values],
    );
}

async function assertMatches(t, all, options, tolerance, needsScience) {
  const call = await inPage(t, dirname(all[0].path), options, needsScience);
  for (const it of all) {
    const { error, peak } = await call("largestError", `/onnx/${basename(it.path)}`, it);
    assert.ok(error <= tolerance, `${it.name} is off by ${error}`);
    assert.ok(options.device === "cpu" || peak <= 16 * 2 ** 20, `${it.name} took ${peak} bytes`);
  }
}

for (const device of ["cpu", "gpu"]) {
  const options = { device, gpuMemory: "16MiB" };

  test(`small models on the ${device}`, async (t) => {
    const written = cases("written", temporaryFolder());
    const [spectra, doubles] = [/^spectra/, /^doubles/].map((name) =>
      written.find((it) => name.test(it.name)),
    );
    await assertMatches(t, device === "cpu" ? [spectra, doubles] : [spectra], options, 1e-5, true);
    const all = written.filter((it) => it !== spectra && it !== doubles);
    await assertMatches(
      t,
      IS_FULL || device === "cpu" ? all : all.filter((_, at) => at % 4 === 0),
      options,
      1e-5,
    );
  });

  test(`external data, training and mistakes on the ${device}`, async (t) => {
    const folder = temporaryFolder();
    const [{ name }] = cases("external", folder);
    await (await inPage(t, folder, options))("usage", `/onnx/${name}`);
  });

  test(`MiniLM on the ${device}`, device === "cpu" ? NEEDS_REFERENCE : NEEDS_FULL, (t) =>
    assertMatches(
      t,
      cases(
        "model",
        join(native("coracle", "download", MINILM, "--file", "onnx/model.onnx"), "onnx/model.onnx"),
      ),
      options,
      1e-4,
    ),
  );

  test(`ResNet-18 on the ${device}`, NEEDS_FULL, async (t) => {
    const folder = temporaryFolder();
    python(process.env.CORACLE_PYTHON, "resnet.py", folder);
    await assertMatches(t, cases("model", join(folder, "resnet18.onnx")), options, 1e-4);
  });
}
