"""Records what the `gguf` package makes of quantised blocks.

    python tests/python/blocks.py > tests/python/blocks.jsonl

Each line has 512 elements as random blocks, and their values. For the formats that coracle writes,
it also has the blocks that the package makes of `noise`.
"""

import base64
import json

import gguf
import numpy as np
from noise import noise

# Where each format has its f16 factors, which must be finite.
FACTORS = {"Q8_0": [0], "Q4_0": [0], "Q5_0": [0], "Q6_K": [208]}
FACTORS |= dict.fromkeys(["Q4_1", "Q5_1", "Q4_K", "Q5_K"], [0, 2])
FACTORS |= {"Q2_K": [80, 82], "Q3_K": [108], "MXFP4": []}
FACTORS |= dict.fromkeys("IQ4_NL IQ4_XS IQ3_S IQ3_XXS IQ2_S IQ2_XS IQ2_XXS".split(), [0])


def text(array):
    return base64.b64encode(array.tobytes()).decode()


random = np.random.default_rng(0)
for name, places in FACTORS.items():
    kind = gguf.GGMLQuantizationType[name]
    elements, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (512 // elements, size), np.uint8)
    for at in places:
        # Some of them are subnormal.
        shape = (len(blocks), 1)
        factors = random.normal(size=shape) * 10.0 ** random.integers(-6, 1, shape)
        blocks[:, at : at + 2] = factors.astype(np.float16).view(np.uint8)
    if name == "MXFP4":
        blocks[:, 0] = random.integers(100, 140, len(blocks))
    record = {"format": name, "blocks": text(blocks), "values": text(gguf.dequantize(blocks, kind))}
    if name in ["Q8_0", "Q4_0"]:
        record["of_noise"] = text(gguf.quantize(noise("blocks", [4, 128]).numpy() ** 3, kind))
    print(json.dumps(record))
