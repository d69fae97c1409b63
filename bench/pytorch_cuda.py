"""Times the work of `coracle bench` on coracle and on PyTorch, on one NVIDIA GPU.

It needs torch with CUDA, and transformers. PyTorch runs eagerly, as most people run it. Its f32
products do not use TF32, and its model is all bf16, where coracle keeps activations in f32.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from figures import Figures, compare, coracle
from transformers import LlamaConfig, LlamaForCausalLM

REPEATS, DECODE_TOKENS = 9, 64
SMOLLM2_135M = LlamaConfig(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
    tie_word_embeddings=True,
)


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """For one call, as the median of runs that follow an untimed one."""
    times = []
    for _ in range(REPEATS + 1):
        started = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - started) / calls)
    return statistics.median(times[1:])


def kernels() -> Figures:
    small, large = torch.randn(2, 1024, 1024), torch.randn(2, 4096, 4096)
    x, weight = torch.randn(1, 4096).bfloat16(), torch.randn(32768, 4096).bfloat16()
    return {
        "matmul_gflops": 2 * 1024**3 / seconds(lambda: small[0] @ small[1], 100) / 1e9,
        "large_matmul_gflops": 2 * 4096**3 / seconds(lambda: large[0] @ large[1], 10) / 1e9,
        "matvec_gb_per_s": weight.nbytes / seconds(lambda: x @ weight.T, 100) / 1e9,
    }


def language_model(prompt_tokens: int) -> Figures:
    model = LlamaForCausalLM(SMOLLM2_135M).bfloat16()
    prompt = torch.randint(49152, (1, prompt_tokens))

    def reply(steps: int) -> None:
        tokens, cache = prompt, None
        for _ in range(1 + steps):
            output = model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
            tokens, cache = output.logits.argmax(-1), output.past_key_values
            tokens.item()

    prefill = seconds(lambda: reply(0))
    decode = seconds(lambda: reply(DECODE_TOKENS)) - prefill
    return {
        "prefill_tokens_per_s": prompt_tokens / prefill,
        "decode_tokens_per_s": DECODE_TOKENS / decode,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument("--prompt-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    torch.set_default_device("cuda")
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    ours = ["--device", "gpu", "--repeats", str(REPEATS), "--decode-tokens", str(DECODE_TOKENS)]
    ours += ["--prompt-tokens", str(options.prompt_tokens)]
    compare(
        {
            "coracle": lambda: coracle(options.coracle, ours),
            "PyTorch": lambda: kernels() | language_model(options.prompt_tokens),
        },
        options.rounds,
    )


if __name__ == "__main__":
    main()
