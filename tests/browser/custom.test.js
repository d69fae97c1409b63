// Custom ops, time slices, cancellation and the placement log.

import { test } from "node:test";
import { browse } from "./support/chromium.js";

for (const device of ["cpu", "gpu"]) {
  for (const check of ["customOps", "pacing", "placement"]) {
    test(`${check} on the ${device}`, async (t) => {
      const page = await (await browse(t)).open();
      await page.evaluate(
        async ([device, check]) => {
          const coracle = await import("/coracle/index.js");
          await (await import("/tests/page/custom.js"))[check](coracle, await coracle.init({ device }));
        },
        [device, check],
      );
    });
  }
}
