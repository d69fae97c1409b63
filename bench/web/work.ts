// The work that every library does, on the same numbers.

export interface Matrix {
  shape: [number, number];
  data: Float32Array<ArrayBuffer>;
}

/** Does the work once, and reads the result back. Its inputs are on the GPU already. */
export type Run = () => Promise<ArrayLike<number>>;

export interface Library {
  matmul(left: Matrix, right: Matrix): Promise<Run>;
  /** `tanh(a * b + a) * b + sigmoid(a)` */
  chain(a: Matrix, b: Matrix): Promise<Run>;
  /** One step of SGD on a ReLU network's mean squared error. It gives the loss. */
  train?(x: Matrix, y: Matrix, weights: Matrix[]): Promise<Run>;
}

export const LEARNING_RATE = 0.01;

function matrix(rows: number, columns: number, seed: number, scale = 1): Matrix {
  let state = seed * 7919;
  const data = Float32Array.from({ length: rows * columns }, () => {
    state = (state * 48271) % 2147483647;
    return (state / 2147483647 - 0.5) * scale;
  });
  return { shape: [rows, columns], data };
}

export const WORK: Record<string, (library: Library) => Promise<Run> | undefined> = {
  "matmul 512³": (it) => it.matmul(matrix(512, 512, 1), matrix(512, 512, 2)),
  "matmul 1024³": (it) => it.matmul(matrix(1024, 1024, 1), matrix(1024, 1024, 2)),
  "matrix-vector 1 x 2048 x 8192": (it) => it.matmul(matrix(1, 2048, 1), matrix(2048, 8192, 2)),
  "chain of 6 ops on 2²⁰ elements": (it) => it.chain(matrix(1024, 1024, 1), matrix(1024, 1024, 2)),
  "MLP step, 784-256-128-10, batch 64": (it) =>
    it.train?.(matrix(64, 784, 1), matrix(64, 10, 2), [
      matrix(784, 256, 3, 0.2),
      matrix(256, 128, 4, 0.2),
      matrix(128, 10, 5, 0.2),
    ]),
};
