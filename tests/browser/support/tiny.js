// A tiny Llama of random weights, in the Hugging Face layout.

import { closeSync, openSync, writeFileSync, writeSync } from "node:fs";
import { join } from "node:path";
import { native, temporaryFolder } from "./machine.js";

/** Token n is the byte n. */
function byteTokenizer() {
  let moved = 256;
  const prints = (byte) => (byte > 32 && byte < 127) || (byte > 160 && byte !== 173);
  const vocab = Array.from({ length: 256 }, (_, byte) => [
    String.fromCharCode(prints(byte) ? byte : moved++),
    byte,
  ]);
  const bytes = { type: "ByteLevel", add_prefix_space: false, trim_offsets: false };
  return {
    version: "1.0",
    added_tokens: [],
    pre_tokenizer: bytes,
    decoder: bytes,
    model: { type: "BPE", vocab: Object.fromEntries(vocab), merges: [] },
  };
}

/** Writes f32 tensors after `padding` bytes of one that nothing reads, which take no room on disk. */
export function writeWeights(file, tensors, padding = 0) {
  const header = padding
    ? { padding: { dtype: "U8", shape: [16, padding / 16], data_offsets: [0, padding] } }
    : {};
  let end = padding;
  for (const [name, shape, data] of tensors) {
    header[name] = { dtype: "F32", shape, data_offsets: [end, end + data.byteLength] };
    end += data.byteLength;
  }
  const text = JSON.stringify(header);
  const start = Math.ceil((text.length + 8) / 4096) * 4096;
  const json = Buffer.from(text.padEnd(start - 8));
  const descriptor = openSync(file, "w");
  writeSync(descriptor, Buffer.concat([new Uint8Array(BigUint64Array.of(BigInt(json.length)).buffer), json]));
  for (const [name, , data] of tensors)
    writeSync(descriptor, data, 0, data.byteLength, start + header[name].data_offsets[0]);
  closeSync(descriptor);
}

/** Its folder. With an `inner` of 4096 the weights take 6 MB. With `experts` it is a Mixtral. */
export function writeModel({
  folder = temporaryFolder(),
  seed = 1,
  padding = 0,
  inner = 96,
  experts = 0,
} = {}) {
  const width = 64;
  const gated = (gate, up, down) => [
    [gate, [inner, width]],
    [up, [inner, width]],
    [down, [width, inner]],
  ];
  const expert = (_, at) => gated(...["w1", "w3", "w2"].map((it) => `block_sparse_moe.experts.${at}.${it}`));
  const feedForward = experts
    ? [["block_sparse_moe.gate", [experts, width]], ...Array.from({ length: experts }, expert).flat()]
    : gated("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj");
  const layer = (at) =>
    [
      ...["q", "k", "v", "o"].map((it) => [`self_attn.${it}_proj`, [width, width]]),
      ...feedForward,
      ...["input", "post_attention"].map((it) => [`${it}_layernorm`, [width]]),
    ].map(([name, shape]) => [`model.layers.${at}.${name}`, shape]);
  const shapes = [
    ["model.embed_tokens", [256, width]],
    ...layer(0),
    ...layer(1),
    ["model.norm", [width]],
    ["lm_head", [256, width]],
  ];
  let state = seed;
  function noise() {
    state = (state * 48271) % 2147483647;
    return state / 2147483647 - 0.5;
  }
  // A large embedding keeps the reply from being one token over and over.
  const tensors = shapes.map(([name, shape]) => [
    `${name}.weight`,
    shape,
    Float32Array.from(
      { length: shape[0] * (shape[1] ?? 1) },
      () => noise() * (name.includes("embed") ? 40 : 1),
    ),
  ]);
  writeWeights(join(folder, "model.safetensors"), tensors, padding);
  const files = {
    "config.json": {
      ...(experts
        ? { model_type: "mixtral", num_local_experts: experts, num_key_value_heads: 2 }
        : { model_type: "llama" }),
      vocab_size: 256,
      hidden_size: width,
      intermediate_size: inner,
      num_hidden_layers: 2,
      num_attention_heads: 2,
      max_position_embeddings: 1024,
    },
    "tokenizer.json": byteTokenizer(),
    "tokenizer_config.json": {
      chat_template: "{% for it in messages %}{{ it.role }}:{{ it.content }}\n{% endfor %}>",
    },
  };
  for (const [name, json] of Object.entries(files)) writeFileSync(join(folder, name), JSON.stringify(json));
  return folder;
}

/** What the command line answers to "Hi". */
export function nativeReply(folder, count = 8) {
  return JSON.parse(
    native(
      "coracle",
      "generate",
      folder,
      "--prompt",
      "Hi",
      "--max-tokens",
      `${count}`,
      "--device",
      "cpu",
      "--json",
    ),
  );
}
