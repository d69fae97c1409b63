// The layers and optimizers that are written in TypeScript, against PyTorch's recorded losses, and
// checkpoints against the Rust crate's.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import * as coracle from "../../wasm/pkg/index.js";
import { noise as noiseValues } from "./page/noise.js";
import { native, ROOT, temporaryFolder } from "./support/machine.js";

const {
  loadCheckpoint,
  loadSafetensors,
  nn,
  noGrad,
  optim,
  saveCheckpoint,
  saveSafetensors,
  tensor,
  tidy,
  zeros,
} = coracle;
const device = await coracle.init({ device: "cpu" });

const noise = (name, shape) => tensor(noiseValues(name, shape), { shape });

const convBlock = (inputs, outputs) => [
  new nn.Conv2d(inputs, outputs, 3, { padding: 1 }),
  new nn.BatchNorm(outputs),
  (x) => x.relu(),
  (x) => x.maxPool2d(2),
];

class Block extends nn.Module {
  norm = new nn.LayerNorm(32);
  attention = new nn.MultiheadAttention(32, 4);
  mlp = new nn.Sequential(new nn.RMSNorm(32), new nn.Linear(32, 64), (x) => x.gelu(), new nn.Linear(64, 32));

  forward(input) {
    const normed = this.norm.forward(input);
    const x = input.add(this.attention.forward(normed, normed, normed, { isCausal: true }));
    return x.add(this.mlp.forward(x));
  }
}

class Transformer extends nn.Module {
  embedding = new nn.Embedding(10, 32);
  positions = new nn.Parameter(zeros([12, 32]));
  blocks = [new Block(), new Block()];
  head = Object.assign(new nn.Linear(32, 10, { bias: false }), { weight: this.embedding.weight });

  forward(tokens) {
    return this.head
      .forward(
        this.blocks.reduce(
          (x, block) => block.forward(x),
          this.embedding.forward(tokens).add(this.positions),
        ),
      )
      .mean(1);
  }
}

class Recurrent extends nn.Module {
  embedding = new nn.Embedding(10, 8, { paddingIdx: 0 });
  lstm = new nn.LSTM(8, 6, { numLayers: 2, bidirectional: true, batchFirst: true });
  up = new nn.ConvTranspose1d(12, 10, 3, { stride: 2, groups: 2 });
  norm = new nn.GroupNorm(2, 10);

  forward(tokens) {
    return this.norm
      .forward(this.up.forward(this.lstm.forward(this.embedding.forward(tokens)).transpose(1, 2)))
      .mean(2);
  }
}

const MODELS = {
  cnn: () =>
    new nn.Sequential(
      ...convBlock(1, 16),
      ...convBlock(16, 32),
      (x) => x.flatten(1),
      new nn.Linear(32 * 7 * 7, 10),
    ),
  transformer: () => new Transformer(),
  recurrent: () => new Recurrent(),
};

const RECIPES = {
  adamw: (all) => new optim.AdamW(all),
  adam: (all) => new optim.Adam(all, { lr: 1e-2, betas: [0.8, 0.9], weightDecay: 0.1 }),
  sgd(all) {
    const schedule = { warmup: 4, steps: 20, finalFactor: 0.1 };
    const optimizer = new optim.SGD(
      all.filter((it) => it.ndim > 1),
      { lr: 0.1, momentum: 0.9, weightDecay: 0.05, nesterov: true, schedule },
    );
    optimizer.addGroup(
      all.filter((it) => it.ndim === 1),
      { lr: 0.3, dampening: 0.2, weightDecay: 0, nesterov: false },
    );
    return optimizer;
  },
};

function batchLoss(name, model, step) {
  const classes = (label, shape) =>
    noise(`${label}${step % 4}`, shape)
      .add(1)
      .mul(5)
      .to("i32");
  const inputs = name === "cnn" ? noise(`images${step % 4}`, [16, 1, 28, 28]) : classes("tokens", [16, 12]);
  return model.forward(inputs).crossEntropy(classes("labels", [16]));
}

for (const line of readFileSync(join(ROOT, "tests/python/training.jsonl"), "utf8").trim().split("\n")) {
  const { model: name, recipe, shapes, losses, evaluation } = JSON.parse(line);
  test(`${name} with ${recipe} follows PyTorch`, async () => {
    const model = MODELS[name]();
    const state = tidy(() => Object.entries(model.stateDict()).map(([key, it]) => [key, it.shape]));
    assert.deepEqual(Object.fromEntries(state), shapes);
    for (const [key, it] of model.namedParameters()) {
      const isGain = it.ndim === 1 && key.endsWith("weight");
      tidy(() =>
        it.set(
          noise(key, it.shape)
            .div(isGain ? 2 : it.size(-1) > 1000 ? 64 : 4)
            .add(Number(isGain)),
        ),
      );
    }
    const optimizer = RECIPES[recipe](model.parameters());
    const check = (got, want) => assert.ok(Math.abs(got - want) < 1e-3, `${got}, not ${want}`);
    for (const [step, want] of losses.entries()) {
      const loss = tidy(() => batchLoss(name, model, step));
      optimizer.zeroGrad();
      loss.backward();
      if (recipe === "sgd") optim.clipGradNorm(model.parameters(), 0.5).dispose();
      await optimizer.step();
      check(await loss.item(), want);
      loss.dispose();
    }
    for (let step = 0; step < 30; step++) await tidy(() => noGrad(() => batchLoss(name, model, step)).eval());
    check(await tidy(() => batchLoss(name, model.eval(), 0).item()), evaluation);
  });
}

test("a checkpoint goes from Rust to JS and back, whole", async () => {
  const folder = temporaryFolder();
  const example = (...flags) =>
    native(
      "examples/fashion_mnist",
      "--device",
      "cpu",
      "--data",
      "/usr/share/datasets/fashion-mnist",
      ...flags,
    );
  const trained = example("--out", folder, "--steps", "3", "--seed", "18446744073709551615");
  const original = readFileSync(join(folder, "checkpoint.safetensors"));

  const block = (inputs, outputs) => ({
    conv: new nn.Conv2d(inputs, outputs, 3),
    norm: new nn.BatchNorm(outputs),
  });
  const model = Object.assign(new nn.Module(), {
    blocks: [block(1, 16), block(16, 32)],
    classifier: new nn.Linear(1568, 10),
  });
  const optimizer = new optim.AdamW(model.parameters(), { lr: 5 });
  await loadCheckpoint(original, model, optimizer);
  assert.deepEqual([optimizer.steps, optimizer.lr()], [3, 1e-3]);
  const copy = await saveCheckpoint(model, optimizer);

  async function contents(file) {
    const { tensors, metadata } = await loadSafetensors(file, { device });
    const { version, training } = JSON.parse(metadata.coracle.replace(/([:[,])(\d+)/g, '$1"$2"'));
    return [
      version,
      training,
      Object.fromEntries(
        await Promise.all(Object.entries(tensors).map(async ([key, it]) => [key, await it.data()])),
      ),
    ];
  }
  assert.deepEqual(await contents(copy), await contents(original));
  writeFileSync(join(folder, "copy.safetensors"), await copy.bytes());
  assert.ok(trained.endsWith(example("--evaluate", join(folder, "copy.safetensors"))));

  const withHeader = async (header) =>
    loadCheckpoint(await saveSafetensors(model.stateDict(), { coracle: header }), model, optimizer);
  await assert.rejects(withHeader('{"version":2}'), /version 2, which needs a newer/);
  await assert.rejects(withHeader('{"version":1,"training":{"steps":-1},"notes":{}}'), /damaged/);
  await assert.rejects(withHeader('{"version":1,"training":null,"notes":{}}'), /only weights/);
});

test("a checkpoint that version 0.1.0 of the package wrote resumes", async () => {
  // The optimizer's state is under the first name of a tied parameter, in the order of the fields.
  const weight = new nn.Parameter(zeros([2]));
  const model = Object.assign(new nn.Module(), { later: weight, earlier: weight });
  const optimizer = new optim.SGD(model.parameters(), { lr: 9, momentum: 0.5 });
  const training =
    '{"steps":3,"learning_rate_bits":[4602678819172646912],"seed":7,"draws":2,"parameter_steps":{"later":3}}';
  const file = await saveSafetensors(
    { later: tensor([1, 2]), earlier: tensor([1, 2]), "optimizer/later/momentum_buffer": tensor([2, 6]) },
    { format: "pt", coracle: `{"version":1,"training":${training},"notes":{}}` },
  );
  await loadCheckpoint(file, model, optimizer);
  await optimizer.minimize(() => weight.sum());
  assert.deepEqual([optimizer.steps, await weight.toArray()], [4, [0, 0]]);
});

test("files hold what was there at the call, and f64 is rounded for a parameter of f32, with a warning", async (t) => {
  const layer = new nn.Linear(1, 1, { bias: false });
  layer.weight.set(tensor([[3]]));
  const saving = [saveCheckpoint(layer), tidy(() => saveSafetensors({ weight: layer.weight.mul(1) }))];
  layer.weight.set(tensor([[4]]));
  for (const file of saving) assert.equal(await (await loadSafetensors(await file)).tensors.weight.item(), 3);
  assert.deepEqual(await loadSafetensors(await saveSafetensors({})), { tensors: {}, metadata: {} });

  const warn = t.mock.method(console, "warn", () => {});
  const header = JSON.stringify({ weight: { dtype: "F64", shape: [1, 1], data_offsets: [0, 8] } });
  const wide = new Blob([BigUint64Array.of(BigInt(header.length)), header, Float64Array.of(0.1)]);
  await loadCheckpoint(wide, layer);
  assert.equal(await layer.weight.item(), Math.fround(0.1));
  assert.match(warn.mock.calls[0].arguments[0], /tensor weight holds f64 numbers, which are rounded/);
});

test("mixed precision keeps a small gradient, and skips a step that overflows", async () => {
  const [scaler, layer] = [new coracle.GradScaler(), new nn.Linear(1, 1, { bias: false })];
  const optimizer = new optim.SGD(layer.parameters(), { lr: 2 ** 30 });
  const weight = () => tidy(() => layer.forward(tensor([[1]]))).item();
  async function step(slope) {
    optimizer.zeroGrad();
    tidy(() => {
      const y = coracle.autocast("f16", () => layer.forward(tensor([[1]])));
      assert.equal(y.dtype, "f16");
      scaler.scale(y.to("f32").mul(slope).sum()).backward();
    });
    return [await scaler.step(optimizer), scaler.factor, await weight()];
  }
  const after = Math.fround((await weight()) - 1);
  assert.deepEqual(await step(2 ** -30), [true, 65536, after]);
  assert.deepEqual(await step(1), [false, 32768, after]);
  assert.throws(() => scaler.unscale(optimizer), /no loss was scaled/);
  scaler.factor = 0;
  assert.throws(() => scaler.scale(tensor(1)), /the scale is 0, and must be positive/);
  scaler.factor = 8;
  optimizer.zeroGrad();
  scaler.scale(layer.weight.sum()).backward();
  assert.equal(await layer.weight.grad().item(), 8);
  scaler.unscale(optimizer);
  assert.equal(await layer.weight.grad().item(), 1);
  scaler.factor = 4;
  assert.deepEqual([await scaler.step(optimizer), scaler.factor], [true, 4]);
  assert.throws(() => coracle.autocast("f16", () => assert.fail("thrown")), /thrown/);
  assert.throws(() => coracle.autocast("f16", async () => {}), /async function/);
  assert.equal(layer.forward(tensor([[1]])).dtype, "f32");
  assert.throws(() => device.setMatmulPrecision("low"), /highest/);
});
