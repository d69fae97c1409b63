"""Records how the files around a tiny model change what transformers, PEFT and
sentence-transformers compute.

    python tests/python/tiny_files.py > tests/python/tiny_files.jsonl

A record names a model of tiny_models.jsonl, or the one of tiny_bert.json. Its "files" are laid over
that model's folder: the keys of a JSON object are added to those that the file has, a string
is a file's text, and a safetensors file is given as the shapes of its tensors, whose values follow
from their names. The adapters need PEFT 0.22 or later.
"""

import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import peft
import torch
from peft import IA3Config, LoraConfig, PeftModel, TrainableTokensConfig, get_peft_model
from peft.tuners.lora.variants import QALoraLinearVariant
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from tiny_models import RECORDED_LOGITS, TOKENS, weight
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

Json = dict[str, Any]

HERE = Path(__file__).parent
LINES = [
    *(HERE / "tiny_models.jsonl").read_text().splitlines(),
    (HERE / "tiny_bert.json").read_text(),
]
MODELS = {record["name"]: record for record in map(json.loads, LINES)}
REPLY_LEN = 24
TEXTS = ["Pack my box with five dozen liquor jugs, and MORE!", "A [SEP] b"]


def lay(folder: Path, files: Json, dtype: torch.dtype = torch.float32) -> None:
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(exist_ok=True)
        if name.endswith(".safetensors"):
            tensors = {key: weight(key, torch.Size(it)).to(dtype) for key, it in content.items()}
            save_file(tensors, path, metadata={"format": "pt"})
        elif isinstance(content, str):
            path.write_text(content)
        else:
            before = json.loads(path.read_text()) if path.exists() else None
            path.write_text(json.dumps(before | content if before else content))


def write(folder: Path, model: str, files: Json) -> None:
    config = MODELS[model]["config"]
    lay(folder, {"config.json": config})
    dtype = getattr(torch, config.get("dtype", "float32"))
    lay(folder, {"model.safetensors": MODELS[model]["shapes"]}, dtype)
    tokenizer = Tokenizer(models.BPE({it: byte for byte, it in bytes_to_unicode().items()}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "~"}
    lay(folder, {"tokenizer_config.json": named})
    lay(folder, files)


def load(folder: Path) -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def rounded(values: torch.Tensor) -> list[float]:
    return [round(value, 5) for value in values.flatten().tolist()]


def load_adapted(folder: Path) -> Any:
    model = load(folder)
    if (folder / "adapter").exists():
        saved = load_file(folder / "adapter/adapter_model.safetensors")
        for tensor in (it for name, it in saved.items() if name.endswith("lm_head.weight")):
            model.resize_token_embeddings(len(tensor), mean_resizing=False)
        model = PeftModel.from_pretrained(model, folder / "adapter").eval()
    return model


def logits(folder: Path) -> Json:
    model = load_adapted(folder)
    return {"logits": rounded(model(torch.tensor([TOKENS])).logits[0, -1, :RECORDED_LOGITS])}


def reply(folder: Path, prompt: list[int] = TOKENS) -> Json:
    tokens = torch.tensor([prompt])
    options = {"tokenizer": AutoTokenizer.from_pretrained(folder), "max_new_tokens": REPLY_LEN}
    model = load_adapted(folder)
    whole = model.generate(tokens, attention_mask=tokens >= 0, do_sample=False, **options)
    return {"prompt": prompt, "reply": whole[0, len(prompt) :].tolist()}


def vectors(folder: Path) -> Json:
    model = SentenceTransformer(str(folder), device="cpu")
    each = [model.encode(text, convert_to_tensor=True) for text in TEXTS]
    # Every fifth number is enough to see each part of a vector.
    return {"texts": TEXTS, "width": len(each[0]), "vectors": [rounded(it[::5]) for it in each]}


def record(name: str, model: str, files: Json, compute: Callable[[Path], Json]) -> Json:
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        write(Path(folder), model, files)
        return {"name": name, "model": model, "files": files} | compute(Path(folder))


def configs() -> Iterator[Json]:
    yarn = {"rope_type": "yarn", "factor": 16.0, "rope_theta": 500.0, "beta_fast": 0}
    divisors = [1.0, 2.0, 3.0, 4.0]
    fixed = {"short_factor": divisors, "long_factor": divisors, "attention_factor": 1.5}
    cases: list[tuple[str, str, Json]] = [
        ("layer_types", "mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        (
            "outer_context",
            "llama2",
            {"rope_parameters": yarn, "original_max_position_embeddings": 16},
        ),
        ("outer_context_first", "llama3", {"original_max_position_embeddings": 16}),
        ("empty_scaling", "llama_linear", {"rope_scaling": {}}),
        ("fixed_divisors", "llama2", {"rope_parameters": {"rope_type": "longrope"} | fixed}),
        ("biases_of_others", "llama_biases", {"model_type": "mistral"}),
        ("aliases", "gpt2", {"num_attention_heads": 4}),
    ]
    for name, model, keys in cases:
        yield record(f"config::{name}", model, {"config.json": keys}, logits)


def generations() -> Iterator[Json]:
    model = "llama_biases"
    free = record("", model, {}, reply)["reply"]
    ends = {"eos_token_id": [free[3], 259]}
    cases: list[tuple[str, Json]] = [
        ("end_tokens", {"eos_token_id": [259, free[5]]}),
        ("repetition_penalty", {"repetition_penalty": 1.5}),
        ("prompt_reward", {"encoder_repetition_penalty": 3.0, "repetition_penalty": 1.2}),
        ("no_repeat", {"no_repeat_ngram_size": 2, "repetition_penalty": 0.3}),
        ("no_repeat_of_prompt", {"encoder_no_repeat_ngram_size": 1, "repetition_penalty": 0.3}),
        ("bad_words", {"bad_words_ids": [free[1:3], [free[3]], [free[6]]]} | ends),
        ("sequence_bias", {"sequence_bias": [[[7], 1.5], [[free[1], 9], 50.0]]}),
        ("min_length", {"min_length": len(TOKENS) + 4} | ends),
        ("min_length_met", {"min_length": len(TOKENS) + 3} | ends),
        ("min_new_tokens", {"min_new_tokens": 4, "min_length": 1} | ends),
        ("forced_end", {"forced_eos_token_id": [9, 8]}),
        ("decay", {"exponential_decay_length_penalty": [4, 1.5], "eos_token_id": 259}),
        ("suppressed", {"suppress_tokens": [free[2], 9999]}),
        ("suppressed_at_start", {"begin_suppress_tokens": free[:2]}),
        ("stop_strings", {"stop_strings": ["never", bytes(free[1:4]).decode()]}),
        ("stays_greedy", {"do_sample": True, "temperature": 5.0, "top_k": 9, "typical_p": 0.2}),
    ]
    # Where there is a generation_config.json, these count for nothing.
    older = {"config.json": {"eos_token_id": free[1], "no_repeat_ngram_size": 1}}
    for name, keys in cases:
        yield record(f"generation::{name}", model, older | {"generation_config.json": keys}, reply)
    yield record("generation::in_config", model, {"config.json": cases[1][1]}, reply)
    start = {"forced_bos_token_id": 5, "begin_suppress_tokens": [5, 138]}
    files = {"generation_config.json": start}
    yield record("generation::forced_start", model, files, lambda it: reply(it, [3]))


def adapter(model: str, config: Any, edits: Json, vocabulary: int | None = None) -> Json:
    """The files that PEFT writes for this config, less the settings that are off."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder, model, {})
        base = load(folder)
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
        get_peft_model(base, config).save_pretrained(folder / "adapter")
        saved = json.loads((folder / "adapter/adapter_config.json").read_text())
        tensors = load_file(folder / "adapter/adapter_model.safetensors")
    spare = ["auto_mapping", "base_model_name_or_path", "megatron_core", "peft_version"]
    kept = {key: it for key, it in saved.items() if it and key not in spare}
    if isinstance(kept.get("target_modules"), list):
        kept["target_modules"].sort()
    return {
        "adapter/adapter_config.json": kept | edits,
        "adapter/adapter_model.safetensors": {key: list(it.shape) for key, it in tensors.items()},
    }


def adapters() -> Iterator[Json]:
    ends, trained = ["embed_tokens", "lm_head"], [TOKENS[-1], 3, TOKENS[0]]
    both = {"target_modules": ["q_proj", "v_proj"]}
    saved = ["lm_head", "norm", "input_layernorm", "1.mlp"]
    cases: list[tuple[str, str, Json, Json]] = [
        ("head_and_embedding", "llama2", {"target_modules": ends}, {}),
        ("tied_embedding", "llama3", {"target_modules": ["embed_tokens"]}, {}),
        ("tied_head", "llama3", {"target_modules": ["lm_head"]}, {}),
        ("saved_modules", "llama2", {"modules_to_save": saved}, {}),
        ("saved_tied_embedding", "llama3", {"modules_to_save": ["embed_tokens"]}, {}),
        ("saved_tied_head", "llama3", {"modules_to_save": ["lm_head"]}, {}),
        (
            "ranks",
            "qwen3",
            both | {"rank_pattern": {"1.self_attn.v_proj": 3}, "use_rslora": True},
            {},
        ),
        ("dora", "llama_biases", {"target_modules": ["o_proj", *ends], "use_dora": True}, {}),
        ("dora_transposed", "gpt2", {"target_modules": ["c_attn", "wpe"], "use_dora": True}, {}),
        ("all_biases", "gpt2", {"target_modules": ["c_fc"], "bias": "all"}, {}),
        ("own_biases", "qwen2", {"bias": "lora_only", "lora_bias": True}, {}),
        ("some_blocks", "llama2", {"layers_to_transform": [1]}, {}),
        ("fewer_blocks_later", "llama2", {}, {"layers_to_transform": [0]}),
        ("pattern", "mistral", {"target_modules": r".*\.1\..*(up|k)_proj"}, {}),
        ("excluded_later", "llama2", both, {"exclude_modules": ".*v_proj"}),
        ("tokens", "llama2", {"trainable_token_indices": trained}, {}),
        ("tied_tokens", "llama3", {"trainable_token_indices": trained}, {}),
        (
            "tokens_by_layer",
            "llama2",
            {"trainable_token_indices": dict.fromkeys(ends, trained)},
            {},
        ),
        ("replicated", "llama2", {"layer_replication": [[0, 2], [0, 1]]}, {}),
    ]
    usual = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3, "target_modules": ["v_proj"]}
    for name, model, keys, edits in cases:
        files = adapter(model, LoraConfig(**usual | keys), edits)
        yield record(f"adapter::{name}", model, files, logits)
    files = adapter("llama2", LoraConfig(**usual, modules_to_save=ends), {}, vocabulary=264)
    yield record("adapter::more_tokens", "llama2", files, logits)
    files = adapter("llama3", TrainableTokensConfig(token_indices=trained), {})
    # It is the embedding's tensor again, and so cannot have values from its own name.
    del files["adapter/adapter_model.safetensors"][
        "base_model.model.lm_head.trainable_tokens_delta"
    ]
    yield record("adapter::tokens_alone", "llama3", files, logits)
    scaled = IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])
    yield record("adapter::ia3", "llama_biases", adapter("llama_biases", scaled, {}), logits)
    alphas = {"alpha_pattern": {"v_proj": 1, ".*_proj": 9}}
    files = adapter("qwen2", LoraConfig(**usual | both), alphas)
    # As text, its keys keep their order.
    files["adapter/adapter_config.json"] = json.dumps(files["adapter/adapter_config.json"])
    yield record("adapter::alphas_in_order", "qwen2", files, logits)
    files = adapter("llama2", LoraConfig(**usual), {})
    beside = {name.removeprefix("adapter/"): it for name, it in files.items()}
    # transformers has PEFT apply such an adapter.
    yield record("adapter::beside_the_model", "llama2", files, logits) | {"files": beside}


def lora_forms() -> Iterator[Json]:
    usual = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 3, "target_modules": ["v_proj"]}
    shapes = {"target_modules": ["k_proj", "o_proj", "up_proj", "down_proj"]}
    pissa, olora = {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}
    blocks = {"target_modules_bd_a": ["o_proj", "down"], "target_modules_bd_b": ["k_proj"]}
    blocks_of_two = {"use_bdlora": blocks | {"nblocks": 2, "match_strict": False}, "r": 4}
    cases: list[tuple[str, str, Json]] = [
        ("pissa", "llama_biases", shapes | pissa | {"rank_pattern": {"up_proj": 5}}),
        ("pissa_dora", "gpt2", pissa | {"target_modules": ["c_proj", "wpe"], "use_dora": True}),
        ("pissa_saved_head", "llama3", pissa | {"target_modules": ["v_proj", "lm_head"]}),
        ("olora", "llama2", shapes | olora | {"r": 3, "use_rslora": True}),
        ("olora_transposed", "gpt2", olora | {"target_modules": ["c_fc", "c_proj"]}),
        ("mica", "llama2", {"init_lora_weights": "mica"}),
        ("nora", "llama2", {"init_lora_weights": "nora"}),
        ("velora", "llama2", {"velora_config": {"num_groups": 4}}),
        ("monteclora", "llama2", {"monteclora_config": {"num_samples": 2}}),
        ("block_diagonal", "llama3", shapes | blocks_of_two),
        ("qalora_ignored", "llama2", {"use_qalora": True}),
        (
            "parameters",
            "llama3",
            {"target_parameters": ["up_proj.weight", "embed_tokens.weight"]}
            | {"rank_pattern": {"up_proj.weight": 3}, "layers_to_transform": [1]},
        ),
        (
            "parameters_transposed",
            "gpt2",
            {"target_modules": [], "target_parameters": ["c_proj.weight"]},
        ),
        ("tying", "llama3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tying_unheeded", "gpt2", {"target_modules": ["wte"], "ensure_weight_tying": True}),
    ]
    for name, model, keys in cases:
        files = adapter(model, LoraConfig(**usual | keys), {})
        if name == "tying":
            # They are the embedding's tensors again, and so cannot have values from their names.
            tensors = files["adapter/adapter_model.safetensors"]
            for key in [it for it in tensors if ".lm_head." in it]:
                del tensors[key]
        yield record(f"adapter::{name}", model, files, logits)
    invocation = TOKENS[15:17]
    activated = {"alora_invocation_tokens": invocation, "trainable_token_indices": TOKENS[:2]}
    files = adapter("llama2", LoraConfig(**usual | shapes | activated), {})
    yield record("adapter::alora", "llama2", files, logits)
    # It is invoked twice, after more tokens than coracle runs at once.
    prompt = TOKENS[:15] * 18 + [*invocation, 3, 4, *invocation, 5]
    yield record("adapter::alora_reply", "llama2", files, lambda it: reply(it, prompt))
    # PEFT pools the inputs only of layers that GPTQ has quantised.
    pooling = {"return_value": QALoraLinearVariant()}
    with mock.patch.object(peft.tuners.lora.Linear, "resolve_lora_variant", **pooling):
        config = LoraConfig(**usual | shapes, use_qalora=True, qalora_group_size=8)
        yield record("adapter::qalora", "llama2", adapter("llama2", config, {}), logits)


def other_adapters() -> Iterator[Json]:
    shapes = {"target_modules": ["k_proj", "up_proj", "down_proj"]}
    scaled = shapes | {"r": 3, "alpha": 2, "rank_pattern": {"up_proj": 1}}
    kept = {"0.self_attn.k_proj": [True, False, True], "1.mlp.up_proj": [False] * 3}
    pruned = {"rank_pattern": {f"model.layers.{name}.lora_E": it for name, it in kept.items()}}
    exact = {"use_cayley_neumann": False, "coft": True, "eps": 2.0}
    cases: list[tuple[str, Any, Json]] = [
        ("loha", peft.LoHaConfig(**scaled, alpha_pattern={"k_proj": 5}), {}),
        ("lokr", peft.LoKrConfig(**scaled, decompose_both=True), {}),
        ("lokr_by_factor", peft.LoKrConfig(**scaled, decompose_factor=16), {}),
        ("adalora", peft.AdaLoraConfig(**shapes | pruned, init_r=3, total_step=9), {}),
        ("vera", peft.VeraConfig(**shapes, r=3), {}),
        ("miss", peft.MissConfig(**shapes, r=5), {}),
        ("miss_mini", peft.MissConfig(**shapes, r=4, mini_r=8, init_weights="mini"), {}),
        ("oft", peft.OFTConfig(**shapes, oft_block_size=4), {}),
        ("oft_shared", peft.OFTConfig(**shapes, oft_block_size=8, block_share=True), exact),
        ("oft_short", peft.OFTConfig(**shapes, oft_block_size=5, num_cayley_neumann_terms=3), {}),
        ("oft_bounded", peft.OFTConfig(**shapes, oft_block_size=4, coft=True, eps=3.0), {}),
        ("norms", peft.LNTuningConfig(target_modules=["input_layernorm", "norm"]), {}),
    ]
    for name, config, edits in cases:
        files = adapter("llama_biases", config, edits)
        yield record(f"adapter::{name}", "llama_biases", files, logits)
    files = adapter("llama3", peft.LNTuningConfig(target_modules=["norm", "embed_tokens"]), {})
    yield record("adapter::norms_tied", "llama3", files, logits)


def embedder(pooling: Json, *more: str) -> Json:
    """The files of a model with these modules after the pooling, and marks around each text."""
    kinds = ["Transformer", "Pooling", *more]
    listed = [
        {
            "name": str(at),
            "path": f"{at}_{it}" * (at > 0),
            "type": f"sentence_transformers.models.{it}",
        }
        for at, it in enumerate(kinds)
    ]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    marks = {"cls": ["[CLS]", 256], "sep": ["[SEP]", 257]}
    added = [{"id": id, "content": it, "special": True} | flags for it, id in marks.values()]
    return {
        "modules.json": listed,
        "1_Pooling/config.json": {"word_embedding_dimension": 32} | pooling,
        "tokenizer.json": {
            "added_tokens": added,
            "post_processor": {"type": "BertProcessing"} | marks,
        },
    }


def embeddings() -> Iterator[Json]:
    modes = ["lasttoken", "weightedmean", "mean_sqrt_len_tokens", "mean", "max", "cls"]
    flags = {f"pooling_mode_{it}": True for it in ["lasttoken", "max_tokens", "cls_token"]}
    settings, reading = "config_sentence_transformers.json", "sentence_bert_config.json"
    prompts = {settings: {"prompts": {"query": "Find: "}, "default_prompt_name": "query"}}
    dense = {
        "2_Dense/config.json": {"in_features": 32, "out_features": 24, "use_residual": True},
        "2_Dense/model.safetensors": {"linear.weight": [24, 32], "linear.bias": [24]}
        | {"residual.weight": [24, 32]},
        "3_LayerNorm/config.json": {"dimension": 24},
        "3_LayerNorm/model.safetensors": {"norm.weight": [24], "norm.bias": [24]},
        "4_Dense/config.json": {"in_features": 24, "out_features": 16, "bias": False}
        | {"activation_function": "torch.nn.modules.linear.Identity"},
        "4_Dense/model.safetensors": {"linear.weight": [16, 24]},
    }
    short = {"model_max_length": 12}
    without_prompt = embedder({"pooling_mode": modes, "include_prompt": False}) | prompts
    generic = {"tokenizer_class": "PreTrainedTokenizerFast"}
    cases: list[tuple[str, Json]] = [
        ("no_modules", {reading: {"max_seq_length": 5}, settings: {"truncate_dim": 3}}),
        ("every_mode", embedder({"pooling_mode": modes})),
        ("older_flags", embedder(flags, "Normalize")),
        ("prompt", embedder({}) | prompts),
        (
            "prompt_left_out",
            without_prompt | {"tokenizer_config.json": generic | {"sep_token": "[SEP]"}},
        ),
        ("prompt_and_unnamed_mark", without_prompt | {"tokenizer_config.json": generic}),
        ("cut_vector", embedder({}, "Normalize") | {settings: {"truncate_dim": 11}}),
        ("more_modules", embedder({}, "Dense", "LayerNorm", "Dense", "Normalize") | dense),
        ("tokenizer_length", embedder({}) | {"tokenizer_config.json": short}),
        (
            "own_length",
            embedder({}) | {"tokenizer_config.json": short, reading: {"max_seq_length": 20}},
        ),
        (
            "length_in_arguments",
            embedder({}) | {reading: {"max_seq_length": 20, "tokenizer_args": short}},
        ),
        (
            "cut_at_start",
            embedder({}) | {"tokenizer_config.json": short | {"truncation_side": "left"}},
        ),
        ("lower_case", embedder({}) | {"sentence_roberta_config.json": {"do_lower_case": True}}),
    ]
    for name, files in cases:
        yield record(f"embedding::{name}", "bert", files, vectors)


if __name__ == "__main__":
    for group in (configs, generations, adapters, lora_forms, other_adapters, embeddings):
        for case in group():
            print(json.dumps(case, separators=(",", ":")), flush=True)
