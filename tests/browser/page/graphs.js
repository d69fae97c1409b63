// Checks of coracle/graphs, on the default device.

import { refused, same } from "./checks.js";

const flat = async (it) => [...(await (await it).data())];

export async function points(c) {
  const ints = (values) => c.tensor(values, { dtype: "i32" });
  const [x, batch] = [
    c.tensor([
      [0, 0],
      [1, 0],
      [3, 0],
      [0, 0],
      [7, 0],
    ]),
    ints([0, 0, 0, 2, 2]),
  ];
  const [y, batchY] = [
    c.tensor([
      [2, 0],
      [2, 0],
    ]),
    ints([0, 1]),
  ];
  same(await flat(c.knn(x, y, 2, { batch, batchY }).padded()), [0, 0, -1, -1, 1, 2, -1, -1]);
  same(await flat(c.knnGraph(x, 1, { batch }).compact()), [1, 0, 1, 4, 3, 0, 1, 2, 3, 4]);
  same(await flat(c.radius(x, y, 2, { maxNeighbors: 1 }).compact()), [0, 1, 1, 1]);
  same(await flat(c.radiusGraph(x, 1, { selfLoops: false }).compact()), [3, 0, 0, 3]);
  same(await flat(c.knn(x, y, 2).edges().propagate(x)), [4, 0, 4, 0]);
  same(await flat(c.nearest(y, x).compact()), [1, 1]);
  same(await flat(c.fps(x, 0.5, { batch }).compact()), [0, 2, 3]);
  same(await flat(c.gridCluster(x, 2, { batch })), [0, 0, 1, 8, 11]);

  // More points than one tree holds on a software adapter, in a fixed disorder.
  const count = 12_000;
  const place = (at) => (at * 7) % count;
  const line = c.tensor(Array.from({ length: count }, (_, at) => 1e6 + place(at)));
  const found = await flat(c.knn(line, c.tensor([1e6, 1e6 + 9999.75]), 2).padded());
  same(found.slice(4).map(place), [0, 1, 10_000, 9999]);

  await refused(() => c.knnGraph(x, 1, { batch: ints([0, 1, 0, 1, 1]) }), "invalid", /not sorted/);
  await refused(() => c.knnGraph(x, 1, { batch: batch.flip(0).add(0) }).compact(), "invalid", /not sorted/);
  await refused(() => c.gridCluster(x, 1e-9).data(), "invalid", /overflow/);
  await refused(() => c.knn(x, y, 1.5), "TypeError", /k must be an integer/);
  await refused(() => c.knnGraph(x, 1, { loop: true }), "TypeError", /an option/);
}

export async function messages(c) {
  const ints = (values) => c.tensor(values, { dtype: "i32" });
  const [x, weights] = [c.tensor([[1], [2], [4]]).withGrad(), c.tensor([1, 2, 3, 9]).withGrad()];
  const edges = new c.Edges(
    ints([
      [0, 1, 2, -1],
      [2, 2, 0, -1],
    ]),
    3,
  );
  const sums = edges.propagate(x, weights);
  sums.sum().backward();
  same(
    [await flat(sums), await flat(x.grad()), await flat(weights.grad())],
    [
      [12, 0, 5],
      [1, 2, 3],
      [1, 2, 4, 0],
    ],
  );
  same(c.noGrad(() => edges.propagate(x, null, "mean")).requiresGrad, false);
  same(await flat(edges.aggregate(edges.atSources(x).sub(edges.atTargets(x)), "max")), [3, 0, -2]);
  same(await flat(edges.softmax(c.zeros([4]))), [0.5, 0.5, 1, 0]);
  const segments = new c.Segments(ints([1, 0, 1]), 3);
  same(
    [await flat(segments.reduce(x, "mean")), await flat(segments.softmax(x.mul(0)))],
    [
      [2, 2.5, 0],
      [0.5, 1, 0.5],
    ],
  );
  same(await flat(c.globalPool(x, ints([0, 0, 1]), 2, "max")), [2, 4]);

  const gcn = new c.GCNConv(1, 1);
  gcn.loadStateDict({ "lin.weight": c.tensor([[2]]), bias: c.tensor([1]) });
  same(
    await flat(
      gcn
        .forward(
          x,
          new c.Edges(
            ints([
              [0, 1],
              [1, 0],
            ]),
            3,
          ),
        )
        .round(),
    ),
    [4, 4, 9],
  );
  const pointConv = new c.PointConv(new c.nn.Sequential((it) => it.sum(1, { keepdim: true })));
  same(await flat(pointConv.forward(x, x, x, edges)), [7, 0, 0]);
  await refused(() => new c.Edges(ints([[0], [3]]), 3), "invalid", /node 3, which is missing/);
  await refused(() => edges.propagate(x, null, "min"), "TypeError", /one of "sum"/);
}

export async function collating(c) {
  const ints = (values) => c.tensor(values, { dtype: "i32" });
  const graph = (x, index) => ({
    nodes: { x: ints(x) },
    edges: { index: ints(index) },
    globals: { y: ints(x[0]) },
  });
  const graphs = [graph([5, 6], [[0], [1]]), graph([7], [[0], [0]])];
  const { nodes, edges, globals } = await new c.Collater({ graphs: 3, nodes: 4, edges: 3 }).collate(graphs);
  same(await Promise.all([nodes.x, nodes.batch, nodes.mask, edges.index, edges.mask, globals.y].map(flat)), [
    [5, 6, 7, 0],
    [0, 0, 1, 2],
    [1, 1, 1, 0],
    [0, 2, 3, 1, 2, 3],
    [1, 1, 0],
    [5, 7, 0],
  ]);
  await refused(
    () => new c.Collater({ graphs: 3, nodes: 2, edges: 3 }).collate(graphs),
    "invalid",
    /too large/,
  );

  const writes = "author writes paper";
  const typed = {
    nodes: { author: { x: ints([1]) }, paper: { x: ints([2, 3]) } },
    edges: { [writes]: { index: ints([[0], [1]]) } },
  };
  const collater = new c.Collater({
    graphs: 3,
    nodes: 3,
    edges: 9,
    nodesOf: { paper: 5 },
    edgesOf: { [writes]: 3 },
  });
  const batch = await collater.collateTyped([typed, typed]);
  same(
    [await flat(batch.nodes.paper.x), await flat(batch.edges[writes].index)],
    [
      [2, 3, 2, 3, 0],
      [0, 1, 2, 1, 3, 4],
    ],
  );
}

export async function flow(c) {
  const x = c.tensor(-4).withGrad();
  const y = c.cond(
    x.gt(0),
    () => x.sqrt(),
    () => x.mul(3),
  );
  let calls = 0;
  const [cube, steps] = c.forLoop(2, (power, step) => [power.mul(x), step.add(++calls)], [y, c.zeros([])]);
  cube.backward();
  same([await cube.item(), await steps.item(), await x.grad().item(), calls], [-192, 2, 144, 1]);
  await refused(
    () =>
      c.cond(
        x,
        () => x,
        () => [x],
      ),
    "TypeError",
    /like the one before/,
  );
  await refused(() => c.forLoop(2, (it) => it.unsqueeze(0), x), "invalid", /agree in shapes/);
  await refused(() => c.forLoop(2, () => JSON.parse("{"), x), "SyntaxError", /JSON/);
}

export async function compiling(c, device) {
  const run = async (isCompiled) => {
    device.manualSeed(1);
    const model = new c.nn.Sequential(new c.nn.Linear(3, 4), new c.nn.Dropout(0.5), new c.nn.Linear(4, 1));
    const [scale, optimizer] = [
      new c.nn.Buffer(c.tensor(1)),
      new c.optim.Adam(model.parameters(), { lr: 0.1 }),
    ];
    const backward = (x) => {
      const loss = model
        .forward(x)
        .mul(scale)
        .mseLoss(x.sum(1, { keepdim: true }));
      loss.backward();
      return loss;
    };
    const [train, losses] = [c.compile(backward, { state: { model, scale } }), []];
    for (let step = 0; step < 5; step++) {
      if (step === 3) model.eval();
      train.buffer("scale").set(c.tensor(1 + step));
      const x = c.randn([step < 4 ? 8 : 6, 3]);
      const loss = isCompiled ? await train.step(optimizer, x) : backward(x);
      if (!isCompiled) await optimizer.stepAndZeroGrad();
      losses.push(await loss.item());
    }
    same([train.compilations, train.compileTime > 0, optimizer.steps], [isCompiled ? 3 : 0, isCompiled, 5]);
    return losses;
  };
  const [wanted, got] = [await run(false), await run(true)];
  same(
    got.map((it, at) => Math.abs(it / wanted[at] - 1) < 1e-4),
    [true, true, true, true, true],
  );

  const [x, layer] = [c.ones([1, 2]), new c.nn.Linear(2, 2)];
  const reading = (it) => {
    x.data().catch(() => {});
    return it;
  };
  await refused(() => c.compile(reading).call(x), "invalid", /cannot be read/);
  await refused(() => c.compile((it) => layer.forward(it)).call(x), "invalid", /not in its state/);
  const stateless = () => c.compile((it) => layer.forward(it).sum().backward());
  await refused(
    () => stateless().step(new c.optim.Adam(layer.parameters()), x),
    "invalid",
    /not in the state/,
  );
  const write = c.compile((list, at, scale) => list.sliceScatterAt(x.mul(scale), 0, at));
  const written = await write.call(await write.call(c.zeros([3, 2]), 2, 0.5), 0, -1.5);
  same([await flat(written), write.compilations], [[-1.5, -1.5, 0, 0, 0.5, 0.5], 1]);
  const shifted = c.compile((it, number) => it.add(number)).call(c.tensor([1n]), 2 ** 40);
  same((await flat(shifted)).map(Number), [2 ** 40 + 1]);
  await refused(() => write.call(2, written, 0.5), "TypeError", /each input must be a Tensor/);
  // The device computes the second index, which is past the end.
  const pick = c.compile((at) => written.indexSelect(0, at.add(1)));
  await refused(async () => (await pick.call(c.tensor([0, 2], { dtype: "i32" }))).data(), "index", /index 3/);
  same(await flat(await pick.call(c.tensor([1, 0], { dtype: "i32" }))), [0.5, 0.5, 0, 0]);
  await refused(() => c.compile(async (it) => it), "TypeError", /async/);
  await refused(() => c.compile(() => 3).call(x), "TypeError", /each result must be a Tensor/);
  same(await Promise.all((await c.compile((it) => [it.neg(), it.sum()]).call(x)).map(flat)), [[-1, -1], [2]]);
}
