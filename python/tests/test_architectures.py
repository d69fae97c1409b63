"""Models of timm and transformers give PyTorch's outputs."""

import coracle.torch as ct
import pytest
import timm
import torch
import transformers
from architectures import TIMM, TRANSFORMERS, build, distance
from coracle.torch._trees import flatten
from sweep import TOLERANCE, gap_in_float64, outcome


@pytest.mark.parametrize("name", [*list(TIMM)[:5], *list(TRANSFORMERS)[:4]])
def test_small(name, device):
    [gap] = outcome(name, [device])
    assert gap < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("names", [TIMM, TRANSFORMERS], ids=["timm", "transformers"])
def test_nine_in_ten_match_and_none_is_computed_wrongly(names, gpu):
    results = {name: outcome(name, ["cpu", gpu]) for name in names}
    ran = {name: max(it) for name, it in results.items() if not isinstance(it, str)}
    assert sum(it < TOLERANCE for it in ran.values()) >= 0.9 * len(names)
    for name in (name for name, it in ran.items() if not it < TOLERANCE):
        assert gap_in_float64(name) < 1e-9
        model, args, _ = build(name)
        with torch.no_grad():
            rounded, exact = model(*args), model.double()(*map(torch.Tensor.double, args))
        # Both sides round, so they may be a few times as far apart as PyTorch is from the truth.
        assert ran[name] < 4 * distance(rounded, exact.float())


def published(name):
    picture = torch.randn(1, 3, 224, 224)
    if name.startswith("timm/"):
        return timm.create_model(f"hf-hub:{name}", pretrained=True), {"x": picture}
    if "t5" in name:
        words = transformers.AutoTokenizer.from_pretrained(name)
        inputs = words("translate English to German: The boat is small.", return_tensors="pt")
        inputs = {**inputs, "decoder_input_ids": torch.tensor([[0, 644, 8952]])}
        return transformers.AutoModelForSeq2SeqLM.from_pretrained(name), inputs
    if "whisper" in name:
        sound = torch.arange(48000.0).square().mul(2e-6).sin().numpy()
        extract = transformers.AutoFeatureExtractor.from_pretrained(name)
        inputs = {**extract(sound, sampling_rate=16000, return_tensors="pt")}
        inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359]])
        return transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), inputs
    kind = transformers.AutoModelForImageClassification if "vit" in name else transformers.AutoModel
    return kind.from_pretrained(name), {"pixel_values": picture}


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet50.a1_in1k",
        "google/vit-base-patch16-224",
        "facebook/dinov2-small",
        "google-t5/t5-small",
        "openai/whisper-tiny",
    ],
)
def test_published(name, device):
    torch.manual_seed(0)
    model, inputs = published(name)
    got = ct.inference_model(model.eval(), device)(**inputs)
    # In float32, PyTorch's own rounding takes up nearly all of the tolerance for Whisper's encoder.
    wide = {key: it.double() if it.is_floating_point() else it for key, it in inputs.items()}
    with torch.no_grad():
        tensors, structure = flatten(model.double()(**wide))
    gap = distance(got, structure.filled([it.float() for it in tensors]))
    print(f"{name} on {device}: {gap:.1e}")
    assert gap < TOLERANCE
