import { init, nn, optim, type Tensor, tensor, tidy } from "coracle";

async function main(): Promise<unknown[]> {
  await init({ device: "gpu" });
  const x = tensor([1, 2]).withGrad();
  {
    using loss = tidy(() => x.square().sum());
    loss.backward();
  }
  const gradient: Tensor | undefined = x.grad();
  const model = new nn.Sequential(new nn.Linear(2, 1), (it) => it.tanh());
  using optimizer = new optim.AdamW(model.parameters(), { lr: 0.1 });
  const step = () => optimizer.minimize(() => model.forward(x).mean());
  const first = await step();
  const falls = (await step()) < first;

  const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });
  const tokens = await new Promise((resolve) =>
    worker.addEventListener("message", ({ data }) => resolve(data)),
  );
  return [await gradient?.toArray(), falls, tokens];
}

export function mistakes(x: Tensor): void {
  // @ts-expect-error: the option is keepdim
  x.sum(0, { keepDims: true });
  // @ts-expect-error: there is no such dtype
  x.to("f128");
  // @ts-expect-error: it is a promise
  x.nonzero().shape;
  // @ts-expect-error: that is internal
  x.handle;
}

main()
  .catch(String)
  .then((result) => document.querySelector("output")?.append(JSON.stringify(result)));
