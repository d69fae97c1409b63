// The signal of `generate`, while the prompt is still being run.

import assert from "node:assert/strict";
import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { Device, loadModel } from "../../wasm/pkg/models.js";
import { writeModel } from "./support/tiny.js";

const FOLDER = writeModel({ inner: 4096 });
const FILES = readdirSync(FOLDER).map((name) => new File([readFileSync(join(FOLDER, name))], name));
const LONG = "a ".repeat(480);

async function reply(model, prompt, signal) {
  const tokens = [];
  for await (const { token } of model.generate(prompt, { maxTokens: 4, signal })) tokens.push(token);
  return tokens;
}

/** A timer fires only if the work gives the thread a turn. */
const soon = () => AbortSignal.timeout(0);

test("a signal during a long prompt on the CPU", async (t) => {
  const model = await loadModel(FILES, { device: "cpu" });
  t.after(() => model.dispose());
  const want = await reply(model, "Hi");
  async function dispatchesOf(work) {
    const before = model.device.stats().dispatches;
    await work();
    // This waits for a step that was left running.
    assert.deepEqual(await reply(model, "Hi"), want);
    return model.device.stats().dispatches - before;
  }

  await t.test("ends the work, and the model answers as before", async () => {
    const short = await dispatchesOf(() => {});
    const whole = await dispatchesOf(() => model.generate(LONG, { maxTokens: 1 }).next());
    const stopped = await dispatchesOf(async () => assert.deepEqual(await reply(model, LONG, soon()), []));
    t.diagnostic(`dispatches: ${stopped - short} of ${whole - short}`);
    assert.ok(stopped - short < (whole - short) / 2, `${stopped - short} of ${whole - short}`);
  });

  await t.test("leaves a reply beside it alone", async () => {
    assert.deepEqual(await Promise.all([reply(model, "Hi"), reply(model, LONG, soon())]), [want, []]);
  });

  await t.test("leaves the caller's own time slice as it was", async () => {
    async function turnsDuring(work) {
      let turns = 0;
      const timer = setInterval(() => turns++);
      await work().finally(() => clearInterval(timer));
      return turns;
    }
    const firstToken = () => model.generate("Something else", { maxTokens: 1 }).next();
    for (const slice of [0, null]) {
      model.device.setTimeSlice(slice);
      await reply(model, "Hi", new AbortController().signal);
      assert.equal((await turnsDuring(firstToken)) > 5, slice === 0);
    }
  });
});

test("a signal ends the reply on a device that is shared", async (t) => {
  const device = await Device.open({ device: "cpu" });
  t.after(() => device.dispose());
  const model = await loadModel(FILES, { device });
  const want = await reply(model, "Hi");
  assert.deepEqual(await reply(model, LONG, soon()), []);
  assert.deepEqual(await reply(model, "Hi"), want);
});
