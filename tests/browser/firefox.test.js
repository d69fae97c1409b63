// Firefox: the small page, the tensor checks, a training step on WebGPU, and a cached model.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { temporaryFolder } from "./support/machine.js";
import { serve } from "./support/server.js";
import { nativeReply, writeModel } from "./support/tiny.js";

test("in Firefox", { timeout: 300_000 }, async (t) => {
  const [profile, model] = [temporaryFolder(), writeModel()];
  const server = await serve({ "/tiny/": model });
  const preferences = {
    "dom.webgpu.enabled": true,
    "gfx.webgpu.ignore-blocklist": true,
    // Its own background traffic ends at the test's server. Loopback addresses skip a proxy.
    "network.proxy.type": 1,
    ...Object.fromEntries(
      ["http", "ssl"].flatMap((kind) => [
        [`network.proxy.${kind}`, "127.0.0.1"],
        [`network.proxy.${kind}_port`, Number(new URL(server.url).port)],
      ]),
    ),
    "network.proxy.failover_direct": false,
    "network.captive-portal-service.enabled": false,
    "network.connectivity-service.enabled": false,
    "datareporting.policy.dataSubmissionEnabled": false,
  };
  writeFileSync(
    join(profile, "user.js"),
    Object.entries(preferences)
      .map((pair) => `user_pref(${JSON.stringify(pair).slice(1, -1)});\n`)
      .join(""),
  );
  const flags = ["--headless", "--no-remote", "--profile", profile, `${server.url}/tests/page/firefox.html`];
  const firefox = spawn(process.env.CORACLE_FIREFOX ?? "firefox-esr", flags, {
    stdio: "ignore",
    env: { ...process.env, HOME: profile },
  });
  t.after(async () => {
    if (firefox.kill()) await once(firefox, "exit");
    server.close();
  });
  const report = await server.report();
  t.diagnostic(
    `${report.smallPage}; training and the model ran on ${report.hasWebGpu ? "WebGPU" : "the CPU"}`,
  );
  assert.deepEqual(report.failures, []);
  assert.match(report.smallPage, /y = 3.00 x \+ 2.00/);
  assert.equal(report.smallPage.includes("WebGPU"), report.hasWebGpu);
  assert.deepEqual([report.tokens, report.cached], [nativeReply(model).tokens, 1]);
});
