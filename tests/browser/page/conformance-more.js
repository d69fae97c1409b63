// Where `coracle/science` has another form than PyTorch's.

export function moreAdapters({ ones }, call, asTensor) {
  const turnedIf = (isTurned, it) => (isTurned ? it.adjoint() : it);
  /** `names` gives ours for each of PyTorch's that differs. */
  const renamed = (name, names) => (args) =>
    call(name, Object.fromEntries(Object.entries(args).map(([key, value]) => [names[key] ?? key, value])));
  const shortTime =
    (name) =>
    ({ winLength, returnComplex: _, window, ...rest }) =>
      call(name, { ...rest, window: window ?? ones(winLength ?? rest.nFft) });
  // A sum of integers is i64 unasked.
  const summing =
    (name) =>
    ({ dtype: _, ...rest }) =>
      call(name, rest);
  return {
    sum: summing("sum"),
    cumsum: summing("cumsum"),
    stft: shortTime("stft"),
    istft: shortTime("istft"),
    mv: renamed("mv", { vec: "other" }),
    bmm: renamed("bmm", { mat2: "other" }),
    addmm: renamed("addmm", { mat1: "left", mat2: "right" }),
    baddbmm: renamed("baddbmm", { batch1: "left", batch2: "right" }),
    solve: renamed("solve", { other: "b" }),
    lstsq: renamed("lstsq", { other: "b" }),
    affineGrid: renamed("affineGrid", { theta: "input" }),
    embeddingBag: renamed("embeddingBag", { indices: "input" }),
    ctcLoss: renamed("ctcLoss", { logProbs: "input" }),
    cholesky: ({ input, upper }) => turnedIf(upper, call("cholesky", { input: turnedIf(upper, input) })),
    choleskySolve: ({ input, other, upper }) =>
      call("choleskySolve", { b: input, lower: turnedIf(upper, other) }),
    solveTriangular({ input, other, upper = false, left = true, ...rest }) {
      const [a, b] = [input, other].map((it) => turnedIf(!left, it));
      return turnedIf(!left, call("solveTriangular", { ...rest, input: a, b, upper: upper === left }));
    },
    eigvalsh: ({ input, UPLO }) => call("eigvalsh", { input, upper: UPLO === "U" }),
    matrixNorm({ input, dim = [-2, -1], keepdim, ...rest }) {
      const norms = call("matrixNorm", { ...rest, input: input.movedim(dim, [-2, -1]) });
      return keepdim ? norms.unsqueeze(-1).unsqueeze(-1).movedim([-2, -1], dim) : norms;
    },
    tensordot({ dims = 2, ...rest }) {
      const from = (start) => Array.from({ length: dims }, (_, at) => start + at);
      const [own, otherDims] = Array.isArray(dims) ? dims : [from(-dims), from(0)];
      return call("tensordot", { ...rest, dims: own, otherDims });
    },
    isin: ({ elements, testElements, invert = false }) =>
      asTensor(elements).isin(asTensor(testElements)).ne(invert),
    instanceNorm: ({ useInputStats = true, momentum: _, runningMean, runningVar, ...rest }) =>
      useInputStats ? call("instanceNorm", rest) : call("batchNorm", { ...rest, runningMean, runningVar }),
    adaptiveMaxPool2d: ({ returnIndices, outputSize, ...rest }) =>
      call(`adaptiveMaxPool2d${returnIndices ? "WithIndices" : ""}`, {
        ...rest,
        outputSize: [outputSize].flat().map((it) => it ?? -1),
      }),
  };
}
