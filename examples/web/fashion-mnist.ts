// The data set, and a network for it. `examples/fashion_mnist` has the same network in Rust.

import { nn, type Tensor, tensor, tidy } from "coracle";

export const CLASSES = [
  "T-shirt",
  "Trousers",
  "Pullover",
  "Dress",
  "Coat",
  "Sandal",
  "Shirt",
  "Sneaker",
  "Bag",
  "Boot",
];
const SIDE = 28;

/** A copy beside the page comes first. */
const FOLDERS = [
  "./fashion-mnist/",
  "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
];

async function fetchIdx(file: string, headerBytes: number): Promise<Uint8Array> {
  for (const folder of FOLDERS) {
    const response = await fetch(`${folder}${file}.gz`).catch(() => undefined);
    if (!response?.ok) continue;
    let bytes = new Uint8Array(await response.arrayBuffer());
    // Some servers unpack it on the way.
    if (bytes[0] === 0x1f) {
      bytes = new Uint8Array(
        await new Response(
          new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip")),
        ).arrayBuffer(),
      );
    }
    if (bytes[0] === 0 && bytes[2] === 8) return bytes.subarray(headerBytes);
  }
  throw new Error(`Cannot download ${file}.gz. Put the data set in a folder fashion-mnist beside this page.`);
}

export class Images {
  private constructor(
    readonly pixels: Uint8Array,
    readonly labels: Uint8Array,
  ) {}

  static async fetch(part: "train" | "t10k"): Promise<Images> {
    return new Images(
      ...(await Promise.all([
        fetchIdx(`${part}-images-idx3-ubyte`, 16),
        fetchIdx(`${part}-labels-idx1-ubyte`, 8),
      ])),
    );
  }

  /** Pixels [N, 28, 28] and labels [N]. */
  batch(rows: readonly number[]): [Tensor, Tensor] {
    const size = SIDE * SIDE;
    const pixels = new Uint8Array(rows.length * size);
    for (const [at, row] of rows.entries())
      pixels.set(this.pixels.subarray(row * size, (row + 1) * size), at * size);
    const labels = Int32Array.from(rows, (row) => this.labels[row] ?? 0);
    return [tensor(pixels, { shape: [rows.length, SIDE, SIDE] }), tensor(labels)];
  }
}

class Block extends nn.Module {
  conv: nn.Conv2d;
  norm: nn.BatchNorm;

  constructor(inputs: number, outputs: number) {
    super();
    this.conv = new nn.Conv2d(inputs, outputs, 3, { padding: 1 });
    this.norm = new nn.BatchNorm(outputs);
  }

  forward(x: Tensor): Tensor {
    return this.norm.forward(this.conv.forward(x)).relu().maxPool2d(2);
  }
}

/** From pixels [N, 28, 28] between 0 and 255 to the logits of ten classes. */
export class Network extends nn.Module {
  blocks = [new Block(1, 16), new Block(16, 32)];
  classifier = new nn.Linear(32 * 7 * 7, CLASSES.length);

  forward(pixels: Tensor): Tensor {
    return tidy(() => {
      const features = this.blocks.reduce((x, block) => block.forward(x), pixels.unsqueeze(1).div(255));
      return this.classifier.forward(features.flatten(1));
    });
  }
}
