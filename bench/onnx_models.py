"""Runs ONNX models in coracle and in ONNX Runtime, in turns, on a GPU or on the CPU."""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from figures import Figures, compare

REPEATS = 15


def measure(options: argparse.Namespace, model: str, inputs: dict[str, Any], folder: Path) -> None:
    """Both take inputs on the host, and read their outputs back."""
    command = [options.coracle, "run", model, "--json", "--out", str(folder)]
    command += ["--device", options.device]
    for name, array in inputs.items():
        np.save(folder / f"{name}.npy", array)
        command += ["--input", f"{name}={folder / name}.npy"]
    provider = "CPUExecutionProvider" if options.device == "cpu" else "WebGpuExecutionProvider"
    session = onnxruntime.InferenceSession(model, providers=[provider])
    if provider not in session.get_providers():
        raise SystemExit("ONNX Runtime found no GPU")
    wanted, key = session.run(None, inputs)[0], f"{Path(model).name}, runs a minute"

    def ours() -> Figures:
        printed = subprocess.run(
            [*command, "--repeats", str(REPEATS)], check=True, capture_output=True
        )
        got = np.load(folder / "0.npy")
        if "quantized" in model:
            # Activations are rounded to bytes, so a difference in a last bit grows to the size of
            # that noise. With the model in floats the correlation is 0.98.
            assert np.corrcoef(got.ravel(), wanted.ravel())[0, 1] > 0.97
        else:
            np.testing.assert_allclose(got, wanted, atol=1e-4)
        return {key: 60 / statistics.median(json.loads(printed.stdout)["seconds"])}

    def theirs() -> Figures:
        seconds = []
        for _ in range(REPEATS):
            started = time.perf_counter()
            session.run(None, inputs)
            seconds.append(time.perf_counter() - started)
        return {key: 60 / statistics.median(seconds)}

    compare({"coracle": ours, "ONNX Runtime": theirs}, options.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--coracle", default="target/release/coracle")
    parser.add_argument(
        "--resnet", required=True, help="the file that tests/python/resnet.py exports"
    )
    parser.add_argument("--device", default="gpu", choices=["cpu", "gpu"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="text that the work's name must hold")
    arguments, random = parser.parse_args(), np.random.default_rng(0)

    download = [
        arguments.coracle,
        "download",
        "Xenova/all-MiniLM-L6-v2",
        "--file",
        "onnx/model.onnx",
        "--file",
        "onnx/model_quantized.onnx",
    ]
    minilm = subprocess.run(download, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    ids = random.integers(1000, 30000, (1, 128))
    tokens = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    images = {"images": random.normal(size=(1, 3, 224, 224)).astype(np.float32)}
    work: dict[str, tuple[str, dict[str, Any]]] = {
        "onnx MiniLM": (f"{minilm}/onnx/model.onnx", tokens),
        "onnx int8 MiniLM": (f"{minilm}/onnx/model_quantized.onnx", tokens),
        "onnx ResNet-18": (arguments.resnet, images),
    }
    for name, (model, inputs) in work.items():
        if arguments.only in name:
            print(name)
            with tempfile.TemporaryDirectory() as folder:
                measure(arguments, model, inputs, Path(folder))


if __name__ == "__main__":
    main()
