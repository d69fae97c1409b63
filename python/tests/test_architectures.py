"""Models of timm and transformers give PyTorch's outputs."""

import coracle.torch as ct
import pytest
import timm
import torch
import transformers
from architectures import TIMM, TRANSFORMERS, distance
from sweep import TOLERANCE, outcome, row


@pytest.mark.parametrize("name", [*list(TIMM)[:5], *list(TRANSFORMERS)[:4]])
def test_small(name, device):
    [gap] = outcome(name, [device])
    assert gap < TOLERANCE


@pytest.mark.full
@pytest.mark.parametrize("names", [TIMM, TRANSFORMERS], ids=["timm", "transformers"])
def test_nine_in_ten_match_and_the_rest_are_refused_by_name(names, gpu):
    results = {name: outcome(name, ["cpu", gpu]) for name in names}
    ran = {name: it for name, it in results.items() if not isinstance(it, str)}
    assert [
        row(name, it) for name, it in ran.items() if not all(gap < TOLERANCE for gap in it)
    ] == []
    assert len(ran) >= 0.9 * len(names)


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
    with torch.no_grad():
        gap = distance(ct.inference_model(model.eval(), device)(**inputs), model(**inputs))
    print(f"{name} on {device}: {gap:.1e}")
    assert gap < TOLERANCE
