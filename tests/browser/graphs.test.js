// Graphs, point clouds and compiled functions.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { temporaryFolder } from "./support/machine.js";
import { nativeReply, writeModel } from "./support/tiny.js";

for (const device of ["cpu", "gpu"]) {
  test(`graphs on the ${device}`, async (t) => {
    const page = await (await browse(t)).open();
    for (const check of ["points", "messages", "collating", "flow", "compiling"]) {
      await t.test(check, () =>
        page.evaluate(
          async ([device, check]) => {
            const coracle = await import("/coracle/graphs.js");
            globalThis.opened ??= await coracle.init({ device, gpuMemory: "8MiB" });
            await (await import("/tests/page/graphs.js"))[check](coracle, globalThis.opened);
          },
          [device, check],
        ),
      );
    }
  });
}

test("beside the models, in either order", async (t) => {
  const folder = writeModel({ folder: temporaryFolder() });
  const { open } = await browse(t, { folders: { "/tiny/": folder } });
  for (const order of [
    ["graphs", "models"],
    ["models", "graphs"],
  ]) {
    const got = await (await open()).evaluate(async (order) => {
      const all = {};
      for (const name of order) Object.assign(all, await import(`/coracle/${name}.js`));
      await all.init({ device: "cpu" });
      const tokens = [];
      const model = await all.loadModel("/tiny/", { device: "cpu" });
      for await (const { token } of model.generate("Hi", { maxTokens: 8 })) tokens.push(token);
      return [await all.forLoop(3, (x) => x.mul(2), all.ones([])).item(), tokens];
    }, order);
    assert.deepEqual(got, [8, nativeReply(folder).tokens]);
  }
});
