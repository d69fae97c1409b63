// The checks of `science.test.js`.

import * as coracle from "/coracle/science.js";
import { noise } from "./noise.js";

export { coracle };

const {
  complex,
  detectAnomaly,
  eye,
  gradcheck,
  hessian,
  jacobian,
  jvp,
  linalg,
  nn,
  noGrad,
  ones,
  optim,
  tensor,
  vjp,
  vmap,
} = coracle;

function same(got, want) {
  if (JSON.stringify(got) !== JSON.stringify(want))
    throw new Error(`${JSON.stringify(got)} is not ${JSON.stringify(want)}`);
}

async function close(got, want, atol = 1e-5) {
  same(got.shape, want.shape);
  if (!(await got.allclose(want, { atol })))
    throw new Error(`${await got.toText()} is not ${await want.toText()}`);
}

async function refuses(work, words, kind) {
  const error = await (async () => work())().then(
    () => "it succeeded",
    (it) => it,
  );
  if (!words.test(String(error)) || error.kind !== kind)
    throw new Error(`${error} (${error.kind}) lacks ${words}`);
}

const random = (name, shape) => tensor(noise(name, shape), { shape });

export async function numberTypes(device) {
  const x = tensor(new Float64Array([0.1, 1e300]), { dtype: "f64" });
  if (device.backend === "cpu") same(await x.mul(3).toArray(), [0.1 * 3, 3 * 1e300]);
  else await refuses(() => x.mul(3), /has no f64/, "invalid");
  const z = complex(tensor([1, 2]), tensor([3, 4]));
  same(await z.mul(z).toArray(), [
    [-8, 6],
    [-12, 16],
  ]);
  same(await z.toText(), "tensor([1.+3.j, 2.+4.j])");
  await refuses(() => z.sum().item(), /real number/, "invalid");
  const { tensors: saved } = await coracle.loadSafetensors(await coracle.saveSafetensors({ x, z }));
  same(
    [[...(await saved.x.data())], [...(await saved.z.data())]],
    [
      [0.1, 1e300],
      [1, 3, 2, 4],
    ],
  );
}

export async function factors() {
  // The second is too large for a workgroup.
  for (const size of [5, 70]) {
    const a = random("a", [size, size]);
    const [[p, l, u], [q, r], [left, values, right]] = [linalg.lu(a), linalg.qr(a), linalg.svd(a)];
    for (const product of [p.mm(l).mm(u), q.mm(r), left.mul(values).mm(right)]) await close(product, a, 1e-4);
    const [eigenvalues, vectors] = linalg.eigh(a.add(a.t()));
    await close(vectors.mul(eigenvalues).mm(vectors.t()), a.add(a.t()), 1e-4);
    await close(a.mm(linalg.inv(a)), eye(size), 1e-3);
  }
  await refuses(() => linalg.cholesky(ones([3, 3])).data(), /not positive definite/, "matrix");
}

export async function transforms() {
  const [a, x, v] = [random("a", [3, 4]), random("x", [4]), random("v", [4])];
  const work = (x) => a.mv(x).sin();
  const all = a.mv(x).cos().unsqueeze(1).mul(a);
  await close(jacobian(work, x), all);
  await close(noGrad(() => jvp(work, x, v))[1], all.mv(v));
  await close(vjp(work, [x], ones([3]))[1][0], all.sum(0));
  await close(
    hessian((x) => work(x).sum(), x),
    a.t().mul(work(x).neg()).mm(a),
  );
  await close(
    vmap((row) => jacobian((row) => row.dot(x).sin(), row), a),
    a.mv(x).cos().outer(x),
  );
  same(vmap((row, other) => [row.sum(), other], [a, a]).map(String), [
    "Tensor(f32 [3])",
    "Tensor(f32 [3, 4])",
  ]);
  await gradcheck(work, x);
  await refuses(() => gradcheck((x) => x.mul(x.detach()), x), /finite differences/, "invalid");
  await refuses(() => jacobian((x) => [x], x), /must be a Tensor/);
  await refuses(() => vmap((row) => row.nothing(), a), /not a function/);
}

export async function anomalies() {
  const x = tensor([0, 4]).withGrad();
  same(await detectAnomaly(() => x.sqrt().shape), [2]);
  await refuses(
    () => detectAnomaly(() => x.sub(1).log().exp()),
    /log, called at \S*page\/science.js:\d+.*makes a NaN/,
    "anomaly",
  );
  await refuses(() => detectAnomaly(() => x.sqrt().mul(x).sum().backward()), /gradient of sqrt/, "anomaly");
  await refuses(() => detectAnomaly(() => x.nothing()), /not a function/);
}

export async function training(_, records) {
  const [x, memory, state] = [
    random("x", [3, 5, 8]),
    random("memory", [3, 4, 8]),
    random("state", [4, 3, 6]),
  ];
  const stacked = { numLayers: 2, bidirectional: true, batchFirst: true };
  const small = { dimFeedforward: 16, dropout: 0 };
  const layers = {
    gru: () => [new nn.GRU(8, 6, stacked), (it) => it.run(x, state)[0]],
    rnn: () => [new nn.RNN(8, 6, stacked), (it) => it.run(x)[1]],
    relu_rnn: () => [new nn.RNN(8, 6, { nonlinearity: "relu" })],
    encoder: () => [new nn.TransformerEncoderLayer(8, 2, small)],
    decoder: () => [
      new nn.TransformerDecoderLayer(8, 2, { ...small, activation: "gelu", normFirst: true }),
      (it) => it.forward(x, memory, { isCausal: true }),
    ],
    instance_norm: () => [new nn.InstanceNorm(5, { affine: true })],
    bag: () => [
      new nn.EmbeddingBag(10, 4, { mode: "max", paddingIdx: 3 }),
      (it) => it.forward(x.select(0, 0).add(1).mul(5).to("i32")),
    ],
    matrix: () => [new nn.Linear(8, 12, { bias: false }), (it) => it.forward(x).tanh()],
  };
  const recipes = {
    rmsprop: [optim.RMSprop, { eps: 1e-4 }],
    centered: [optim.RMSprop, { alpha: 0.9, eps: 1e-4, weightDecay: 0.1, momentum: 0.5, centered: true }],
    adagrad: [optim.Adagrad, { lr: 0.1, lrDecay: 0.1, weightDecay: 0.01, initialAccumulatorValue: 0.5 }],
    muon: [optim.Muon, { lr: 0.05 }],
    lbfgs: [optim.LBFGS, { lr: 0.5, maxIter: 2, maxEval: 9, historySize: 3 }],
  };
  for (const { layer, recipe, names, losses } of records) {
    const [module, call = (it) => it.forward(x)] = layers[layer]();
    same(Object.keys(module.stateDict()).sort(), names);
    for (const [name, parameter] of module.namedParameters())
      parameter.set(random(name, parameter.shape).div(2));
    const optimizer = new recipes[recipe][0](module.parameters(), recipes[recipe][1]);
    for (const want of losses.slice(0, 3)) {
      const got = await optimizer.minimize(() => {
        const output = call(module);
        return output.mseLoss(random("target", output.shape));
      });
      // PyTorch's Muon iterates in bf16.
      if (!(Math.abs(got - want) <= (recipe === "muon" ? 2e-3 : 2e-5)))
        throw new Error(`${layer} with ${recipe}: ${got}, not ${want}`);
    }
  }
}
