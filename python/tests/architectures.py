"""Small models with random weights, their inputs, and how far our outputs are from PyTorch's."""

import timm
import torch
import transformers
from coracle.torch._trees import flatten

# The name in timm, the side of an image, and what makes it small.
TIMM = {
    "resnet10t": (32, {"channels": (8, 16, 16, 32)}),
    "vit_tiny_patch16_224": (32, {"img_size": 32, "depth": 2, "embed_dim": 48}),
    "convnext_atto": (32, {"depths": (1, 1, 1, 1), "dims": (8, 16, 16, 32)}),
    "test_efficientnet": (32, {}),
    "swin_tiny_patch4_window7_224": (
        32,
        {"img_size": 32, "window_size": 4, "embed_dim": 12, "depths": (2, 2), "num_heads": (2, 3)},
    ),
    "efficientnet_b0": (64, {}),
    "tf_efficientnetv2_b0": (65, {}),
    "resnext26ts": (64, {}),
    "seresnet18": (64, {}),
    "ecaresnet26t": (64, {}),
    "resnest14d": (64, {}),
    "res2net50_48w_2s": (64, {}),
    "skresnet18": (64, {}),
    "resnetblur18": (64, {}),
    "resnetv2_18": (64, {}),
    "test_nfnet": (64, {}),
    "regnety_002": (64, {}),
    "densenet121": (64, {"block_config": (2, 2, 2, 2)}),
    "vgg11_bn": (224, {}),
    "inception_v3": (96, {}),
    "xception41": (64, {}),
    "dla34": (64, {}),
    "hrnet_w18_small": (64, {}),
    "ghostnet_050": (64, {}),
    "mobilenetv2_035": (64, {}),
    "mobilenetv3_small_050": (64, {}),
    "mobilenetv4_conv_small_035": (64, {}),
    "mixnet_s": (64, {}),
    "repvgg_a0": (64, {}),
    "convnextv2_atto": (64, {}),
    "convmixer_768_32": (56, {}),
    "mixer_s32_224": (64, {"img_size": 64}),
    "gmlp_ti16_224": (64, {"img_size": 64}),
    "poolformer_s12": (64, {}),
    "deit_tiny_distilled_patch16_224": (64, {"img_size": 64, "depth": 2}),
    "beit_base_patch16_224": (64, {"img_size": 64, "depth": 2, "embed_dim": 48}),
    "eva02_tiny_patch14_224": (56, {"img_size": 56, "depth": 2}),
    "cait_xxs24_224": (64, {"img_size": 64, "depth": 2}),
    "xcit_nano_12_p16_224": (64, {"depth": 2}),
    "swinv2_tiny_window8_256": (64, {"img_size": 64, "depths": (2, 2), "num_heads": (3, 6)}),
    "pvt_v2_b0": (64, {}),
    "pit_ti_224": (64, {"img_size": 64}),
    "levit_128s": (64, {"img_size": 64}),
    "mobilevit_xxs": (64, {}),
    "edgenext_xx_small": (64, {}),
    "maxvit_pico_rw_256": (64, {"img_size": 64}),
    "coat_lite_tiny": (64, {"img_size": 64}),
    "botnet26t_256": (64, {"img_size": 64}),
    "focalnet_tiny_srf": (64, {}),
    "efficientvit_b0": (64, {}),
}

SMALL = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPED = SMALL | {"num_key_value_heads": 2, "head_dim": 8}
PAIRED = {"vocab_size": 99, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
PICTURES = SMALL | {"image_size": 32, "patch_size": 8}


def text():
    mask = torch.ones(2, 12, dtype=torch.long)
    mask[1, 9:] = 0
    return {"input_ids": torch.randint(3, 99, (2, 12)), "attention_mask": mask}


def pair():
    return text() | {"decoder_input_ids": torch.randint(3, 99, (2, 5))}


def picture():
    return {"pixel_values": torch.randn(2, 3, 32, 32)}


def speech():
    return {
        "input_features": torch.randn(2, 8, 40),
        "decoder_input_ids": torch.randint(3, 99, (2, 5)),
    }


# The class in transformers, its settings and its inputs.
TRANSFORMERS = {
    "BertForMaskedLM": (SMALL, text),
    "T5ForConditionalGeneration": (T5 | {"decoder_start_token_id": 0}, pair),
    "WhisperForConditionalGeneration": (
        PAIRED
        | {"num_mel_bins": 8, "max_source_positions": 20, "bos_token_id": 1, "eos_token_id": 2},
        speech,
    ),
    "LlamaForCausalLM": (GROUPED, text),
    "RobertaForSequenceClassification": (SMALL, text),
    "DistilBertForQuestionAnswering": (
        {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4},
        text,
    ),
    "AlbertModel": (SMALL, text),
    "ElectraForTokenClassification": (SMALL, text),
    "DebertaV2Model": (SMALL | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}, text),
    "MPNetModel": (SMALL, text),
    "ModernBertModel": (SMALL | {"cls_token_id": 1, "sep_token_id": 2}, text),
    "GPT2LMHeadModel": ({"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4}, text),
    "GPTNeoXForCausalLM": (SMALL, text),
    "OPTForCausalLM": (SMALL | {"ffn_dim": 48}, text),
    "BloomForCausalLM": ({"vocab_size": 99, "hidden_size": 32, "n_layer": 2, "n_head": 4}, text),
    "FalconForCausalLM": (SMALL, text),
    "MistralForCausalLM": (GROUPED | {"sliding_window": 4}, text),
    "Qwen2ForCausalLM": (GROUPED, text),
    "Qwen3ForCausalLM": (GROUPED, text),
    "Gemma2ForCausalLM": (GROUPED, text),
    "Phi3ForCausalLM": (SMALL, text),
    "MixtralForCausalLM": (GROUPED | {"num_local_experts": 4}, text),
    "MambaForCausalLM": (SMALL | {"state_size": 4}, text),
    "BartForConditionalGeneration": (PAIRED, pair),
    "MarianMTModel": (PAIRED, pair),
    "ViTForImageClassification": (PICTURES, picture),
    "Dinov2Model": (PICTURES | {"image_size": 48}, picture),
    "CLIPVisionModel": (PICTURES, picture),
    "SegformerForSemanticSegmentation": (
        {"depths": [1, 1, 1, 1], "sr_ratios": [2, 2, 1, 1]},
        picture,
    ),
    "Wav2Vec2Model": (
        SMALL | {"conv_dim": (16, 16), "conv_stride": (5, 2), "conv_kernel": (10, 3)},
        lambda: {"input_values": torch.randn(2, 400)},
    ),
}


def build(name):
    """The model in evaluation mode, and its arguments."""
    torch.manual_seed(0)
    if name in TIMM:
        side, settings = TIMM[name]
        # Some heads start so small that their logits would show little but the bias.
        model = timm.create_model(name, num_classes=0, **settings)
        args, kwargs = (torch.randn(2, 3, side, side),), {}
    else:
        settings, inputs = TRANSFORMERS[name]
        kind = getattr(transformers, name)
        model, args, kwargs = kind(kind.config_class(**settings)), (), inputs()
    stir(model, args, kwargs)
    return model, args, kwargs


def stir(model, args, kwargs):
    """A new model has zeros that hide whole branches, and statistics that let signals die."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim < 2 or not parameter.any():
                parameter.add_(0.1 * torch.randn_like(parameter))
        norms = [it for it in model.modules() if isinstance(it, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.momentum = 1.0
        if norms and args:
            model.train()(torch.randn(16, *args[0].shape[1:]))
        for norm in norms:
            norm.momentum = 0.1
    model.eval()


def distance(got, wanted):
    """The largest difference in any output, over that output's largest value if that is below 1."""
    assert type(got) is type(wanted)
    got, wanted = flatten(got)[0], flatten(wanted)[0]
    assert [(it.shape, it.dtype) for it in got] == [(it.shape, it.dtype) for it in wanted]
    pairs = [(a.double(), b.double()) for a, b in zip(got, wanted, strict=True) if b.numel()]
    gaps = [(a - b).abs().max() / b.abs().max().clamp(1e-30, 1) for a, b in pairs]
    return torch.stack(gaps).max().item()
