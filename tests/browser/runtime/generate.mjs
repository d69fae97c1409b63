// Prints a model's reply to "Hi" on the CPU, or why there is none.

import { loadModel } from "coracle/models";

const [source, options = "{}"] = process.argv.slice(2);
try {
  const [model, tokens] = [await loadModel(source, { device: "cpu", ...JSON.parse(options) }), []];
  for await (const { token } of model.generate("Hi", { maxTokens: 8 })) tokens.push(token);
  console.log(JSON.stringify({ tokens, budget: model.device.stats().budget }));
} catch ({ message }) {
  console.log(JSON.stringify({ message }));
}
