// Each library in its fastest usual form.

import * as jax from "@jax-js/jax";
import * as tf from "@tensorflow/tfjs";
import "@tensorflow/tfjs-backend-webgpu";
import * as coracle from "coracle";
import * as ort from "onnxruntime-web/webgpu";
import { onnxModel } from "./onnx.js";
import { LEARNING_RATE, type Library, type Matrix } from "./work.js";

async function withCoracle(): Promise<Library> {
  const { init, nn, optim, tensor, tidy } = coracle;
  await init({ device: "gpu" });
  const put = ({ data, shape }: Matrix) => tensor(data, { shape });
  return {
    async matmul(left, right) {
      const [a, b] = [put(left), put(right)];
      return () => tidy(() => a.matmul(b).data());
    },
    async chain(first, second) {
      const [a, b] = [put(first), put(second)];
      return () => tidy(() => a.mul(b).add(a).tanh().mul(b).add(a.sigmoid()).data());
    },
    async train(inputs, targets, starts) {
      const [x, y, weights] = [put(inputs), put(targets), starts.map((it) => new nn.Parameter(put(it)))];
      const optimizer = new optim.SGD(weights, { lr: LEARNING_RATE });
      const loss = () =>
        weights.reduce<coracle.Tensor>((h, w, at) => (at ? h.relu() : h).matmul(w), x).mseLoss(y);
      return async () => [await optimizer.minimize(loss)];
    },
  };
}

async function withJax(): Promise<Library> {
  const { jit, nn, numpy: np, valueAndGrad } = jax;
  await jax.init("webgpu");
  jax.defaultDevice("webgpu");
  const put = ({ data, shape }: Matrix) => np.array(data, { shape });
  return {
    async matmul(left, right) {
      const [a, b] = [put(left), put(right)];
      return () => np.matmul(a.ref, b.ref).data();
    },
    async chain(first, second) {
      const [a, b] = [put(first), put(second)];
      const chain = jit((p: jax.Array, q: jax.Array) =>
        np.tanh(p.ref.mul(q.ref).add(p.ref)).mul(q).add(nn.sigmoid(p)),
      );
      return () => chain(a.ref, b.ref).data();
    },
    async train(inputs, targets, starts) {
      const [x, y] = [put(inputs), put(targets)];
      let weights = starts.map(put);
      const lossOf = (all: jax.Array[], p: jax.Array, q: jax.Array) =>
        np.square(all.reduce((h, w, at) => np.matmul(at ? nn.relu(h) : h, w), p).sub(q)).mean();
      const step = jit((all: jax.Array[], p: jax.Array, q: jax.Array) => {
        const [loss, grads] = valueAndGrad(lossOf)(
          all.map((it) => it.ref),
          p,
          q,
        );
        return [loss, ...all.map((it, at) => it.sub((grads[at] as jax.Array).mul(LEARNING_RATE)))];
      });
      return () => {
        const [loss, ...next] = step(weights, x.ref, y.ref);
        weights = next;
        return (loss as jax.Array).data();
      };
    },
  };
}

async function withTensorFlow(): Promise<Library> {
  if (!(await tf.setBackend("webgpu"))) throw new Error("TensorFlow.js has no WebGPU");
  const put = ({ data, shape }: Matrix) => tf.tensor(data, shape);
  const read = (result: tf.Tensor) => result.data().finally(() => result.dispose());
  return {
    async matmul(left, right) {
      const [a, b] = [put(left), put(right)];
      return () => read(tf.matMul(a, b));
    },
    async chain(first, second) {
      const [a, b] = [put(first), put(second)];
      return () => read(tf.tidy(() => a.mul(b).add(a).tanh().mul(b).add(a.sigmoid())));
    },
    async train(inputs, targets, starts) {
      const [x, y, weights] = [put(inputs), put(targets), starts.map((it) => tf.variable(put(it)))];
      const optimizer = tf.train.sgd(LEARNING_RATE);
      const loss = () =>
        weights
          .reduce<tf.Tensor>((h, w, at) => (at ? h.relu() : h).matMul(w), x)
          .sub(y)
          .square()
          .mean<tf.Scalar>();
      return () => read(optimizer.minimize(loss, true, weights) as tf.Scalar);
    },
  };
}

async function withOnnxRuntime(): Promise<Library> {
  ort.env.wasm.wasmPaths = "/ort/";
  const executionProviders = ["webgpu"];
  async function put({ data, shape }: Matrix): Promise<ort.Tensor> {
    const model = onnxModel({ a: shape }, [
      ["Relu", "a", "b"],
      ["Sub", "a", "b", "c"],
      ["Add", "b", "c", "out"],
    ]);
    const copy = await ort.InferenceSession.create(model, {
      executionProviders,
      preferredOutputLocation: "gpu-buffer",
    });
    return (await copy.run({ a: new ort.Tensor(data, shape) })).out as ort.Tensor;
  }
  async function graph(a: Matrix, b: Matrix, nodes: string[][]) {
    const session = await ort.InferenceSession.create(onnxModel({ a: a.shape, b: b.shape }, nodes), {
      executionProviders,
    });
    const inputs = { a: await put(a), b: await put(b) };
    return async () => (await session.run(inputs)).out?.data as Float32Array;
  }
  return {
    matmul: (a, b) => graph(a, b, [["MatMul", "a", "b", "out"]]),
    chain: (a, b) =>
      graph(a, b, [
        ["Mul", "a", "b", "c"],
        ["Add", "c", "a", "d"],
        ["Tanh", "d", "e"],
        ["Mul", "e", "b", "f"],
        ["Sigmoid", "a", "g"],
        ["Add", "f", "g", "out"],
      ]),
  };
}

export const LIBRARIES = {
  coracle: withCoracle,
  "jax-js": withJax,
  "TensorFlow.js": withTensorFlow,
  "ONNX Runtime Web": withOnnxRuntime,
};
