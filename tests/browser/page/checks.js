// Checks of the tensor API. They run in Node, and in browsers on both devices, on the default device.

export function same(got, want) {
  if (JSON.stringify(got) !== JSON.stringify(want))
    throw new Error(`got ${JSON.stringify(got)}, not ${JSON.stringify(want)}`);
}

function near(got, want, slack = 1e-5) {
  const [values, wanted] = [[got].flat(9), [want].flat(9)];
  if (values.length !== wanted.length || !wanted.every((it, at) => Math.abs(values[at] - it) <= slack))
    same(got, want);
}

export async function refused(work, kind, pattern) {
  const error = await (async () => work())().then(
    () => new Error("no error"),
    (thrown) => thrown,
  );
  if ((error.kind ?? error.name) !== kind || !pattern.test(error.message))
    throw new Error(`${work} gave ${error.kind ?? error.name}: ${error.message}`);
}

function safetensors(header, ...data) {
  const json = JSON.stringify(header);
  return new Blob([BigUint64Array.of(BigInt(json.length)), json, ...data]);
}

export const CHECKS = {
  async "data goes in and comes out"({ tensor, arange, where }) {
    const x = tensor([
      [1, 2, 3],
      [4, 5, 6],
    ]);
    same(
      [x.shape, x.dtype, x.ndim, x.numel, x.size(-1), `${x}`],
      [[2, 3], "f32", 2, 6, 3, "Tensor(f32 [2, 3])"],
    );
    same(await x.matmul(x.transpose()).toArray(), [
      [14, 32],
      [32, 77],
    ]);
    same(await x.index([-1, [1], null]).toArray(), [[5], [6]]);
    same(await x.index(["...", [0, null, 2]]).toArray(), [
      [1, 3],
      [4, 6],
    ]);
    same(await x.index([tensor([1, 1], { dtype: "i32" }), 0]).toArray(), [4, 4]);
    same(await where(x.gt(4), x, -1).toArray(), [
      [-1, -1, -1],
      [-1, 5, 6],
    ]);
    same(await x.gt(3).any(1).toArray(), [false, true]);
    for (const dtype of ["f32", "f16", "bf16", "i32", "u32", "u8"])
      same([...(await tensor([1, 2, 200], { dtype }).add(1).data())], [2, 3, 201]);
    const types = [Float64Array, Int8Array, Uint8ClampedArray, Uint32Array, BigInt64Array].map(
      (type) => tensor(new type(2)).dtype,
    );
    same(types, ["f32", "i32", "u8", "u32", "i64"]);
    const long = tensor([2n ** 60n + 1n, -3n]);
    same([...(await long.add(2n ** 40n + 1n).data())].map(String), [
      String(2n ** 60n + 2n ** 40n + 2n),
      String(2 ** 40 - 2),
    ]);
    same(
      (await long.toArray()).map((it) => typeof it),
      ["bigint", "number"],
    );
    same(String(await long.sum().item()), String(2n ** 60n - 2n));
    same([arange(1e5).sum().dtype, await arange(1e5).sum().item()], ["i64", 4999950000]);
    await refused(() => tensor([2n ** 63n]), "invalid", /does not fit in i64/);
    await refused(() => tensor([0.5], { dtype: "i64" }), "invalid", /does not fit in i64/);
    same(await tensor(Float32Array.of(9, 1, 2).subarray(1)).toArray(), [1, 2]);
    same(
      [await tensor([[], []]).toArray(), await tensor(true).toArray(), await arange(3).toArray()],
      [[[], []], true, [0, 1, 2]],
    );
    same([arange(3).mul(2).dtype, arange(3).mul(0.5).dtype, arange(0, 1, 0.5).dtype], ["i32", "f32", "f32"]);
  },

  async "bad input is refused, and the module goes on"({ Device, tensor, zeros, cat, nn, optim }) {
    const [x, gone] = [tensor([[1, 2, 3]]), zeros([1])];
    gone.dispose();
    const elsewhere = zeros([1], { device: await Device.open({ device: "cpu" }) });
    for (const [work, kind, pattern] of [
      [() => x.matmul(x), "invalid", /matmul.*\[1, 3\]/],
      [() => x.dropout(1.5), "invalid", /is 1.5, and must/],
      [() => x.sum(0.5), "TypeError", /sum: dim must be an integer, not 0.5/],
      [() => x.sum(1, true), "TypeError", /options must be an object/],
      [() => x.sum(1, { keepDims: true }), "TypeError", /"keepdim", not "keepDims"/],
      [() => x.reshape(3, 1), "TypeError", /too many arguments/],
      [() => x.add("1"), "TypeError", /a Tensor or a number/],
      [() => x.add(x.nonzero()), "TypeError", /await it/],
      [() => x.matmul(), "TypeError", /other must be a Tensor/],
      [() => x.to("f128"), "TypeError", /one of "f32"/],
      [() => x + 1, "TypeError", /operators/],
      [() => x.item(), "invalid", /exactly one/],
      [() => x.select(1, 2 ** 32), "index", /out of range/],
      [() => x.add(gone), "invalid", /after dispose/],
      [() => x.add(elsewhere), "invalid", /different devices/],
      [() => x.indexSelect(1, tensor([1], { dtype: "i32" }).add(5)).data(), "index", /index 6/],
      [() => cat([]), "invalid", /cat/],
      [() => zeros([2 ** 20, 2 ** 20]), "invalid", /more than/],
      [() => zeros([2 ** 32 + 1]), "invalid", /shape/],
      [() => tensor([[1, 2], [3]]), "invalid", /ragged/],
      [() => tensor([1, "2"]), "TypeError", /a number/],
      [() => tensor([256], { dtype: "u8" }), "invalid", /256 does not fit/],
      [() => tensor([1.5], { dtype: "i32" }), "invalid", /1.5 does not fit/],
      [() => tensor([70000], { dtype: "f16" }), "invalid", /does not fit in f16/],
      [() => tensor([1, 2], { shape: [3] }), "invalid", /takes 3/],
      [() => new nn.Conv2d(3, 4, 3, { groups: 2 }), "invalid", /2 does not divide 3/],
      [() => new optim.SGD([x], { lr: 1 }), "TypeError", /nn.Parameter/],
      [() => new optim.Adam(new nn.Linear(1, 1).parameters(), { lr: -1 }), "invalid", /learning rate is -1/],
      [() => Device.open({ gpuMemory: "lots" }), "TypeError", /512MiB/],
    ]) {
      await refused(work, kind, pattern);
      same(await x.sum().item(), 6);
    }
    const huge = await zeros([2 ** 30])
      .add(1)
      .data()
      .catch((error) => error);
    same([huge.name, huge.kind, await x.sum().item()], ["CoracleError", "out-of-memory", 6]);
  },

  async "gradients of first and second order"({ tensor, grad, noGrad }) {
    const x = tensor([1, 2]).withGrad();
    same(x.grad(), undefined);
    for (const _ of [0, 1]) x.pow(3).sum().backward();
    near(await x.grad().toArray(), [6, 24]);
    x.setGrad(null);
    x.square().backward({ gradient: tensor([1, 10]) });
    near(await x.grad().toArray(), [2, 40]);
    const [slope] = grad(x.pow(3).sum(), x, { createGraph: true });
    near(await grad(slope.sum(), [x])[0].toArray(), [6, 12]);
    same(
      [noGrad(() => x.mul(2)).requiresGrad, x.mul(2).requiresGrad, x.detach().requiresGrad],
      [false, true, false],
    );
    await refused(() => noGrad(async () => {}), "TypeError", /async/);
  },

  async "dispose and tidy free memory at once"({ Device, keep, randn, tidy }, usual) {
    const device = await Device.open({ device: usual.kind === "cpu" ? "cpu" : "gpu" });
    const { allocated } = device.stats();
    const x = randn([512, 512], { device });
    await x.eval();
    same(device.stats().inUse, 2 ** 20);
    const reading = tidy(() => x.mul(0).add(1).sum().item());
    x[Symbol.dispose]();
    same(await reading, 2 ** 18);
    device.releaseMemory();

    const y = randn([1000, 1000], { device });
    await y.eval();
    y.dispose();
    same([device.stats().inUse, device.stats().allocated], [0, allocated]);

    const made = [];
    const make = () => made[made.push(randn([2], { device })) - 1];
    tidy(() => {
      tidy(() => [make(), { nested: new Map([[0, make()]]) }, make().neg(), keep(make())]);
      same(
        made.map((it) => it.isDisposed),
        [false, false, true, false],
      );
      return made[0];
    });
    await refused(() => tidy(() => make().reshape([3])), "invalid", /reshape/);
    same(
      made.map((it) => it.isDisposed),
      [false, true, true, false, true],
    );
    device.dispose();
    await refused(() => made[0].data(), "device", /destroyed/);
  },

  async "a chain in tidy is one dispatch, and a loop allocates nothing"({ randn, tidy }, device) {
    const x = randn([64, 64]);
    await x.eval();
    const step = () => tidy(() => x.mul(2).add(1).tanh().square().data());
    for (const _ of [0, 1, 2]) await step();
    const before = device.stats();
    await step();
    const after = device.stats();
    same(
      ["dispatches", "buffersCreated", "programsBuilt"].map((key) => after[key] - before[key]),
      [1, 0, 0],
    );
  },

  async "a file's tensors are paged within a budget"({ Device, loadSafetensors, ones, tidy }, usual) {
    const options =
      usual.kind === "cpu" ? { device: "cpu", hostMemory: "4MiB" } : { device: "gpu", gpuMemory: "4MiB" };
    const device = await Device.open(options);
    const data = Float32Array.from({ length: 2 ** 21 }, (_, at) => (at >> 10) % 7);
    const { tensors } = await loadSafetensors(
      safetensors({ w: { dtype: "F32", shape: [2048, 1024], data_offsets: [0, 2 ** 23] } }, data),
      { device },
    );
    const sums = await tidy(() => ones([1, 1024], { device }).linear(tensors.w).data());
    same(
      [...sums],
      Array.from({ length: 2048 }, (_, row) => (row % 7) * 1024),
    );
    same([device.stats().budget, device.stats().peak <= 2 ** 22], [2 ** 22, true]);
    await refused(
      () => tidy(() => tensors.w.flatten().argsort().data()),
      "budget",
      /4MiB is too small for sort/,
    );
    device.dispose();
  },

  async "memory is under control"({ Device, arange, checkpoint, evaluate, tidy }, usual) {
    const MIB = 2 ** 20;
    const device = await Device.open({ device: usual.kind === "cpu" ? "cpu" : "gpu" });
    same(device.stats().budget, usual.kind === "cpu" ? Infinity : 2 ** 30);
    const tensors = [0, 1, 2, 3, 4, 5].map((it) => tidy(() => arange(0, 2 ** 18, 1, { device }).add(it)));
    await evaluate(tensors);
    await tensors[0].pin();
    await device.setBudget("4MiB");
    await device.resetPeaks();
    same(
      await tidy(() =>
        tensors
          .reduce((sum, it) => sum.add(it))
          .amin()
          .item(),
      ),
      15,
    );
    await device.evictIdle();
    const { inUse, peak, host, spill, pagedOut } = device.stats();
    same([inUse, host.inUse + spill.inUse, peak <= 4 * MIB, pagedOut >= 5 * MIB], [MIB, 5 * MIB, true, true]);
    await refused(() => device.setBudget(1000), "budget", /too small for pin/);
    await refused(() => device.setBudget(), "TypeError", /the budget/);
    tensors[0].unpin();
    await device.evictIdle();
    same(device.stats().inUse, 0);

    const x = arange(0, 3, 1, { device }).to("f32").withGrad();
    const y = checkpoint((it, power) => it.sin().pow(power), x, 2);
    await y.eval();
    y.sum().backward();
    near(await x.grad().toArray(), [0, Math.sin(2), Math.sin(4)]);
    await refused(() => checkpoint((it) => it.reshape([2]), x), "invalid", /reshape/);
    await refused(() => checkpoint(() => 1, x), "TypeError", /each result/);
    device.dispose();
  },

  async "safetensors go out and come back"({ Device, loadSafetensors, saveSafetensors, tensor }) {
    const given = Object.fromEntries(
      ["u8", "f16", "bool", "bf16", "f32", "i32", "u32"].map((dtype) => [
        dtype,
        tensor([[1, 0, 1]], { dtype }),
      ]),
    );
    const file = await saveSafetensors(
      {
        ...given,
        "é view": tensor([
          [1, 2],
          [3, 4],
        ]).transpose(),
        empty: tensor([]),
        elsewhere: tensor([7], { device: await Device.open({ device: "cpu" }) }),
      },
      { note: "ü" },
    );
    const { tensors, metadata } = await loadSafetensors(await file.arrayBuffer());
    for (const dtype of Object.keys(given))
      same([tensors[dtype].dtype, await tensors[dtype].to("f32").toArray()], [dtype, [[1, 0, 1]]]);
    same(
      [await tensors["é view"].toArray(), tensors.empty.shape, await tensors.elsewhere.item(), metadata],
      [
        [
          [1, 3],
          [2, 4],
        ],
        [0],
        7,
        { note: "ü" },
      ],
    );

    const one = (dtype, data, shape = [1]) =>
      safetensors({ x: { dtype, shape, data_offsets: [0, data.byteLength] } }, data);
    same(await (await loadSafetensors(one("I64", BigInt64Array.of(-5n)))).tensors.x.toArray(), [-5]);
    for (const [bad, pattern] of [
      [file.slice(0, -1), /truncated/],
      [file.slice(0, 20), /truncated/],
      [new Blob([]), /truncated/],
      [new Blob([file, "x"]), /bytes follow/],
      [new Blob(["<!doctype html>"]), /does not start with a safetensors header/],
      [safetensors([]), /corrupt/],
      [safetensors({ x: null }), /corrupt: x: .*null/],
      [one("F32", new Float32Array(1), [2]), /corrupt: x is F32/],
      [one("U64", BigUint64Array.of(2n ** 63n)), /tensor x .*does not fit in i64/],
      [one("F8_E4M3", new Uint8Array(1)), /F8_E4M3, which is not supported/],
    ]) {
      await refused(async () => (await loadSafetensors(bad)).tensors.x, "file", pattern);
    }
  },

  async "modules name, tie, freeze and load their parameters"({ nn, ones, optim, zeros }) {
    class Model extends nn.Module {
      parts = {
        first: new nn.Linear(2, 2),
        list: [new nn.Dropout(0.5), new nn.Linear(2, 2, { bias: false })],
      };
    }
    const model = new Model();
    const [first, second] = [model.parts.first, model.parts.list[1]];
    second.weight = first.weight;
    first.owner = model;
    same(
      model.namedParameters().map(([name]) => name),
      ["parts.first.weight", "parts.first.bias"],
    );
    same(model.eval().parts.list[0].training, false);
    const state = { "parts.list.1.weight": ones([2, 2]), "parts.first.bias": zeros([2]) };
    await refused(
      () => model.loadStateDict({ ...state, "parts.first.bias": zeros([3]) }),
      "invalid",
      /must be like/,
    );
    await refused(() => model.loadStateDict({ other: zeros([3]) }), "invalid", /lacks .*first.bias.*other/);
    model.loadStateDict(state);

    first.bias.setRequiresGrad(false);
    const optimizer = new optim.SGD(model.parameters(), { lr: 0.5, schedule: { warmup: 2 } });
    same(
      [optimizer.lr(), await optimizer.minimize(() => second.forward(first.forward(ones([2]))).sum())],
      [0.25, 8],
    );
    same(
      [await first.weight.toArray(), await first.bias.toArray(), optimizer.steps],
      [
        [
          [0, 0],
          [0, 0],
        ],
        [0, 0],
        1,
      ],
    );
    first.weight.sum().mul(3).backward();
    near(await optim.clipGradNorm(model.parameters(), 1).item(), 6);
    const [stepping, stepAgain] = [optimizer.step(), optimizer.step()];
    await refused(() => optimizer.zeroGrad(), "invalid", /middle of a step/);
    model.zeroGrad();
    await refused(() => stepAgain, "invalid", /middle of a step/);
    await stepping;
    near(await first.weight.toArray(), [-0.25, -0.25, -0.25, -0.25]);
  },

  async "training falls, stays level in memory, and resumes from a checkpoint"(coracle, device) {
    const { loadCheckpoint, nn, optim, randn, saveCheckpoint } = coracle;
    const make = () => {
      const model = new nn.Sequential(
        new nn.Linear(4, 16),
        new nn.BatchNorm(16),
        (x) => x.relu(),
        new nn.Dropout(0.1),
        new nn.Linear(16, 1),
      );
      return [model, new optim.AdamW(model.parameters(), { lr: 0.02 })];
    };
    async function train([model, optimizer], steps) {
      const losses = [];
      while (losses.length < steps) {
        losses.push(
          await optimizer.minimize(() => {
            const x = randn([32, 4]);
            return model.forward(x).mseLoss(x.sum(1, { keepdim: true }));
          }),
        );
      }
      return losses;
    }
    device.manualSeed(2 ** 53 - 1);
    const [first, second] = [make(), make()];
    const start = await train(first, 20);
    const [file, early] = [await saveCheckpoint(...first), device.stats()];
    const next = await train(first, 60);
    same(next.at(-1) < start[0] / 5, true);
    same(device.stats().buffersCreated, early.buffersCreated);
    await refused(
      () => loadCheckpoint(file, second[0], new optim.SGD(second[0].parameters(), { lr: 1 })),
      "invalid",
      /another optimizer/,
    );
    await loadCheckpoint(file, ...second);
    near(await train(second, 5), next.slice(0, 5), 1e-6);
  },
};

/** Returns the failures. */
export async function runAll(coracle, device) {
  const failures = [];
  for (const [name, check] of Object.entries(CHECKS))
    await check(coracle, device).catch((error) => failures.push(`${name}: ${error.stack}`));
  return failures;
}
