"""Prints ONNX models with inputs and the right outputs, as one line of JSON for each.

node           ONNX's own node tests
written DIR    the models in onnx_written.txt, as ONNX Runtime computes them
external DIR   a model whose weight lies in another file, likewise
model FILE     a published model on made-up inputs, likewise
whisper DIR    its encoder, and its decoder without and with a cache. Only the first outputs
"""

import base64
import json
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

onnxruntime.set_default_logger_severity(4)


def encode(array):
    values = np.asarray(array).astype("<f8")
    return {"shape": values.shape, "values": base64.b64encode(values.tobytes()).decode()}


def listed(value):
    return value if isinstance(value, list) else [value]


def report(name, path, inputs, outputs, **more):
    inputs = {key: [encode(it) for it in listed(value)] for key, value in inputs.items()}
    case = {
        "name": name,
        "path": str(path),
        "inputs": inputs,
        "outputs": [encode(it) for output in outputs for it in listed(output)],
    }
    print(json.dumps(case | more))


def is_numeric(port):
    is_sequence = port.type.HasField("sequence_type")
    kind = (port.type.sequence_type.elem_type if is_sequence else port.type).tensor_type.elem_type
    return kind not in (
        0,
        onnx.TensorProto.STRING,
        onnx.TensorProto.COMPLEX64,
        onnx.TensorProto.COMPLEX128,
    )


def node_tests():
    for folder in sorted((Path(onnx.__file__).parent / "backend/test/data/node").iterdir()):
        path = folder / "model.onnx"
        graph, inputs, outputs = onnx.load(path).graph, {}, []

        def read(kind, at, port, folder=folder):
            data = (folder / f"test_data_set_0/{kind}_{at}.pb").read_bytes()
            if port.type.HasField("sequence_type"):
                return numpy_helper.to_list(onnx.SequenceProto.FromString(data))
            return numpy_helper.to_array(onnx.TensorProto.FromString(data))

        if all(is_numeric(it) for it in [*graph.input, *graph.output]):
            inputs = {it.name: read("input", at, it) for at, it in enumerate(graph.input)}
            outputs = [read("output", at, it) for at, it in enumerate(graph.output)]
        draws = any(it.op_type in ("Bernoulli", "RandomUniformLike") for it in graph.node)
        drops = folder.name.startswith("test_training_dropout") and "zero_ratio" not in folder.name
        exact = []
        if folder.name.startswith("test_dft_inverse"):
            # Where these have 1.9e-7 the answer is 0, which is further away than the tolerance.
            signals = np.fft.ifft(inputs["x"].astype(float) @ [1, 1j], axis=1)
            exact = [encode(np.stack([signals.real, signals.imag], -1))]
        report(folder.name, path, inputs, outputs, is_random=draws or drops, exact=exact)


def made_up(port, sizes, random):
    """Integers count up from 1, but for a mask, whose later rows end in padding, and for tokens."""
    shape = [it.dim_value or sizes.get(it.dim_param, 1) for it in port.type.tensor_type.shape.dim]
    dtype = helper.tensor_dtype_to_np_dtype(port.type.tensor_type.elem_type)
    if "mask" in port.name:
        return (np.arange(shape[1]) < shape[1] - 2 * np.arange(shape[0])[:, None]).astype(dtype)
    if port.name.endswith("_ids"):
        return random.integers(0, 2 if "type" in port.name else 30000, shape).astype(dtype)
    if dtype.kind in "iu":
        return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)
    return random.normal(size=shape).astype(dtype)


def compute(name, path, sizes):
    graph, random = onnx.load(path).graph, np.random.default_rng(0)
    inputs = {it.name: made_up(it, sizes, random) for it in graph.input}
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    report(name, path, inputs, session.run(None, inputs))


def written(folder):
    text = (Path(__file__).parent / "onnx_written.txt").read_text()
    for opset, body in re.findall(r"^opset (\d+)\n(.*?^})$", text, re.MULTILINE | re.DOTALL):
        opsets = f'"" : {opset}, "com.microsoft" : 1, "own" : 1'
        opsets = '"own" : 1' if body.startswith("only_functions") else opsets
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {body}")
        model.producer_name = "pytorch" if model.graph.name.startswith("exported") else ""
        path = Path(folder) / f"{model.graph.name}.onnx"
        onnx.save(model, path)
        compute(model.graph.name, path, {"N": 2, "S": 5})


def external(folder):
    text = "net (float[N, 2] x) => (float[N, 2] y) { y = MatMul(x, w) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 17]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(np.float32([[1, 2], [3, 4]]), "w"))
    (Path(folder) / "data").mkdir()
    path = str(Path(folder) / "net.onnx")
    onnx.save(
        model, path, save_as_external_data=True, location="data/weights.bin", size_threshold=0
    )
    compute("net.onnx", path, {})


def whisper(folder):
    def step(name, file, inputs):
        path = Path(folder) / file
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(None, inputs)
        report(name, path, inputs, outputs[:1])
        return {port.name: it for port, it in zip(session.get_outputs(), outputs, strict=True)}

    sound = np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)
    hidden = step("encoder", "encoder_model.onnx", {"input_features": sound})["last_hidden_state"]
    sides = [f"{side}.{part}" for side in ("decoder", "encoder") for part in ("key", "value")]
    caches = [f"{layer}.{it}" for layer in range(4) for it in sides]
    last = {f"present.{it}": np.zeros((1, 6, 0, 64), np.float32) for it in caches}
    for has_cache, tokens in [(False, [50258, 50259, 50359]), (True, [50363])]:
        inputs = {f"past_key_values.{it}": last[f"present.{it}"] for it in caches}
        inputs |= {"input_ids": np.int64([tokens]), "use_cache_branch": np.array([has_cache])}
        inputs["encoder_hidden_states"] = hidden
        last = step(f"decoder on {tokens}", "decoder_model_merged.onnx", inputs)


if __name__ == "__main__":
    if sys.argv[1] == "node":
        node_tests()
    elif sys.argv[1] == "written":
        written(sys.argv[2])
    elif sys.argv[1] == "external":
        external(sys.argv[2])
    elif sys.argv[1] == "whisper":
        whisper(sys.argv[2])
    else:
        compute(sys.argv[2], sys.argv[2], {"batch_size": 2, "sequence_length": 12})
