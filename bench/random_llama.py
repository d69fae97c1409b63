"""Writes GGUF files of random weights in the shapes of real Llama models, with no tokenizer."""

from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

VOCABULARY, HEADS, KEY_HEADS, CONTEXT = 128_256, 32, 8, 16_384


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    is_tied: bool


SHAPES = {
    "Llama 3.2 1B": Shape(16, 2048, 8192, is_tied=True),
    "Llama 3.1 8B": Shape(32, 4096, 14_336, is_tied=False),
}


def matrices(shape: Shape) -> dict[str, tuple[int, int]]:
    width, keys = shape.width, shape.width // HEADS * KEY_HEADS
    of_a_layer = {
        "attn_q": (width, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, width),
        "ffn_gate": (shape.inner, width),
        "ffn_up": (shape.inner, width),
        "ffn_down": (width, shape.inner),
    }
    ends = ["token_embd"] if shape.is_tied else ["token_embd", "output"]
    return dict.fromkeys(ends, (VOCABULARY, width)) | {
        f"blk.{layer}.{name}": sizes
        for layer in range(shape.layers)
        for name, sizes in of_a_layer.items()
    }


def q4_0_blocks(count: int) -> np.ndarray:
    """Each is an f16 scale and 32 codes. The scales have both signs, so the mean weight is 0."""
    random = np.random.default_rng(0)
    blocks = np.frombuffer(random.bytes(18 * count), np.uint8).reshape(count, 18).copy()
    scales = random.uniform(-0.006, 0.006, (count, 1)).astype(np.float16)
    blocks[:, :2] = scales.view(np.uint8)
    return blocks


def write(shape: Shape, path: Path) -> None:
    """Every matrix is in q4_0."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(shape.layers)
    writer.add_context_length(CONTEXT)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KEY_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(500_000)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    norms = [f"blk.{layer}.{it}" for layer in range(shape.layers) for it in ["attn", "ffn"]]
    for name in [*norms, "output"]:
        writer.add_tensor(f"{name}_norm.weight", np.ones(shape.width, np.float32))
    blocks = q4_0_blocks(VOCABULARY * shape.width // 32)
    for name, (rows, depth) in matrices(shape).items():
        stored = blocks[: rows * depth // 32].reshape(rows, -1)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
