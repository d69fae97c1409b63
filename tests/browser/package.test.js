// The package as its users get it: packed, and installed in an empty Vite project.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { pathToFileURL } from "node:url";
import { browse, passForReal } from "./support/chromium.js";
import { IS_FULL, ROOT, temporaryFolder } from "./support/machine.js";
import { blocksOf, PAGES, snippetsOf } from "./support/manual.js";
import { nativeReply, writeModel } from "./support/tiny.js";

test("in an empty Vite project", async (t) => {
  const project = temporaryFolder();
  const npm = (...words) => execFileSync("npm", words, { cwd: project, encoding: "utf8" }).trim();
  cpSync(join(ROOT, "tests/browser/project"), project, { recursive: true });
  writeFileSync(join(project, "package.json"), '{ "private": true, "type": "module" }');
  const model = writeModel({ folder: temporaryFolder() });
  cpSync(model, join(project, "public/tiny"), { recursive: true });
  const packed = npm("pack", "--silent", join(ROOT, "wasm/pkg"));
  npm("install", "--no-audit", "--no-fund", "--ignore-scripts", `./${packed}`, "vite@8", "typescript@5");
  npm(
    "exec",
    "--",
    "tsc",
    "--strict",
    "--noEmit",
    "--target",
    "es2022",
    "--module",
    "preserve",
    "main.ts",
    "worker.ts",
  );

  const inNode =
    'import { init, ones } from "coracle"; await init({ device: "cpu" }); console.log(await ones([3]).sum().item(), ones([2]))';
  assert.equal(
    execFileSync("node", ["--input-type=module", "--eval", inNode], { cwd: project, encoding: "utf8" }),
    "3 Tensor(f32 [2])\n",
  );

  const vite = await import(pathToFileURL(join(project, "node_modules/vite/dist/node/index.js")));
  const local = { host: "127.0.0.1", port: 0 };
  const settings = { root: project, logLevel: "warn", server: local, preview: local };
  const { open } = await browse(t);
  await vite.build(settings);
  for (const start of [vite.preview, async (it) => (await vite.createServer(it)).listen()]) {
    const server = await start(settings);
    t.after(() => server.close());
    const page = await open(server.resolvedUrls.local[0]);
    assert.deepEqual(JSON.parse(await page.locator("output:not(:empty)").textContent()), [
      [2, 4],
      true,
      nativeReply(model).tokens,
    ]);
    await page.close();
    await server.close();
  }

  await t.test("the manual's first page runs both of its programs", async (t) => {
    const [html, ...unchecked] = PAGES.flatMap((it) => blocksOf(it, "html"));
    assert.deepEqual(unchecked, []);
    const [line, classifier] = snippetsOf("docs/start-js.md");
    writeFileSync(join(project, "index.html"), html);
    for (const [program, isOnGpu, wanted] of [
      [line, true, /^the slope is 3\.00, learnt on WebGPU/],
      // On a software adapter it takes most of a minute.
      [classifier, IS_FULL, /^accuracy (0\.9\d|1\.00)$/],
    ]) {
      writeFileSync(join(project, "main.mjs"), program);
      const server = await (await vite.createServer(settings)).listen();
      t.after(() => server.close());
      const page = await open(undefined, isOnGpu && passForReal);
      const isResult = (message) => /^(the slope|accuracy)/.test(message.text());
      const [result] = await Promise.all([
        page.waitForEvent("console", isResult),
        page.goto(server.resolvedUrls.local[0]),
      ]);
      assert.match(result.text(), wanted);
      await page.close();
      await server.close();
    }
  });
});

test("it has no path of the machine that built it", () => {
  for (const file of readdirSync(join(ROOT, "wasm/pkg")).filter((name) => /\.(js|wasm)$/.test(name))) {
    const text = readFileSync(join(ROOT, "wasm/pkg", file), "latin1");
    assert.ok(![ROOT, ".cargo", ".rustup"].some((path) => text.includes(path)), file);
  }
});
