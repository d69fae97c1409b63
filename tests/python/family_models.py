"""Has transformers and PEFT make a random model of each family, with what they compute.

    python tests/python/family_models.py FOLDER

FOLDER/NAME has the model, an `adapter` and `wanted.safetensors`.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
from families import Settings, families
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

VOCABULARY, REPLY = 1024, 10
# The first is longer than any window, a page, and a chunk of the delta rule.
PROMPTS = [[(37 * at * at + 11 * at + n) % 1000 for at in range(n)] for n in (83, 30, 9)]
FAMILIES = families(width=160, head=32, inner=128, window=12)
NO_ENDS = {"bos_token_id": None, "eos_token_id": None}
EYES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_EYES = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
UNIFIED_EYES = {"mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 4, "patch_size": 2}
# Its attention is that of the mixture, and its class ignores the settings of experts.
FAMILIES["gemma4_unified"] = ("gemma4_unified_text", FAMILIES["gemma4_moe"][1])
# The model type of each checkpoint that also sees, its text part and the rest of its config.
SEEING: dict[str, tuple[str, Settings]] = {
    "gemma3": ("gemma3_usual", {"vision_config": EYES}),
    "gemma4": ("gemma4", {"vision_config": EYES | {"num_key_value_heads": 2, "head_dim": 16}}),
    "gemma4_unified": ("gemma4_unified", {"vision_config": UNIFIED_EYES}),
    "mistral3": ("ministral3", {"vision_config": EYES | {"head_dim": 16}}),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_EYES, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_EYES}),
}


def randomise(model: torch.nn.Module) -> None:
    """The usual start has tiny matrices and plain gains, which would hide most mistakes."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 or "bias" in name:
            tensor.add_(0.3 * torch.randn_like(tensor))
        elif tensor.is_floating_point():
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        if "gate_up_proj" in name and "bias" in name:
            # So that some reach the limits of gpt-oss.
            tensor.mul_(15)


def byte_tokenizer() -> Tokenizer:
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    tokens += [f"[{at}]" for at in range(len(tokens), VOCABULARY)]
    tokenizer = Tokenizer(models.BPE({it: at for at, it in enumerate(tokens)}, [("a", "b")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def text_config(family: str) -> Any:
    kind, settings = FAMILIES[family]
    per_layer = {"vocab_size_per_layer_input": VOCABULARY} if kind == "gemma4_text" else {}
    copied = json.loads(json.dumps(settings)) | {"pad_token_id": VOCABULARY - 1}
    return AutoConfig.for_model(kind, vocab_size=VOCABULARY, **NO_ENDS, **per_layer, **copied)


def adapt(model: Any, folder: Path) -> Any:
    of_text = [(n, it) for n, it in model.named_modules() if "layers" in n and "vis" not in n]
    linear = [name for name, module in of_text if type(module) is torch.nn.Linear]
    stacks = [n for n, it in model.named_parameters() if "experts" in n and it.ndim == 3]
    config = LoraConfig(r=3, lora_alpha=5, target_modules=linear, target_parameters=stacks or None)
    adapted = get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    adapted.save_pretrained(folder / "adapter")
    return adapted


def gradients(model: Any) -> dict[str, torch.Tensor]:
    """Under the names that the weights have in the model, and those that they have in its file."""
    twin = copy.deepcopy(model)
    for copied, own in zip(twin.parameters(), model.parameters(), strict=True):
        copied.data = torch.zeros_like(own) if own.grad is None else own.grad
    with tempfile.TemporaryDirectory() as folder:
        twin.save_pretrained(folder)
        saved = {n: it.clone() for n, it in load_file(f"{folder}/model.safetensors").items()}
    return saved | dict(twin.named_parameters())


def answer(folder: Path, maker: Any) -> None:
    model = maker.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.tensor(PROMPTS[:1])
    output = model(tokens)
    loss = torch.nn.functional.cross_entropy(output.logits[0, :-1], tokens[0, 1:])
    loss.backward()
    wanted = {f"grad.{name}": it for name, it in gradients(model).items()}
    wanted |= {"logits": output.logits, "loss": loss}
    with torch.no_grad():
        for at, prompt in enumerate(PROMPTS):
            whole = model.generate(torch.tensor([prompt]), max_new_tokens=REPLY, do_sample=False)
            wanted[f"prompt.{at}"], wanted[f"reply.{at}"] = (
                whole[0].int().split([len(prompt), REPLY])
            )
        wanted["adapted"] = adapt(model, folder)(tokens).logits
    save_file({n: it.detach().clone() for n, it in wanted.items()}, folder / "wanted.safetensors")


def make(folder: Path, config: Any, maker: Any = AutoModelForCausalLM, **saving: Any) -> None:
    torch.manual_seed(1)
    model = maker.from_config(config)
    randomise(model)
    model.save_pretrained(folder, **saving)
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    answer(folder, maker)


def pack(folder: Path, source: Path, method: str, maker: Any = AutoModelForCausalLM) -> None:
    """Stores a model as its publisher packs it. The answers are those of the unpacked weights."""
    tensors, config = load_file(source / "model.safetensors"), AutoConfig.from_pretrained(source)
    packed = dict(tensors)
    for name, tensor in tensors.items():
        if method == "mxfp4" and "experts" in name and tensor.ndim == 3:
            shape = (tensor.shape[0], tensor.shape[2], tensor.shape[1] // 32)
            blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, shape, dtype=torch.uint8)
            del packed[name]
            packed |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensors[name] = convert_moe_packed_tensors(blocks, scales).float().contiguous()
        elif method == "fp8" and maker is not AutoModelForCausalLM:
            # One scale for a whole weight, and one for its input, which only kernels in FP8 use.
            if name.endswith("proj.weight") and "language_model" in name:
                scale = torch.rand(()) / 100 + 0.01
                packed[name] = (tensor / scale).to(torch.float8_e4m3fn)
                packed[f"{name}_scale_inv"] = scale
                packed[name.replace(".weight", ".activation_scale")] = torch.rand(())
                tensors[name] = (packed[name].float() * scale).bfloat16().float()
        elif method == "fp8" and name.endswith("proj.weight"):
            scales = torch.rand(tensor.shape[0] // 32, tensor.shape[1] // 16) / 100 + 0.01
            each = torch.kron(scales, torch.ones(32, 16))
            packed |= {name: (tensor / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            tensors[name] = (packed[name].float() * each).bfloat16().float()
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    answer(folder, maker)
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    size = [32, 16] if maker is AutoModelForCausalLM else None
    tile = {"weight_block_size": size} if method == "fp8" else {}
    settings["quantization_config"] = {"quant_method": method, **tile}
    (folder / "config.json").write_text(json.dumps(settings))
    byte_tokenizer().save(str(folder / "tokenizer.json"))


def make_all(root: Path) -> None:
    # Its chunked form subtracts long sums, which leaves the decay's gradients with three digits.
    for module in [modeling_qwen3_5, modeling_qwen3_5_moe]:
        vars(module)["torch_chunk_gated_delta_rule"] = module.torch_recurrent_gated_delta_rule
    for name in FAMILIES:
        make(root / name, text_config(name))
    for kind, (text, rest) in SEEING.items():
        config = AutoConfig.for_model(kind, text_config=text_config(text).to_dict(), **rest)
        config.eos_token_id = None
        make(root / f"{kind}_seeing", config, AutoModelForImageTextToText)
    for name in ["mixtral", "granite_moe"]:
        make(root / f"{name}_stacked", text_config(name), save_original_format=False)
    pack(root / "gpt_oss_mxfp4", root / "gpt_oss", "mxfp4")
    pack(root / "ministral3_fp8", root / "ministral3", "fp8")
    pack(root / "mistral3_fp8", root / "mistral3_seeing", "fp8", AutoModelForImageTextToText)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    make_all(Path(sys.argv[1]))
