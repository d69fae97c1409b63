"""Exports ResNet-18 to ONNX, and records what PyTorch computes: logits, and a step of SGD."""

import sys
from pathlib import Path

import timm
import torch
from safetensors.torch import save_file

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)
model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
axes = {"images": {0: "batch", 2: "height", 3: "width"}}
names = {"input_names": ["images"], "output_names": ["logits"], "dynamo": False}
torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), folder / "resnet18.onnx", **names)
# Without folding, the norms stay, and every weight keeps its name.
kept = {"dynamic_axes": axes, "do_constant_folding": False}
torch.onnx.export(model, (torch.zeros(1, 3, 64, 64),), folder / "unfolded.onnx", **names, **kept)

# The other kinds of block, with random weights.
for name in ["resnet26", "resnext50_32x4d"]:
    other, images = timm.create_model(name, zero_init_last=False), torch.randn(2, 3, 64, 64)
    (folder / name).mkdir(exist_ok=True)
    timm.models._hub.save_for_hf(other.eval(), folder / name, safe_serialization=True)
    save_file(
        {"images": images, "logits": other(images).detach()}, folder / name / "record.safetensors"
    )

images, labels = torch.randn(2, 3, 64, 96), torch.tensor([3, 700])
logits = model(images)
loss = torch.nn.functional.cross_entropy(logits, labels)
loss.backward()
torch.optim.SGD(model.parameters(), lr=1e-3).step()
record = {
    "images": images,
    "labels": labels,
    "logits": logits,
    "loss": loss,
    "logits after": model(images),
}
record |= dict(model.named_parameters())
save_file(
    {name: it.detach().contiguous() for name, it in record.items()}, folder / "record.safetensors"
)
