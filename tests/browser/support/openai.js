// Talks to a running `coracle serve` with OpenAI's client. It takes the URL, and in JSON the answer to expect.

import assert from "node:assert/strict";
import OpenAI from "openai";

const [baseURL, answer] = [process.argv[2], JSON.parse(process.argv[3])];
const client = new OpenAI({ baseURL, apiKey: "none", maxRetries: 0 });
const request = { model: "any", messages: [{ role: "user", content: "What is it?" }], max_tokens: 12 };

assert.equal((await client.chat.completions.create(request)).choices[0].message.content, answer);
const streamed = await client.chat.completions.stream({ ...request, logprobs: true }).finalChatCompletion();
assert.equal(streamed.choices[0].message.content, answer);
assert.equal(streamed.choices[0].logprobs.content.length, 12);

const tools = [
  { type: "function", function: { name: "tide", parameters: { type: "object", properties: {} } } },
];
const calling = client.chat.completions.stream({
  ...request,
  tools,
  tool_choice: "required",
  max_tokens: 200,
});
assert.deepEqual((await calling.finalMessage()).tool_calls[0].function, { name: "tide", arguments: "{}" });

const continuing = { model: "any", prompt: "A boat" };
let text = "";
for await (const chunk of await client.completions.create({ ...continuing, stream: true })) {
  text += chunk.choices[0].text;
}
assert.equal((await client.completions.create(continuing)).choices[0].text, text);
assert.equal(
  (await client.embeddings.create({ model: "any", input: "A boat" })).data[0].embedding.length,
  64,
);
assert.equal((await client.models.list()).data.length, 1);
await assert.rejects(client.chat.completions.create({ ...request, top_p: 2 }), OpenAI.BadRequestError);
