// `coracle/science`, apart from its ops, which `conformance.test.js` has.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { browse } from "./support/chromium.js";
import { ROOT } from "./support/machine.js";

const lines = readFileSync(join(ROOT, "tests/python/science.jsonl"), "utf8").trim().split("\n");
const TRAINING = lines.map((it) => JSON.parse(it)).filter((it) => it.layer);

for (const device of ["cpu", "gpu"]) {
  for (const check of ["numberTypes", "factors", "transforms", "anomalies", "training"]) {
    test(`${check} on the ${device}`, async (t) => {
      const page = await (await browse(t)).open();
      await page.evaluate(
        async ([device, check, records]) => {
          const checks = await import("/tests/page/science.js");
          await checks[check](await checks.coracle.init({ device }), records);
        },
        [device, check, TRAINING],
      );
    });
  }
}

test("plain tensors keep an f64, and say what computes with it", async (t) => {
  const page = await (await browse(t)).open();
  await page.evaluate(async () => {
    const { init, tensor } = await import("/coracle/index.js");
    await init({ device: "gpu" });
    const x = tensor([0.1, NaN], { dtype: "f64" });
    const got = `${await x.flip(0).data()} ${await x.to("f32").data()} ${x.dot}`;
    if (got !== `NaN,0.1 ${Math.fround(0.1)},NaN undefined`) throw new Error(got);
    await import("/coracle/science.js");
    const message = await (async () => x.t())().catch(String);
    if (!String(message).includes("after coracle/science is imported")) throw new Error(message);
  });
});
