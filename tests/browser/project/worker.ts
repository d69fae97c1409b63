import { loadModel } from "coracle/models";

async function generate(): Promise<number[]> {
  using model = await loadModel("/tiny", { device: "gpu", gpuMemory: "16MiB" });
  const tokens: number[] = [];
  for await (const { token } of model.generate("Hi", { maxTokens: 8 })) tokens.push(token);
  return tokens;
}

generate()
  .catch(String)
  .then((result) => postMessage(result));
