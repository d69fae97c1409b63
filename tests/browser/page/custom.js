// Checks of custom ops, time slices and cancellation, on the default device.

import { refused, same } from "./checks.js";

const STEPS = {
  name: "steps",
  wgsl: "fn element(index: u32) -> f32 { return f32(scale(0)) * (row(index + 1) - row(index)); }",
  inputs: [
    { name: "row", dims: 1 },
    { name: "scale", dtype: "i32" },
  ],
  shape([length]) {
    if (length < 2) throw new Error("a row needs two elements");
    return [length - 1];
  },
  gradient({ inputs: [, scale], grad }) {
    const scaled = grad.mul(scale.unsqueeze(-1));
    return [scaled.pad([1, 0]).sub(scaled.pad([0, 1])), null];
  },
  cpu([row, [scale]], result, [[length]]) {
    for (let at = 1; at < length; at++) result[at - 1] = scale * (row[at] - row[at - 1]);
  },
};

export async function customOps({ CustomOp, noGrad, tensor, tidy }, device) {
  const op = new CustomOp(STEPS);
  const [row, scale] = tidy(() => [tensor([1, 4, 9]).withGrad(), tensor([1, -2], { dtype: "i32" })]);
  const steps = op.apply(row, scale);
  same(
    [steps.shape, [...(await steps.data())]],
    [
      [2, 2],
      [3, 5, -6, -10],
    ],
  );
  // What is left to the garbage collector would change the counts below, whenever that runs.
  tidy(() => steps.square().sum().backward());
  steps.dispose();
  same(await tidy(() => row.grad().toArray()), [-30, -20, 50]);
  same(
    tidy(() => noGrad(() => op.apply(row, scale)).requiresGrad),
    false,
  );

  const step = () =>
    tidy(() => {
      const leaf = row.detach().withGrad();
      op.apply(leaf, scale).sum().backward();
      return leaf.grad().data();
    });
  await step();
  const counts = ({ programsBuilt, pipelinesBuilt, inUse }) => [programsBuilt, pipelinesBuilt, inUse];
  const before = counts(device.stats());
  await step();
  globalThis.gc();
  await new Promise((resolve) => setTimeout(resolve, 20));
  same(counts(device.stats()), before);

  const variant = (changes) => new CustomOp({ ...STEPS, ...changes }).apply(row, scale);
  await refused(() => op.apply(tensor([1]), scale), "invalid", /steps: a row needs two/);
  await refused(() => op.apply(row, 2), "TypeError", /must be a Tensor/);
  await refused(() => variant({ shape: () => [-1] }), "invalid", /0 or more/);
  await refused(() => variant({ dtype: "f16" }), "TypeError", /dtype/);
  await refused(() => variant({ workgroup: 0 }), "invalid", /1 to 256/);
  await refused(() => variant({ shap: 1 }), "TypeError", /shap/);
  await refused(
    () =>
      variant({ gradient: () => [0, null] })
        .sum()
        .backward(),
    "invalid",
    /a Tensor/,
  );
  if (device.kind === "cpu") {
    await refused(() => variant({ cpu: undefined }), "invalid", /no CPU version/);
    await refused(() => variant({ cpu: () => null.x }).data(), "invalid", /steps: .*null/);
  } else {
    const wgsl = "fn element(index: u32) -> f32 {\n  /* é😀 */ return rows(index);\n}";
    const { kind, line, column } = await variant({ wgsl })
      .data()
      .catch((error) => error);
    same([kind, line, column], ["shader", 2, 19]);
    await refused(() => variant({ wgsl: "fn other() {}" }).data(), "shader", /must define `fn element/);
  }
  same([...(await op.apply(row, scale).data())], [3, 5, -6, -10]);
}

export async function placement({ logPlacement, ones }, device) {
  const [x, lines] = [ones([2, 3]), []];
  logPlacement((line) => lines.push(line));
  x.exp();
  logPlacement(null);
  x.exp();
  same(lines, [`exp -> Tensor(f32 [2, 3]) on ${device}`]);
}

export async function pacing({ eye, ones, tidy }, device) {
  const chain = () =>
    tidy(() =>
      Array(20)
        .fill(eye(256).add(0))
        .reduce((x, it) => x.matmul(it), ones([256, 256]))
        .sum(),
    );
  let ticks = 0;
  const timer = setInterval(() => ticks++);
  device.setTimeSlice(0);
  same([await chain().item(), ticks >= 10], [65536, true]);
  clearInterval(timer);

  const sum = chain();
  setTimeout(() => device.cancel());
  await refused(() => sum.item(), "cancelled", /cancelled/);
  device.resume();
  device.setTimeSlice(null);
  same(await sum.item(), 65536);
  await refused(() => device.setTimeSlice(-1), "TypeError", /0 or more/);
}
